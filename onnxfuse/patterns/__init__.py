"""Rules and ops that users add. See docs/patterns.md."""

from onnxfuse.patterns.custom_op import CustomOp
from onnxfuse.patterns.extensions import Extensions, load_extensions
from onnxfuse.patterns.fusion import FusionPattern
from onnxfuse.patterns.single import PatternMatch

__all__ = ["CustomOp", "Extensions", "FusionPattern", "PatternMatch", "load_extensions"]
