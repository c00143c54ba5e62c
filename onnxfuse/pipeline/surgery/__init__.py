"""Cuts a model and changes its inputs and outputs. The result is then optimized like any model."""

from onnxfuse.pipeline.surgery.operation import Operated, operated

__all__ = ["Operated", "operated"]
