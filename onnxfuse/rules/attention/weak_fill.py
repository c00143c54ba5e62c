"""Attention whose hidden scores are replaced by a fill that real scores could come near."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.movement import before_layout

# A score this far below the best of its row has no weight in float32.
_WEIGHTLESS = 30


def attend_beside_fill(
    inputs: tuple[ir.Value, ir.Value, ir.Value, ir.Value],
    keep: ir.Value,
    scale: float,
    build: Builder,
) -> ir.Value:
    """softmax(scale·Q·Kᵀ·keep + mask)·V, for a `keep` of ones and zeros.

    Almost always the scores are so small that `keep` makes no difference. Otherwise it is done
    again with each key twice: as it is where it is kept, and as zeros where it is not.
    """
    query, key, values, mask = inputs
    kept, nothing = build.cast(keep, ir.DataType.BOOL), build.like(-math.inf, mask)
    halves = [build.op("Where", kept, *pair) for pair in ((mask, nothing), (nothing, mask))]
    gap = build.op("Sub", *(build.largest(each, -1, floor=-math.inf) for each in halves))
    room = build.op("Sub", gap, build.like(_WEIGHTLESS, gap))
    room = build.op("Max", build.op("Div", room, build.like(2 * scale, room)), build.like(0, room))
    # A row that keeps nothing has no use for its query.
    is_open = build.largest(build.cast(keep, build.facts.dtype(query)), -1, floor=0)
    query = build.op("Mul", query, is_open)
    longest_key = build.largest(_lengths(key, build), -2, floor=0)
    largest = build.op("Mul", _lengths(query, build), longest_key)
    is_near = build.cast(build.op("Greater", largest, room), ir.DataType.FLOAT)
    any_near = build.largest(build.op("Reshape", is_near, build.const([-1])), 0, floor=0)
    usual = build.op("private.Attention", query, key, values, mask, scale=scale)

    def doubled(inner: Builder) -> list[ir.Value]:
        # With their own Transposes, so that those outside can cancel against the kernel's.
        query, key, values = (_laid_out_anew(each, inner) for each in inputs[:3])
        keys = inner.op("Concat", key, inner.op("Mul", key, inner.like(0, key)), axis=-2)
        twice = inner.op("Concat", values, values, axis=-2)
        masks = (inner.expand(each, inner.shape(key)[-2:-1], key) for each in halves)
        both = inner.op("Concat", *masks, axis=-1)
        return [inner.op("private.Attention", query, keys, twice, both, scale=scale)]

    return build.op(
        "If",
        build.cast(any_near, ir.DataType.BOOL),
        then_branch=build.subgraph(doubled),
        else_branch=build.subgraph(lambda inner: [inner.op("Identity", usual)]),
    )


def _laid_out_anew(value: ir.Value, build: Builder) -> ir.Value:
    x, chain = before_layout(value)
    for node in chain:
        x = build.copy(node, [x, *node.inputs[1:]]).outputs[0]
    return x


def _lengths(rows: ir.Value, build: Builder) -> ir.Value:
    """ReduceL2 has no fast path in onnxruntime."""
    return build.op("Sqrt", build.reduce("ReduceSum", build.op("Mul", rows, rows), -1))
