"""mixed-fp16: computes in float16 where that is safe."""

from onnxfuse.shrink.mixed.mode import MixedHalf

__all__ = ["MixedHalf"]
