"""Every edit to a model's inputs and outputs. The result is then optimized like any model."""

from onnxfuse.pipeline.surgery.operation import Operated, operated, reopened
from onnxfuse.pipeline.surgery.restricting import restrict
from onnxfuse.pipeline.surgery.sizing import declare_output_sizes

__all__ = ["Operated", "declare_output_sizes", "operated", "reopened", "restrict"]
