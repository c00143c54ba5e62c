"""Optimize ONNX models, and prove the result before it is saved."""

from onnxfuse.version import __version__

__all__ = ["__version__"]
