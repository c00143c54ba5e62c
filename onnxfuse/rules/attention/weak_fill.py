"""Attention whose hidden scores are replaced by a fill that real scores could come near."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder

# A score this far below the best of its row has no weight in float32.
_WEIGHTLESS = 30


def attend_beside_fill(
    inputs: tuple[ir.Value, ir.Value, ir.Value, ir.Value],
    keep: ir.Value,
    scale: float,
    build: Builder,
) -> ir.Value:
    """softmax(scale·Q·Kᵀ·keep + mask)·V, for a `keep` of ones and zeros.

    Almost always the scores are so small that `keep` makes no difference. Otherwise each key is
    there twice: as it is where it is kept, and as zeros where it is not.
    """
    query, key, values, mask = inputs
    kept, nothing = build.cast(keep, ir.DataType.BOOL), build.like(-math.inf, mask)
    halves = [build.op("Where", kept, *pair) for pair in ((mask, nothing), (nothing, mask))]
    gap = build.op("Sub", *(build.reduce("ReduceMax", each, -1) for each in halves))
    room = build.op("Sub", gap, build.like(_WEIGHTLESS, gap))
    room = build.op("Div", room, build.like(2 * scale, room))
    longest_key = build.reduce("ReduceMax", build.reduce("ReduceL2", key, -1), -2)
    largest = build.op("Mul", build.reduce("ReduceL2", query, -1), longest_key)
    is_near = build.op("Not", build.op("Less", largest, room))
    rows = build.op("ReduceSum", build.cast(is_near, ir.DataType.FLOAT), keepdims=0)

    def usual(inner: Builder) -> list[ir.Value]:
        return [inner.op("private.Attention", *inputs, scale=scale)]

    def doubled(inner: Builder) -> list[ir.Value]:
        keys = inner.op("Concat", key, inner.op("Mul", key, inner.like(0, key)), axis=-2)
        twice = inner.op("Concat", values, values, axis=-2)
        masks = (inner.expand(each, inner.shape(key)[-2:-1], key) for each in halves)
        both = inner.op("Concat", *masks, axis=-1)
        return [inner.op("private.Attention", query, keys, twice, both, scale=scale)]

    branches = {"then_branch": build.subgraph(doubled), "else_branch": build.subgraph(usual)}
    return build.op("If", build.cast(rows, ir.DataType.BOOL), **branches)
