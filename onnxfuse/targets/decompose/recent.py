"""Standard ops that are newer than the opset that the caller allows."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, Rule, rule
from onnxfuse.graph.bounds import lowest
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.graph.schemas import schema_at
from onnxfuse.targets import primitives
from onnxfuse.targets.decompose import attention, simple


@rule("decompose", "Gelu", role="lowering")
def gelu(node: ir.Node, build: Builder) -> Replacement:
    return primitives.gelu(build, operands(node)[0], attribute(node, "approximate", "none"))


@rule("decompose", "HardSwish", role="lowering")
def hard_swish(node: ir.Node, build: Builder) -> Replacement:
    return primitives.hard_swish(build, operands(node)[0])


@rule("decompose", "Swish", role="lowering")
def swish(node: ir.Node, build: Builder) -> Replacement:
    return primitives.quick_gelu(build, operands(node)[0], attribute(node, "alpha", 1.0))


@rule("decompose", "RMSNormalization", role="lowering")
def rms_norm(node: ir.Node, build: Builder) -> Replacement:
    return simple.simplified_norm.rewrite(node, build)


@rule("decompose", "RotaryEmbedding", role="lowering")
def rotary(node: ir.Node, build: Builder) -> Replacement:
    x, *tables = operands(node)[:3]
    split = attention.heads_of(x, attribute(node, "num_heads"), build)
    y = attention.rotated(split, operand(node, 3), tables, attribute(node, "interleaved", 0), build)
    return y if split is x else attention.merged(y, build)


@rule("decompose", "Attention", role="lowering")
def standard_attention(node: ir.Node, build: Builder) -> Replacement:
    attention.refuse(node, range(6, 7), "softcap")
    simple.refuse_outputs(node, 3)
    counts = [attribute(node, name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, key, value = (
        attention.heads_of(x, n, build) for x, n in zip(operands(node), counts, strict=False)
    )
    new_keys = build.shape(key)[2]
    key, value = (
        attention.with_past(operand(node, i), x, build) for i, x in ((4, key), (5, value))
    )
    heads, shared, mask = build.shape(query)[1], build.shape(key)[1], operand(node, 3)
    if not isinstance(heads, int) or not isinstance(shared, int):
        raise DeclinedError("its number of heads is not fixed")
    zero, hidden = build.like(0, query), build.like(-math.inf, query)
    if mask is not None and build.facts.dtype(mask) == ir.DataType.BOOL:
        mask = build.op("Where", mask, zero, hidden)
    if attribute(node, "is_causal"):
        past = build.shape(key)[2] - new_keys
        mask = build.op(
            "Where", attention.later_keys(query, key, past, build), hidden, mask or zero
        )
    visible = None
    if operand(node, 3) is not None and mask is not None:
        # This op gives zeros for a row that is hidden whole.
        floor = build.like(lowest(build.facts.dtype(query) or ir.DataType.FLOAT), query)
        visible = build.op("Greater", build.reduce("ReduceMax", mask, -1), floor)
        mask = build.op("Where", visible, mask, zero)
    settings = {"scale": attention.scale_of(node, query, build), "groups": heads // shared}
    y = build.op("private.Attention", query, key, value, mask, **settings)
    y = y if visible is None else build.op("Mul", y, build.cast(visible, build.facts.dtype(y)))
    y = y if len(build.shape(node.inputs[0])) == 4 else attention.merged(y, build)
    return dict(zip(node.outputs, (y, key, value), strict=False))


@rule("decompose", "Shape", role="lowering")
def partial_shape(node: ir.Node, build: Builder) -> Replacement:
    if not node.attributes:
        return None
    whole = build.op("Shape", node.inputs[0])
    return build.slice(whole, 0, attribute(node, "start", 0), attribute(node, "end", 2**31))


def rules_above(ceiling: int) -> list[Rule]:
    ops = (gelu, hard_swish, swish, rms_norm, rotary, standard_attention, simple.early_norm)
    newer = [each for each in ops if not any(schema_at(op, ceiling) for op in each.roots)]
    return newer + ([partial_shape] if ceiling < 15 else [])
