"""mixed-fp16: computes in float16 where that is safe."""

from onnxfuse.shrink.float16.mode import MixedHalf

__all__ = ["MixedHalf"]
