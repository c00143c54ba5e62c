"""Lowers rotary embeddings."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.dims import nonnegative
from onnxfuse.graph.nodes import attribute, operands


@rule("lower-rotary", "private.Rotary", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    x, *tables = operands(node)
    kernel = build.target.choose(build.facts.dtype(x), "ms.RotaryEmbedding", "RotaryEmbedding")
    # On merged heads, the Transposes cancel against those of the projection and the attention.
    order = (0, 2, 1, 3) if attribute(node, "heads_axis") == 1 else (0, 1, 2, 3)
    split = build.transpose(x, order)
    batch, length, heads, size = shape = build.shape(split)
    merged = build.reshape(split, (batch, length, heads * size))
    cos, sin = (
        build.expand(build.squeeze(table, attribute(node, "heads_axis")), (batch, length, 1), x)
        for table in tables
    )
    settings = {"num_heads": heads, "interleaved": attribute(node, "interleaved")}
    if kernel == "RotaryEmbedding":
        rotated = build.op(kernel, merged, cos, sin, **settings)
    else:
        # This kernel looks its angles up by position, so each token gets a row of its own.
        cos, sin = (build.op("Flatten", table, axis=2) for table in (cos, sin))
        if not nonnegative(batch - 1):
            # It wants as many rows as a sequence has tokens, even if the batch is empty.
            spare = build.expand(build.like(0, x), (length, build.shape(cos)[1]), x)
            cos, sin = (build.op("Concat", table, spare, axis=0) for table in (cos, sin))
        rows = build.arange(0, batch * length, x)
        rotated = build.op(
            kernel, merged, build.reshape(rows, (batch, length), x), cos, sin, **settings
        )
    return build.transpose(build.reshape(rotated, shape), order)
