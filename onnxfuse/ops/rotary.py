"""Rotary position embeddings."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import Results, Trait, define, same_shape
from onnxfuse.ops.heads import heads_of, merged
from onnxfuse.ops.spelling import DeclinedError, Speller


def rotation(node: ir.Node, build: Speller) -> Results:
    (x, cos, sin), interleaved = operands(node), attribute(node, "interleaved")
    shape = build.shape(x)
    (half,) = fixed(build.shape(cos)[-1:]) or (0,)
    if not half:
        raise DeclinedError("the width of its tables is not known")
    cuts = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    a, b = (build.slice(x, -1, *cut) for cut in cuts)
    parts = [
        build.op("Sub", build.op("Mul", a, cos), build.op("Mul", b, sin)),
        build.op("Add", build.op("Mul", b, cos), build.op("Mul", a, sin)),
    ]
    if not interleaved:
        return build.op("Concat", *parts, axis=3)
    stacked = build.op("Concat", *(build.unsqueeze(part, 4) for part in parts), axis=4)
    return build.reshape(stacked, shape, x)


def rotated(
    x: ir.Value, ids: ir.Value | None, tables: list[ir.Value], interleaved: int, build: Speller
) -> ir.Value:
    cos, sin = (
        build.with_rank(build.op("Gather", table, ids) if ids else table, 3) for table in tables
    )
    sizes = fixed((build.shape(cos)[-1], build.shape(x)[-1]))
    if sizes is None:
        raise DeclinedError("the width of its tables is not known")
    turned = build.slice(x, 3, 0, 2 * sizes[0])
    angles = (build.unsqueeze(each, 1) for each in (cos, sin))
    y = build.op("private.Rotary", turned, *angles, heads_axis=1, interleaved=interleaved)
    return (
        y
        if 2 * sizes[0] == sizes[1]
        else build.op("Concat", y, build.slice(x, 3, 2 * sizes[0], sizes[1]), axis=3)
    )


def contrib(node: ir.Node, build: Speller) -> Results:
    x, ids, *tables = operands(node)
    shape, widths = build.shape(x), fixed((build.shape(x)[-1], build.shape(tables[0])[-1]))
    if widths is None:
        raise DeclinedError("its head size is not known")
    split = heads_of(x, attribute(node, "num_heads") or widths[0] // (2 * widths[1]), build)
    if len(build.shape(ids)) < 2:
        ids = build.op("Add", build.arange(0, build.shape(split)[2], x), ids)
    if attribute(node, "rotary_embedding_dim") not in (None, 0, 2 * widths[1]):
        raise DeclinedError("its tables are wider than the rotated part, which the kernel misreads")
    y = rotated(split, ids, tables, attribute(node, "interleaved", 0), build)
    return y if len(shape) == 4 else merged(y, build)


def standard(node: ir.Node, build: Speller) -> Results:
    x, *tables = operands(node)[:3]
    split = heads_of(x, attribute(node, "num_heads"), build)
    y = rotated(split, operand(node, 3), tables, attribute(node, "interleaved", 0), build)
    return y if split is x else merged(y, build)


_SETTINGS = "interleaved num_heads rotary_embedding_dim"
define("private.Rotary", same_shape, attributes="heads_axis interleaved", expansion=rotation)
define(
    "RotaryEmbedding", same_shape, Trait.HALF_SAFE, _SETTINGS, inputs=4, expansion=standard, flops=3
)
define(
    "ms.RotaryEmbedding",
    same_shape,
    Trait.HALF_SAFE,
    _SETTINGS,
    inputs=4,
    values={"is_packed_batching": (0,), "scale": (0, 1)},
    expansion=contrib,
    flops=3,
)
