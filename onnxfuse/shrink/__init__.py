"""Makes a finished model smaller, without loss or within an error budget. See docs/shrinking.md."""

from onnxfuse.shrink.lossless import compact
from onnxfuse.shrink.metadata import strip
from onnxfuse.shrink.narrowing import DEFAULT_BUDGETS, Narrowed, narrow

__all__ = ["DEFAULT_BUDGETS", "Narrowed", "compact", "narrow", "strip"]
