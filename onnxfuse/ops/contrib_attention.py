"""onnxruntime's attention ops."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.graph.bounds import lowest
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.attention import kernel_shape, later_keys, scale_of, with_past
from onnxfuse.ops.definition import Results, Trait, define
from onnxfuse.ops.heads import heads_of, merged
from onnxfuse.ops.rotary import rotated
from onnxfuse.ops.spelling import DeclinedError, Speller

INT64 = ir.DataType.INT64


def _padding(mask: ir.Value, key: ir.Value, fill: float, build: Speller) -> ir.Value:
    """Lengths, or ones and zeros for each key, as an added mask."""
    rank, mask = len(build.shape(mask)), build.cast(mask, INT64)
    # A longer list holds start positions too, and its axis would not be named as the batch is.
    own, batch = (build.facts.symbols.nominal(build.shape(x)[0]) for x in (mask, key))
    if rank > 3 or (rank == 1 and own != batch):
        raise DeclinedError("its mask is neither lengths nor ones and zeros")
    if rank == 2 and build.shape(mask)[1] == 1 != build.shape(key)[2]:
        raise DeclinedError("its mask has one column, which the kernel ignores")
    if rank == 1:
        keep = build.op("Less", build.arange(0, build.shape(key)[2], key), build.unsqueeze(mask, 1))
    else:
        keep = build.op("Greater", mask, build.const(0))
    keep = build.unsqueeze(keep, *((1,) if rank == 3 else (1, 2)))
    return build.op("Where", keep, build.like(0, key), build.like(fill, key))


def _attend(
    node: ir.Node,
    build: Speller,
    qkv: list[ir.Value],
    padding: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    query, key, _ = qkv
    fill = attribute(node, "mask_filter_value", -10000.0)
    mask = padding and _padding(padding, key, fill, build)
    if attribute(node, "unidirectional"):
        later = later_keys(query, key, build.shape(key)[2] - build.shape(query)[2], build)
        floor = build.like(lowest(build.facts.dtype(key) or ir.DataType.FLOAT), key)
        mask = build.op("Where", later, floor, mask or build.like(0, key))
    if bias is not None:
        mask = bias if mask is None else build.op("Add", mask, bias)
    attended = build.op(
        "private.Attention", *qkv, mask, scale=scale_of(node, query, build), whole=1
    )
    return merged(attended, build)


def multi_head(node: ir.Node, build: Speller) -> Results:
    if operand(node, 2) is None:
        raise DeclinedError("its queries, keys and values are packed")
    if operand(node, 6) is not None and sum(bool(each.name) for each in node.outputs[1:3]) < 2:
        raise DeclinedError("it has a past and no present, which the kernel misreads")
    qkv, heads = operands(node)[:3], attribute(node, "num_heads")
    if (bias := operand(node, 3)) is not None:
        width = build.shape(qkv[0])[2]
        if not isinstance(width, int):
            raise DeclinedError("the width of its queries is not known")
        cuts = ((0, width), (width, 2 * width), (2 * width, 2**62))
        # Keys and values that are already split into heads get no bias.
        qkv = [
            x if len(build.shape(x)) == 4 else build.op("Add", x, build.slice(bias, 0, *cut))
            for x, cut in zip(qkv, cuts, strict=True)
        ]
    query, key, value = (heads_of(x, heads, build) for x in qkv)
    if attribute(node, "unidirectional") and build.shape(query)[2] != build.shape(key)[2]:
        raise DeclinedError("it is causal, and may have more new keys than queries")
    key, value = with_past(operand(node, 6), key, build), with_past(operand(node, 7), value, build)
    result = _attend(node, build, [query, key, value], operand(node, 4), operand(node, 5))
    return result, key, value


def projecting(node: ir.Node, build: Speller) -> Results:
    x, weight = operands(node)[:2]
    (total,) = fixed(build.shape(weight)[1:]) or (0,)
    packed = build.op("MatMul", x, weight)
    packed = packed if operand(node, 2) is None else build.op("Add", packed, node.inputs[2])
    parts = build.split(packed, 2, attribute(node, "qkv_hidden_sizes", [total // 3] * 3))
    query, *cache = (heads_of(part, attribute(node, "num_heads"), build) for part in parts)
    if (past := operand(node, 4)) is not None:
        cache = [
            with_past(build.op("Gather", past, build.const(i)), new, build)
            for i, new in enumerate(cache)
        ]
    results = [_attend(node, build, [query, *cache], operand(node, 3), operand(node, 5))]
    if len(node.outputs) > 1 and build.shape(cache[0]) == build.shape(cache[1]):
        results.append(build.op("Concat", *(build.unsqueeze(each, 0) for each in cache), axis=0))
    return results


def grouped(node: ir.Node, build: Speller) -> Results:
    heads, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    qkv = operands(node)[:3]
    if operand(node, 1) is None:
        (width,) = fixed(build.shape(qkv[0])[2:]) or (0,)
        size = width // (heads + 2 * shared)
        qkv = list(build.split(qkv[0], 2, [heads * size, shared * size, shared * size]))
    query, key, value = (
        heads_of(x, n, build) for x, n in zip(qkv, (heads, shared, shared), strict=True)
    )
    rows = build.shape(query)[2]
    # Each sequence has a length of its own, and its new tokens come right after its own past.
    last, total = (build.cast(x, INT64) for x in node.inputs[5:7] if x is not None)
    last = build.reshape(last, (build.shape(query)[0], 1), query)
    lengths = build.op("Add", last, build.const(1))
    total = build.op("Reshape", total, build.const([1]))
    is_first = build.op("Equal", total, build.dims([rows], query))
    past = build.op(
        "Where", is_first, build.const(0), build.op("Sub", lengths, build.dims([rows], query))
    )
    positions = build.op("Add", past, build.arange(0, rows, query))
    if attribute(node, "do_rotary"):
        tables = [value for value in node.inputs[7:9] if value is not None]
        interleaved, ids = attribute(node, "rotary_interleaved", 0), operand(node, 9)
        ids = positions if ids is None else _given_positions(ids, is_first, query, build)
        query, key = (rotated(x, ids, tables, interleaved, build) for x in (query, key))
    cache = [
        _written_at(operand(node, index), new, positions, past, build)
        for index, new in ((3, key), (4, value))
    ]
    # A past that has room for the new tokens keeps its length.
    room = total
    if (buffer := operand(node, 3)) is not None:
        longer = build.dims(build.shape(buffer)[2:3], buffer)
        room = build.op("Where", build.op("Greater", longer, total), longer, total)
    present = [_first(x, 2, room, build) for x in cache]
    if operand(node, 10) is not None:
        cache = [_first(x, 2, total, build) for x in cache]
    keys = build.arange(0, build.shape(cache[0])[2], cache[0])
    last = build.unsqueeze(last, 2)
    if attribute(node, "causal", 1):
        last = build.op("Min", last, build.unsqueeze(positions, 2))
    hidden = build.unsqueeze(build.op("Greater", keys, last), 1)
    mask = build.op(
        "Where", hidden, build.like(-math.inf, key), operand(node, 10) or build.like(0, key)
    )
    settings = {"scale": scale_of(node, query, build), "groups": heads // shared, "whole": 1}
    result = merged(build.op("private.Attention", query, *cache, mask, **settings), build)
    return result, *present


def _first(x: ir.Value, axis: int, count: ir.Value, build: Speller) -> ir.Value:
    return build.op("Slice", x, build.const([0]), count, build.const([axis]))


def _given_positions(
    ids: ir.Value, is_first: ir.Value, query: ir.Value, build: Speller
) -> ir.Value:
    """The kernel reads the ids as one flat list. On a first prompt it counts on from the first."""
    batch, _, rows, _ = build.shape(query)
    flat = build.op("Reshape", ids, build.const([-1]))
    counted = build.op("Add", build.slice(flat, 0, 0, 1), build.arange(0, rows, query))
    places = build.reshape(build.arange(0, batch * rows, query), (batch, rows), query)
    places = build.op("Where", is_first, build.const(0), places)
    return build.op("Where", is_first, counted, build.op("Gather", flat, places))


def _written_at(
    past: ir.Value | None, new: ir.Value, positions: ir.Value, lengths: ir.Value, build: Speller
) -> ir.Value:
    """The cache with `new` at each sequence's positions, and zeros after them."""
    if past is None:
        return new
    kept = build.op("Less", build.arange(0, build.shape(past)[2], past), lengths)
    kept = build.op("Where", build.unsqueeze(kept, 1, 3), past, build.like(0, past))
    zeros = build.expand(build.like(0, new), build.shape(new), new)
    room = build.op("Concat", kept, zeros, axis=2)
    indices = build.expand(build.unsqueeze(positions, 1, 3), build.shape(new), new)
    return build.op("ScatterElements", room, indices, new, axis=2)


_SETTINGS = "num_heads scale mask_filter_value unidirectional"
define(
    "ms.MultiHeadAttention",
    kernel_shape,
    Trait.PRODUCT,
    _SETTINGS,
    inputs=8,
    outputs=3,
    expansion=multi_head,
    mask=5,
)
define(
    "ms.Attention",
    kernel_shape,
    Trait.PRODUCT,
    f"{_SETTINGS} qkv_hidden_sizes rotary_embedding_dim",
    values={"do_rotary": (0,), "past_present_share_buffer": (0,)},
    inputs=6,
    outputs=2,
    expansion=projecting,
    mask=5,
)
define(
    "ms.GroupQueryAttention",
    kernel_shape,
    Trait.PRODUCT,
    # The epsilons belong to inputs that are not handled.
    """num_heads kv_num_heads scale causal do_rotary rotary_interleaved
    q_norm_epsilon k_norm_epsilon qk_norm_epsilon""",
    values={
        **dict.fromkeys(
            ("softcap", "qk_output", "kv_cache_bit_width", "sliding_window_cache"), (0,)
        ),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
        "smooth_softmax": (0, -1),
        "local_window_size": (-1,),
    },
    inputs=11,
    outputs=3,
    expansion=grouped,
)
