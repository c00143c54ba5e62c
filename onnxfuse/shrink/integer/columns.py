"""int8 weights with a step for each column, and three ways to bring the input to uint8."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array, array_of
from onnxfuse.ops.products import Linear
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.integer.encoding import Encoding, with_bias
from onnxfuse.shrink.integer.qdq import LARGEST_BIAS, Range, dequantized, integer_bias
from onnxfuse.shrink.integer.rounding import Correlation, column_steps, rounded_by_column
from onnxfuse.shrink.integer.samples import Sample

FLOAT = ir.DataType.FLOAT
# After GELU or Relu a row is mostly positive, and a low zero point leaves it more steps.
_ZERO_POINTS = (128, 64, 32, 16, 8)

_HEADROOM = 2.5
_ROW_SCALES_SINCE = 13
_HUGE = 3e38


class _ByColumn(Encoding):
    @classmethod
    def weight_steps(cls, weights: Array) -> Array:
        return column_steps(weights)[None]

    @classmethod
    def input_steps(cls, sample: Sample) -> Array:
        return np.full((1, 1), Range.of(sample.low, sample.high).step)

    @classmethod
    def rounds_like(cls, other: type[Encoding]) -> bool:
        return issubclass(other, _ByColumn) and other.mixes == cls.mixes

    @classmethod
    def encode(cls, weights: Array, correlation: Correlation | None) -> tuple[Array, Array]:
        steps = column_steps(weights)
        return rounded_by_column(weights, steps, correlation), steps

    def _operands(self, build: Builder) -> tuple[ir.Value, ir.Value]:
        return self.stored(self.integers, "int8", build), self.stored(self.steps, "scales", build)

    def columns(self, ids: ir.Value, build: Builder) -> ir.Value:
        integers, steps = self._operands(build)
        table = build.swap(integers)  # The runtime folds this at load.
        picked = build.cast(build.op("Gather", table, ids), FLOAT)
        return build.op("Mul", picked, build.op("Gather", build.unsqueeze(steps, 1), ids))


class PerToken(_ByColumn):
    """Each row has a step of its own, so it does not depend on the other rows of its batch."""

    name = "int8 per token"
    savings = (0.6, 0.5)

    @staticmethod
    def _row_steps(rows: Array, zero: int) -> Array:
        above, below = rows.max(axis=1) / (255 - zero), -rows.min(axis=1) / zero
        return np.asarray(np.maximum(above, below))

    @classmethod
    def _zero_point(cls, sample: Sample | None) -> int:
        if sample is None:
            return _ZERO_POINTS[0]
        rows = sample.rows[:256]
        sizes = np.abs(rows).max(axis=1) + 1e-30
        return min(_ZERO_POINTS, key=lambda z: np.square(cls._row_steps(rows, z) / sizes).sum())

    @classmethod
    def input_steps(cls, sample: Sample) -> Array:
        return cls._row_steps(sample.rows, cls._zero_point(sample))[:, None]

    def product(self, linear: Linear, build: Builder) -> ir.Value:
        x, zero = linear.a, self._zero_point(self.sample)
        if build.facts.shape(x) and all(size == 1 for size in build.shape(x)[:-1]):
            return _with_one_scale(linear, *self._operands(build), build)
        top = 255 - zero
        below = build.op("Mul", build.reduce("ReduceMin", x, -1), build.const(-top / zero, FLOAT))
        peak = build.op("Max", build.reduce("ReduceMax", x, -1), below, build.const(1e-30, FLOAT))
        step, zero_point = build.const(1 / top, FLOAT), build.const(zero, ir.DataType.UINT8)
        rows = _quantized_rows(x, peak, step, zero_point, build)
        integers = self.stored(self.integers, "int8", build)
        if build.target.runs("ms.MatMulIntegerToFloat", ir.DataType.UINT8):
            steps = self.stored(self.steps, "scales", build)
            y = build.op("ms.MatMulIntegerToFloat", rows, integers, step, steps, zero_point)
        else:
            sums = build.cast(build.op("MatMulInteger", rows, integers, zero_point), FLOAT)
            y = build.op("Mul", sums, self.stored(self.steps / np.float32(top), "factors", build))
        # The peak stays out of the kernel, which would apply it to a bias that it takes in too.
        return with_bias(build.op("Mul", y, peak), linear, build)


def _quantized_rows(
    x: ir.Value, peak: ir.Value, step: ir.Value, zero_point: ir.Value, build: Builder
) -> ir.Value:
    """`x / peak` in these steps. A scale for each row spares QuantizeLinear the Div before it."""
    is_matrix = build.facts.rank(x) == 2 and build.facts.opset >= _ROW_SCALES_SINCE
    if not (is_matrix and build.target.is_tuned_for_cpu):
        return build.op("QuantizeLinear", build.op("Div", x, peak), step, zero_point)
    scales = build.squeeze(build.op("Mul", peak, step), 1)
    # Every scale rounds to 0 here, which gives the zero point once for each row.
    zero_points = build.op("QuantizeLinear", scales, build.const(_HUGE, FLOAT), zero_point)
    return build.op("QuantizeLinear", x, scales, zero_points, axis=0)


class MixedPerToken(PerToken):
    name, savings, mixes = "int8 per token, mixed", (0.55, 0.4), True


class OneScale(_ByColumn):
    """The whole input has one step, which is found at run time."""

    name = "int8 with one scale"
    savings = (0.68, 0.58)

    def product(self, linear: Linear, build: Builder) -> ir.Value:
        return _with_one_scale(linear, *self._operands(build), build)


def _with_one_scale(
    linear: Linear, integers: ir.Value, steps: ir.Value, build: Builder
) -> ir.Value:
    """Standard ops, in the pattern that onnxruntime fuses into one kernel."""
    rows, step, zero = build.node("DynamicQuantizeLinear", [linear.a], outputs=3).outputs
    sums = build.cast(build.op("MatMulInteger", rows, integers, zero), FLOAT)
    return with_bias(build.op("Mul", sums, build.op("Mul", step, steps)), linear, build)


class Calibrated(_ByColumn):
    """The input has one step, which is fixed from the sample."""

    name, form = "int8 calibrated", IntegerForm.CALIBRATED
    savings = (0.7, 0.6)

    @classmethod
    def fits(cls, height: int, sample: Sample | None, target: Target) -> bool:
        return sample is not None

    def product(self, linear: Linear, build: Builder) -> ir.Value:
        assert self.sample is not None
        # Unseen rows reach further than a few seen ones, and would be cut off.
        headroom = 1 + _HEADROOM / len(self.sample.rows) ** 0.5
        span = Range.of(headroom * self.sample.low, headroom * self.sample.high)
        x, weights = span.rounded(linear.a, build), dequantized(*self._operands(build), 1, build)
        bias = array_of(linear.bias) if build.facts.rank(linear.a) == 2 else None
        # onnxruntime joins a product of matrices and its bias, and needs that bias in integers.
        if bias is not None and bias.shape in ((self.width,), (1, self.width)):
            steps = span.step * self.steps
            if (np.abs(bias) <= LARGEST_BIAS * steps).all():
                return build.op("Gemm", x, weights, integer_bias(bias.ravel(), steps, build))
        return with_bias(build.op("MatMul", x, weights), linear, build)
