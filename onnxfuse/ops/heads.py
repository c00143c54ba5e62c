"""Splitting, merging and repeating the heads of attention."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.ops.spelling import DeclinedError, Speller


def heads_of(x: ir.Value, count: int, build: Speller) -> ir.Value:
    shape = build.shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not isinstance(shape[2], int):
        raise DeclinedError(f"the head size of '{x.name}' is not known")
    return build.transpose(build.reshape(x, (*shape[:2], count, shape[2] // count)), (0, 2, 1, 3))


def merged(x: ir.Value, build: Speller) -> ir.Value:
    batch, heads, rows, size = build.shape(x)
    return build.reshape(build.transpose(x, (0, 2, 1, 3)), (batch, rows, heads * size))


def repeat_heads(build: Speller, x: ir.Value, groups: int) -> ir.Value:
    if groups == 1:
        return x
    batch, heads, length, size = build.shape(x)
    spread = build.expand(build.unsqueeze(x, 2), (groups, 1, 1))
    return build.reshape(spread, (batch, heads * groups, length, size), x)
