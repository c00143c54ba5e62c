"""Makes a finished model smaller or faster, exactly or within a budget. See docs/shrinking.md."""

from onnxfuse.shrink.lossless.metadata import strip
from onnxfuse.shrink.lossless.weights import compact
from onnxfuse.shrink.narrowed import Narrowed
from onnxfuse.shrink.narrowing import check_request, narrow

__all__ = ["Narrowed", "check_request", "compact", "narrow", "strip"]
