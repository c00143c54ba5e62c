"""QuantizeLinear and DequantizeLinear around a float op, which runtimes take for an integer op."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array, fixed
from onnxfuse.runtimes.features import Feature

# In steps. The sums of the products must fit into int32 beside it.
LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class Range:
    """The numbers that uint8 stands for."""

    step: np.float32
    zero: int

    @classmethod
    def of(cls, low: Array, high: Array) -> Range:
        step = np.float32(max((high.max() - low.min()) / 255, 1e-20))
        return cls(step, round(float(-low.min() / step)))

    def rounded(self, x: ir.Value, build: Builder) -> ir.Value:
        step, zero, dtype = self.step, self.zero, ir.DataType.UINT8
        if not build.target.allows(Feature.OFFSET_INTEGERS):
            # The int8 around 0 that reaches both ends.
            step, zero, dtype = step * max(zero, 255 - zero) / 127, 0, ir.DataType.INT8
        grid = build.const(step, ir.DataType.FLOAT), build.const(zero, dtype)
        return build.op("DequantizeLinear", build.op("QuantizeLinear", x, *grid), *grid)


def dequantized(integers: ir.Value, steps: ir.Value, axis: int, build: Builder) -> ir.Value:
    dtype, size = build.facts.dtype(integers), fixed(build.shape(steps))
    assert dtype is not None and size is not None
    zeros = build.stored(np.zeros(size, dtype.numpy()), "zero_points")
    return build.op("DequantizeLinear", integers, steps, zeros, axis=axis)


def integer_bias(bias: Array, steps: Array, build: Builder) -> ir.Value:
    """`steps` are those of the products that it is added to."""
    if not build.target.allows(Feature.OFFSET_INTEGERS):  # It has no int32, and rounds this itself.
        return build.stored(bias.astype(np.float32), "bias")
    steps = np.maximum(steps, 1e-37, dtype=np.float32)
    integers = build.stored(np.rint(bias / steps).astype(np.int32), "bias_int32")
    return dequantized(integers, build.stored(steps, "bias_scales"), 0, build)
