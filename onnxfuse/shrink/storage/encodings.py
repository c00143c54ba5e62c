"""Narrow forms of a weight, each with the nodes that widen it again.

They use Cast and Mul, which onnxruntime folds at load. It never folds DequantizeLinear.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array, dims_of, lazy

FLOAT16_MAX = 65504.0
BLOCK = 32

# If no element reaches this, most are subnormal in float16 and lose digits.
_FAINT = 2.0**-8
# With fewer rows, a factor for each column costs too many bytes.
_MANY_ROWS = 64
# Moves block scales to the middle of float16's range.
_HEADROOM = 1024


def peak_of(array: Array) -> float:
    """The largest magnitude; NaN if there is one."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))


@dataclass(frozen=True)
class Half:
    """float16, times a power of two where the weight is too faint for it."""

    source: ir.TensorProtocol
    peak: float

    def widened(self, build: Builder, name: str) -> ir.Value:
        faint = 2.0**-100 < self.peak < _FAINT
        factor = np.float32(2.0 ** math.floor(math.log2(self.peak)) if faint else 1)

        def scaled() -> Array:
            return self.source.numpy() / factor if faint else self.source.numpy()

        stored = lazy(scaled, ir.DataType.FLOAT16, dims_of(self.source))
        wide = build.cast(build.stored(stored, f"{name}_fp16"), ir.DataType.FLOAT)
        return build.op("Mul", wide, build.like(factor, wide)) if faint else wide


class Blocks:
    """int8, times a scale for each block of a row, times a factor for each column.

    The factors even out the columns, so that one large column does not coarsen its whole block.
    """

    def __init__(self, source: ir.TensorProtocol, *, whole_rows: bool) -> None:
        self._source, self._dims = source, dims_of(source)
        self._row_dims = self._dims[next(i for i, size in enumerate(self._dims) if size > 1) + 1 :]
        width = math.prod(self._row_dims)
        self._block = width if whole_rows else _block_size(width)
        matrix = self._matrix()
        # The squares of a dead channel are zero in float32, and its scale would then overflow.
        spread = np.sqrt(np.einsum("ij,ij->j", matrix, matrix, dtype=np.float64) / len(matrix))
        spread = spread if len(matrix) >= _MANY_ROWS else spread.max()
        self._factors = (np.maximum(spread, 1e-30) / _HEADROOM).astype(np.float32)
        blocks = self._blocks(matrix)
        scales = np.abs(blocks, out=blocks).max(axis=1, keepdims=True) / 127
        # Rounded up, so that no element is clipped and no scale is zero.
        self._scales = np.nextafter(scales.astype(np.float16), np.float16(np.inf))

    def _matrix(self) -> Array:
        return np.asarray(self._source.numpy(), np.float32).reshape(-1, math.prod(self._row_dims))

    def _blocks(self, matrix: Array) -> Array:
        return np.asarray(matrix / self._factors).reshape(-1, self._block)

    def _integers(self) -> Array:
        blocks = self._blocks(self._matrix())
        blocks /= self._scales.astype(np.float32)
        return np.rint(blocks, out=blocks)

    def widened(self, build: Builder, name: str) -> ir.Value:
        stored = lazy(self._integers, ir.DataType.INT8, (len(self._scales), self._block))
        integers = build.cast(build.stored(stored, f"{name}_int8"), ir.DataType.FLOAT)
        scales = build.cast(build.stored(self._scales, f"{name}_scales"), ir.DataType.FLOAT)
        even = build.reshape(build.op("Mul", integers, scales), self._dims)
        factors = np.reshape(self._factors, self._row_dims if self._factors.ndim else ())
        wide = build.op("Mul", even, build.stored(np.asarray(factors), f"{name}_factors"))
        return build.cast(wide, self._source.dtype)


def _block_size(width: int) -> int:
    """The divisor of a row's length that is nearest to BLOCK, or the whole row."""
    sizes = [size for size in range(BLOCK // 2, 4 * BLOCK + 1) if width % size == 0]
    return min(sizes, key=lambda size: abs(math.log(size / BLOCK)), default=width)
