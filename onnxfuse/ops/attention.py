"""Attention: what it means, and the standard op."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.graph.bounds import lowest
from onnxfuse.graph.dims import Dim, nonnegative
from onnxfuse.graph.facts import FLOATS, Fact, Facts, fixed
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.ops.definition import Results, Trait, define, like_input, need, shape_of
from onnxfuse.ops.heads import heads_of, merged, repeat_heads
from onnxfuse.ops.spelling import DeclinedError, Speller

_SHORT_MASKS_SINCE = 24


def attention_shape(node: ir.Node, facts: Facts) -> Fact:
    shapes = [need(facts.shape(value)) for value in operands(node)]
    leading = [shape[:-2] for shape in shapes]
    if attribute(node, "whole"):  # It was a kernel, which stretches no query.
        del leading[1:]
    elif attribute(node, "groups", 1) > 1:
        leading[1:3] = [(*shape[:-1], 1) for shape in leading[1:3]]
    batch = facts.symbols.broadcast_shapes(*leading)
    return like_input(node, facts, (*batch, shapes[0][-2], shapes[2][-1]))


def kernel_shape(node: ir.Node, facts: Facts) -> list[Fact]:
    query, symbols = shape_of(node, facts), facts.symbols
    heads = attribute(node, "num_heads") or attribute(node, "q_num_heads")
    shared = attribute(node, "kv_num_heads", heads)
    if kind(node) == "ms.Attention":
        sizes = attribute(node, "qkv_hidden_sizes")
        width = sizes[2] if sizes else symbols.floor_divide(shape_of(node, facts, 1)[1], 3)
    elif operand(node, 2) is None:
        need((len(query) == 3 and operand(node, 1) is None) or None)
        width = symbols.floor_divide(query[2], heads + 2 * shared) * heads
    elif len(query) == 4:
        width = shape_of(node, facts, 2)[-1]
    else:
        value = shape_of(node, facts, 2)
        width = (value[3] if len(value) == 4 else symbols.floor_divide(value[2], shared)) * heads
    return [like_input(node, facts, (*query[:-1], width))]


def in_arithmetic(node: ir.Node, build: Speller) -> Results:
    (q, k, v), mask, groups = operands(node)[:3], operand(node, 3), attribute(node, "groups", 1)
    k, v = repeat_heads(build, k, groups), repeat_heads(build, v, groups)
    scale = build.like(attribute(node, "scale"), q)
    scores = build.op("Mul", build.op("MatMul", q, build.swap(k)), scale)
    scores = scores if mask is None else build.op("Add", scores, mask)
    return build.op("MatMul", build.op("Softmax", scores, axis=len(build.shape(scores)) - 1), v)


def fused(node: ir.Node, build: Speller) -> Results:
    inputs = operands(node)
    for value in inputs:
        build.shape(value)
    if attribute(node, "k_transposed"):
        inputs[1] = build.swap(inputs[1])
    settings = {"scale": attribute(node, "scale", 1.0), "whole": 1}
    return build.op("private.Attention", *inputs, **settings)


def later_keys(query: ir.Value, key: ir.Value, past: Dim, build: Speller) -> ir.Value:
    """For each query, the keys that come after it."""
    own = build.arange(past, past + build.shape(query)[2], query, key)
    return build.op("Greater", build.arange(0, build.shape(key)[2], key), build.unsqueeze(own, 1))


def scale_of(node: ir.Node, query: ir.Value, build: Speller) -> float:
    (size,) = fixed(build.shape(query)[3:]) or (0,)
    if not size and not attribute(node, "scale"):
        raise DeclinedError("its scale depends on a head size that is not known")
    return float(attribute(node, "scale") or 1 / math.sqrt(size))


def with_past(past: ir.Value | None, new: ir.Value, build: Speller) -> ir.Value:
    return new if past is None else build.op("Concat", past, new, axis=2)


def _padded_to(mask: ir.Value, key: ir.Value, hidden: ir.Value, build: Speller) -> ir.Value:
    """A mask that is shorter than the keys hides the rest of them."""
    shape = build.shape(mask)
    if not shape or (missing := build.shape(key)[2] - shape[-1]) == 0:
        return mask
    return build.op(
        "Pad", mask, build.dims([*[0] * (2 * len(shape) - 1), missing], mask, key), hidden
    )


def standard_attention(node: ir.Node, build: Speller) -> Results:
    counts = [attribute(node, name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    query, key, value = (
        heads_of(x, n, build) for x, n in zip(operands(node), counts, strict=False)
    )
    new_keys = build.shape(key)[2]
    key, value = (with_past(operand(node, i), x, build) for i, x in ((4, key), (5, value)))
    heads, shared, mask = build.shape(query)[1], build.shape(key)[1], operand(node, 3)
    if not isinstance(heads, int) or not isinstance(shared, int):
        raise DeclinedError("its number of heads is not fixed")
    zero, hidden = build.like(0, query), build.like(-math.inf, query)
    if mask is not None and build.facts.dtype(mask) == ir.DataType.BOOL:
        mask = build.op("Where", mask, zero, hidden)
    if mask is not None and build.facts.opset >= _SHORT_MASKS_SINCE:
        mask = _padded_to(mask, key, hidden, build)
    if attribute(node, "is_causal"):
        rows, past = build.shape(query)[2], build.shape(key)[2] - new_keys
        if past != 0 and new_keys not in (1, rows) and not nonnegative(rows - 2):
            raise DeclinedError("with a past and one query, the kernel sees every new key")
        mask = build.op("Where", later_keys(query, key, past, build), hidden, mask or zero)
    visible = None
    if operand(node, 3) is not None and mask is not None:
        # This op gives zeros for a row that is hidden whole.
        floor = build.like(lowest(build.facts.dtype(query) or ir.DataType.FLOAT), query)
        visible = build.op("Greater", build.reduce("ReduceMax", mask, -1), floor)
        mask = build.op("Where", visible, mask, zero)
    settings = {"scale": scale_of(node, query, build), "groups": heads // shared, "whole": 1}
    dtype = build.facts.dtype(zero)
    asked = attribute(node, "softmax_precision")
    wide = max(filter(None, (dtype, asked and ir.DataType(asked))), key=lambda t: t.bitwidth)
    inputs = (x and build.cast(x, wide) for x in (query, key, value, mask))
    y = build.cast(build.op("private.Attention", *inputs, **settings), dtype)
    y = y if visible is None else build.op("Mul", y, build.cast(visible, build.facts.dtype(y)))
    y = y if len(build.shape(node.inputs[0])) == 4 else merged(y, build)
    return y, key, value


define(
    "private.Attention",
    attention_shape,
    attributes="scale groups whole",
    expansion=in_arithmetic,
    mask=3,
)
define(
    "ms.FusedAttention",
    attention_shape,
    Trait.PRODUCT | Trait.FUNCTION,
    "scale k_transposed",
    expansion=fused,
    mask=3,
)
define(
    "Attention",
    kernel_shape,
    Trait.PRODUCT,
    # The output mode belongs to an output that is not handled.
    "scale is_causal q_num_heads kv_num_heads qk_matmul_output_mode",
    values={
        "softmax_precision": FLOATS,
        "softcap": (0,),
        "left_window_size": (-1,),
        "right_window_size": (-1,),
    },
    inputs=6,
    outputs=3,
    expansion=standard_attention,
    mask=3,
)
