"""onnxruntime's attention and rotary ops, in private and standard ops."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, rule
from onnxfuse.graph.bounds import lowest
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.targets.decompose.simple import refuse_outputs

INT64 = ir.DataType.INT64


def refuse(node: ir.Node, inputs: range, *attributes: str) -> None:
    used = [name for name in attributes if (attribute(node, name) or 0) > 0]
    used += [f"input {index}" for index in inputs if operand(node, index) is not None]
    if used:
        raise DeclinedError(f"it uses {used[0]}")


def heads_of(x: ir.Value, count: int, build: Builder) -> ir.Value:
    shape = build.shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or not isinstance(shape[2], int):
        raise DeclinedError(f"the head size of '{x.name}' is not known")
    return build.transpose(build.reshape(x, (*shape[:2], count, shape[2] // count)), (0, 2, 1, 3))


def merged(x: ir.Value, build: Builder) -> ir.Value:
    batch, heads, rows, size = build.shape(x)
    return build.reshape(build.transpose(x, (0, 2, 1, 3)), (batch, rows, heads * size))


def _padding(mask: ir.Value, key: ir.Value, fill: float, build: Builder) -> ir.Value:
    """Lengths, or ones and zeros for each key, as an added mask."""
    rank, mask = len(build.shape(mask)), build.cast(mask, INT64)
    if rank > 3 or (rank == 1 and build.shape(mask)[0] != build.shape(key)[0]):
        raise DeclinedError("its mask is neither lengths nor ones and zeros")
    if rank == 1:
        keep = build.op("Less", build.arange(0, build.shape(key)[2], key), build.unsqueeze(mask, 1))
    else:
        keep = build.op("Greater", mask, build.const(0))
    keep = build.unsqueeze(keep, *((1,) if rank == 3 else (1, 2)))
    return build.op("Where", keep, build.like(0, key), build.like(fill, key))


def later_keys(query: ir.Value, key: ir.Value, past: Dim, build: Builder) -> ir.Value:
    """For each query, the keys that come after it."""
    own = build.arange(past, past + build.shape(query)[2], query, key)
    return build.op("Greater", build.arange(0, build.shape(key)[2], key), build.unsqueeze(own, 1))


def _attend(
    node: ir.Node,
    build: Builder,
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
    attended = build.op("private.Attention", *qkv, mask, scale=scale_of(node, query, build))
    return merged(attended, build)


def scale_of(node: ir.Node, query: ir.Value, build: Builder) -> float:
    (size,) = fixed(build.shape(query)[3:]) or (1,)
    return float(attribute(node, "scale") or 1 / math.sqrt(size))


def with_past(past: ir.Value | None, new: ir.Value, build: Builder) -> ir.Value:
    return new if past is None else build.op("Concat", past, new, axis=2)


@rule("decompose", "ms.MultiHeadAttention", role="lowering")
def multi_head(node: ir.Node, build: Builder) -> Replacement:
    refuse(node, range(8, 10))
    refuse_outputs(node, 3)
    if operand(node, 2) is None:
        raise DeclinedError("its queries, keys and values are packed")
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
    return dict(zip(node.outputs, (result, key, value), strict=False))


@rule("decompose", "ms.Attention", role="lowering")
def projecting(node: ir.Node, build: Builder) -> Replacement:
    refuse(node, range(6, 7), "do_rotary", "past_present_share_buffer")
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
    if len(node.outputs) > 1:
        results.append(build.op("Concat", *(build.unsqueeze(each, 0) for each in cache), axis=0))
    return dict(zip(node.outputs, results, strict=True))


def rotated(
    x: ir.Value, ids: ir.Value | None, tables: list[ir.Value], interleaved: int, build: Builder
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


@rule("decompose", "ms.RotaryEmbedding", role="lowering")
def rotary(node: ir.Node, build: Builder) -> Replacement:
    refuse(node, range(0), "is_packed_batching")
    x, ids, *tables = operands(node)
    shape, widths = build.shape(x), fixed((build.shape(x)[-1], build.shape(tables[0])[-1]))
    if widths is None:
        raise DeclinedError("its head size is not known")
    split = heads_of(x, attribute(node, "num_heads") or widths[0] // (2 * widths[1]), build)
    if len(build.shape(ids)) < 2:
        ids = build.op("Add", build.arange(0, build.shape(split)[2], x), ids)
    if turned := attribute(node, "rotary_embedding_dim"):
        tables = [build.slice(table, 1, 0, turned // 2) for table in tables]
    y = rotated(split, ids, tables, attribute(node, "interleaved", 0), build)
    return y if len(shape) == 4 else merged(y, build)


@rule("decompose", "ms.GroupQueryAttention", role="lowering")
def grouped(node: ir.Node, build: Builder) -> Replacement:
    refuse(
        node, range(11, 17), "softcap", "smooth_softmax", "kv_cache_bit_width", "local_window_size"
    )
    refuse_outputs(node, 3)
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
    lengths = build.reshape(build.cast(node.inputs[5], INT64), (build.shape(query)[0], 1), query)  # type: ignore[arg-type]
    lengths = build.op("Add", lengths, build.const(1))
    past = build.op("Max", build.op("Sub", lengths, build.dims([rows], query)), build.const(0))
    positions = build.op("Add", past, build.arange(0, rows, query))
    if attribute(node, "do_rotary"):
        tables = [value for value in node.inputs[7:9] if value is not None]
        interleaved, ids = attribute(node, "rotary_interleaved", 0), operand(node, 9) or positions
        query, key = (rotated(x, ids, tables, interleaved, build) for x in (query, key))
    cache = [
        _written_at(operand(node, index), new, positions, past, build)
        for index, new in ((3, key), (4, value))
    ]
    keys = build.arange(0, build.shape(cache[0])[2], cache[0])
    last = build.op("Sub", build.unsqueeze(lengths, 2), build.const(1))
    if attribute(node, "causal", 1):
        last = build.op("Min", last, build.unsqueeze(positions, 2))
    hidden = build.unsqueeze(build.op("Greater", keys, last), 1)
    mask = build.op(
        "Where", hidden, build.like(-math.inf, key), operand(node, 10) or build.like(0, key)
    )
    settings = {"scale": scale_of(node, query, build), "groups": heads // shared}
    result = merged(build.op("private.Attention", query, *cache, mask, **settings), build)
    return dict(zip(node.outputs, (result, *cache), strict=False))


def _written_at(
    past: ir.Value | None, new: ir.Value, positions: ir.Value, lengths: ir.Value, build: Builder
) -> ir.Value:
    """The cache with `new` at each sequence's positions, and zeros after them."""
    if past is None:
        return new
    kept = build.op("Less", build.arange(0, build.shape(past)[2], past), lengths)
    kept = build.op("Where", build.unsqueeze(kept, 1, 3), past, build.like(0, past))
    room = build.op("Concat", kept, build.op("Mul", new, build.like(0, new)), axis=2)
    indices = build.expand(build.unsqueeze(positions, 1, 3), build.shape(new), new)
    return build.op("ScatterElements", room, indices, new, axis=2)


RULES = (multi_head, projecting, rotary, grouped)
