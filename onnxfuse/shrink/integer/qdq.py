"""QuantizeLinear and DequantizeLinear around a float op, which runtimes take for an integer op."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, fixed, scalar_of
from onnxfuse.graph.nodes import kind, made_by, operand, operands
from onnxfuse.runtimes.features import Feature

# In steps. The sums of the products must fit into int32 beside it.
LARGEST_BIAS = 2.0**30


@dataclass(frozen=True)
class Range:
    """The numbers that uint8 stands for."""

    step: np.float32
    zero: int
    # What each of them lacks of the true number, since a zero point is a whole number of steps.
    shortfall: float = 0.0

    @classmethod
    def of(cls, low: Array, high: Array) -> Range:
        return cls.spanning(float(low.min()), float(high.max()))

    @classmethod
    def spanning(
        cls, low: float, high: float, within: tuple[float, float] = (-math.inf, math.inf)
    ) -> Range:
        """From `low` to `high` and to zero, but only just past the ends of `within`."""
        floor, ceiling = within
        margin = abs(min(high, ceiling) - max(low, floor)) / 255
        low, high = min(max(low, floor - margin), 0), max(min(high, ceiling + margin), 0)
        step = np.float32(max((high - low) / 255, 1e-20))
        return cls(step, round(-low / float(step)))

    def reaching(self, number: float) -> Range:
        step = float(self.step)
        low, high = -self.zero * step, (255 - self.zero) * step
        margin = (max(high, number) - min(low, number)) / 255
        is_reached = low <= number <= high
        wider = min(low, number - margin), max(high, number + margin)
        return self if is_reached else Range.spanning(*wider)

    def times(self, factor: float) -> Range | None:
        """What the same integers stand for after a Mul, if a range can say that."""
        step = float(self.step) * factor
        fits = 1e-20 < step < 1e20
        return Range(np.float32(step), self.zero, self.shortfall * factor) if fits else None

    def plus(self, term: float) -> Range | None:
        """The same after an Add."""
        steps = round((term + self.shortfall) / float(self.step))
        rest = term + self.shortfall - steps * float(self.step)
        return Range(self.step, self.zero - steps, rest) if 0 <= self.zero - steps <= 255 else None

    def _grid(self, build: Builder) -> tuple[ir.Value, ir.Value]:
        step, zero, dtype = self.step, self.zero, ir.DataType.UINT8
        if not build.target.allows(Feature.OFFSET_INTEGERS):
            # The int8 around 0 that reaches both ends.
            step, zero, dtype = step * max(zero, 255 - zero) / 127, 0, ir.DataType.INT8
        return build.const(step, ir.DataType.FLOAT), build.const(zero, dtype)

    def integers(self, x: ir.Value, build: Builder) -> ir.Value:
        return build.op("QuantizeLinear", x, *self._grid(build))

    def meant(self, integers: ir.Value, build: Builder) -> ir.Value:
        return build.op("DequantizeLinear", integers, *self._grid(build))

    def rounded(self, x: ir.Value, build: Builder) -> ir.Value:
        return self.meant(self.integers(x, build), build)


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


def keep_apart(node: ir.Node, build: Builder) -> Replacement:
    """Respell the reader of a product in integers, where onnxruntime would join the two in float.

    It makes one Gemm of a MatMul and an Add, and passes over a product before a Relu or a Clip
    whose result is not quantized. It does neither to Sum, Max and Min.
    """
    products = [each for x in node.inputs if (each := made_by(x, "MatMul", "Gemm"))]
    products = [p for p in products if all(made_by(x, "DequantizeLinear") for x in p.inputs)]
    if kind(node) == "Add":
        is_joined = any(kind(each) == "MatMul" for each in products)
        return build.op("Sum", *node.inputs) if is_joined else None
    if kind(node) not in ("Relu", "Clip") or not products or _is_clamped_by_rounding(node):
        return None
    y = operands(node)[0]
    low, high = (
        (build.like(0, y), None) if kind(node) == "Relu" else (operand(node, 1), operand(node, 2))
    )
    y = y if low is None else build.op("Max", y, low)
    return y if high is None else build.op("Min", y, high)


def _is_clamped_by_rounding(node: ir.Node) -> bool:
    reader = links.only_reader(node.outputs[0])
    if kind(node) != "Relu" or reader is None or kind(reader) != "QuantizeLinear":
        return False
    return scalar_of(operand(reader, 2)) == 0
