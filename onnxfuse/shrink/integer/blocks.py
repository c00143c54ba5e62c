"""MatMulNBits: weights and inputs with a step for each block of channels."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array
from onnxfuse.ops.products import Linear
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.integer.encoding import Encoding, with_bias
from onnxfuse.shrink.integer.rounding import Correlation, Grid, rounded
from onnxfuse.shrink.integer.samples import Sample

KERNEL = "ms.MatMulNBits"
_BLOCK, _SMALLEST_BLOCK = 32, 16
# The kernel then rounds the input to int8, block by block.
_INTEGER_ARITHMETIC = 4


def _block_size(height: int) -> int:
    return _SMALLEST_BLOCK if height % _BLOCK else _BLOCK


def _block_peaks(rows: Array) -> Array:
    """For each element, the largest magnitude in its block of its row."""
    width = rows.shape[1]
    size = _block_size(width)
    peaks = np.maximum.reduceat(np.abs(rows), np.arange(0, width, size), axis=1)
    return np.repeat(peaks, size, axis=1)[:, :width]


class _Blocks(Encoding):
    form = IntegerForm.BLOCKS
    bits: ClassVar[int]
    # With few integers, it matters how near a block's weights happen to lie to them.
    stretches: ClassVar[tuple[float, ...]] = (1,)

    @classmethod
    def fits(cls, height: int, sample: Sample | None, target: Target) -> bool:
        has_bits = cls.bits == 4 or target.allows(Feature.EIGHT_BIT_BLOCKS)
        runs = has_bits and target.runs(KERNEL, ir.DataType.FLOAT)
        return runs and height >= _SMALLEST_BLOCK and super().fits(height, sample, target)

    @classmethod
    def input_steps(cls, sample: Sample) -> Array:
        return _block_peaks(sample.rows) / 127

    @classmethod
    def weight_steps(cls, weights: Array) -> Array:
        return np.asarray(_block_peaks(weights.T).T / 2 ** (cls.bits - 1))

    @classmethod
    def encode(cls, weights: Array, correlation: Correlation | None) -> tuple[Array, Array]:
        height, width = weights.shape
        half, size = 2 ** (cls.bits - 1), _block_size(height)
        stretches = np.array(cls.stretches, np.float32)[:, None]

        def steps_for(block: Array) -> Array:
            # There is one more negative integer than positive, and the largest weight gets it.
            low, high = block.min(axis=0), block.max(axis=0)
            steps = np.where(high > -low, high, low) / -half
            tried = np.where(np.abs(steps) < 1e-30, 1e-30, steps).astype(np.float32) * stretches
            scaled = block / tried[:, None]
            misses = np.square(np.rint(scaled).clip(-half, half - 1) - scaled).sum(axis=1)
            best = (misses * stretches**2).argmin(axis=0)
            return np.asarray(tried[best, np.arange(len(best))])

        integers, steps = rounded(weights, Grid(-half, half - 1, steps_for, size), correlation)
        # The kernel stores a last block that is not full like any other.
        integers = np.pad(integers, ((0, -height % size), (0, 0)))
        codes: Array = integers.view(np.uint8) + np.uint8(half)
        codes = codes[::2] | codes[1::2] << 4 if cls.bits == 4 else codes
        return np.ascontiguousarray(codes.T).reshape(width, len(steps), -1), steps.T.ravel()

    def _operands(self, build: Builder) -> tuple[ir.Value, ir.Value]:
        codes = self.stored(self.integers, f"{self.bits}bit", build)
        return codes, self.stored(self.steps, "scales", build)

    def product(self, linear: Linear, build: Builder) -> ir.Value:
        sizes = {"K": self.height, "N": self.width, "block_size": _block_size(self.height)}
        settings = {"bits": self.bits, "accuracy_level": _INTEGER_ARITHMETIC} | sizes
        y = build.op(KERNEL, linear.a, *self._operands(build), **settings)
        return with_bias(y, linear, build)

    def columns(self, ids: ir.Value, build: Builder) -> ir.Value:
        """Standard ops unpack what was picked, so the table stays narrow in any release."""
        codes, steps = self._operands(build)
        byte = np.arange(256)[:, None]
        meanings = np.hstack([byte % 16, byte // 16]) - 8 if self.bits == 4 else byte - 128
        picked = build.cast(build.op("Gather", codes, ids), ir.DataType.INT32)
        numbers = build.op("Gather", build.const(meanings, ir.DataType.FLOAT), picked)
        steps = build.op("Reshape", steps, build.const([self.width, -1, 1, 1]))
        scaled = build.op("Mul", numbers, build.op("Gather", steps, ids))
        spare, rank = -self.height % _block_size(self.height), len(build.shape(ids))
        rows = build.op("Reshape", scaled, build.const([0] * rank + [self.height + spare]))
        cut = (build.const([each]) for each in (0, self.height, rank))
        return build.op("Slice", rows, *cut) if spare else rows


class EightBitBlocks(_Blocks):
    name, bits, bytes_per_weight = "int8 in blocks, with int8 inputs", 8, 1.125
    savings = (0.62, 0.15)


class FourBitBlocks(_Blocks):
    name, bits, bytes_per_weight = "int4 in blocks", 4, 0.625
    savings = (0.75, 0.1)
    stretches = (0.88, 0.92, 0.96, 1, 1.04, 1.08)


class MixedFourBitBlocks(FourBitBlocks):
    name, savings, mixes = "int4 in blocks, mixed", (0.7, 0.05), True
