"""Makes a finished model smaller or faster, exactly or within a budget. See docs/shrinking.md."""

from onnxfuse.shrink.lossless.metadata import strip
from onnxfuse.shrink.lossless.weights import compact
from onnxfuse.shrink.narrowed import Narrowed, Spent
from onnxfuse.shrink.narrowing import Narrower, check_request
from onnxfuse.shrink.pruning.pruner import Rewriter

__all__ = ["Narrowed", "Narrower", "Rewriter", "Spent", "check_request", "compact", "strip"]
