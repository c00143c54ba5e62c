"""Spreads each channel of a product's input over its neighbours, with an orthogonal matrix.

Smoothing evens out channels that are always loud. After a gate, other channels are loud in each
token, and only mixing keeps them from setting the step of the whole row. It evens out weights too.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array

BLOCK = 32
# It is its own inverse.
_HADAMARD = (BLOCK**-0.5 * reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)).astype(np.float32)


def suits(width: int) -> bool:
    """On a narrower input, mixing costs about as much as the product."""
    return width % BLOCK == 0 and width >= 4 * BLOCK


def mixed_rows(rows: Array) -> Array:
    return np.asarray((rows.reshape(-1, BLOCK) @ _HADAMARD).reshape(rows.shape))


def mixed_value(x: ir.Value, width: int, build: Builder) -> ir.Value:
    """The same at run time, for a value whose last axis has this width."""

    def with_last(sizes: list[int]) -> ir.Value:
        if rank := build.facts.rank(x):
            return build.const([0] * (rank - 1) + sizes)
        leading = build.op("Slice", build.op("Shape", x), build.const([0]), build.const([-1]))
        return build.op("Concat", leading, build.const(sizes), axis=0)

    blocks = build.op("Reshape", x, with_last([width // BLOCK, BLOCK]))
    blocks = build.op("MatMul", blocks, build.const(_HADAMARD, ir.DataType.FLOAT))
    return build.op("Reshape", blocks, with_last([width]))
