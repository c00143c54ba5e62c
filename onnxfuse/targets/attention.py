"""Lowers attention to MultiHeadAttention, the standard Attention, or a FusedAttention function."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.bounds import bounds, lowest
from onnxfuse.graph.dims import Shape, nonnegative, padded, product
from onnxfuse.graph.movement import LAYOUT, swaps_last_axes
from onnxfuse.graph.nodes import attribute, made_by, operand, operands
from onnxfuse.ops.definition import Results
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.target import Target

MULTI_HEAD = "ms.MultiHeadAttention"
_HEADS_FIRST = (0, 2, 1, 3)


def kernel_type(target: Target, dtype: ir.DataType, *, masked: bool) -> ir.DataType:
    """The type to attend in. Declines if no kernel is at least as precise as `dtype`."""
    # The CPU computes float16 in float32 anyway, where a mask of −65504 absorbs no score.
    widen = target.on_cpu and (masked or target.contrib)
    if dtype == ir.DataType.FLOAT16 and widen:
        dtype = ir.DataType.FLOAT
    target.choose(dtype, MULTI_HEAD if target.contrib else "Attention")
    return dtype


@dataclass(frozen=True)
class _Operands:
    query: ir.Value
    key: ir.Value
    value: ir.Value
    mask: ir.Value | None
    scale: float
    groups: int = 1
    is_mask_spread: bool = False  # over the batch and the heads, wherever the kernels need that


def _spread(parts: _Operands, build: Builder, *, whole_query: bool) -> _Operands:
    """The kernels broadcast nothing but the mask's first two axes, so the rest is written out."""

    def leading(x: ir.Value, *, heads: bool) -> Shape:
        lead = build.shape(x)[:-2]
        return (*lead, 1, 1) if heads else (*lead[:-1], 1, 1, 1)

    query, ungrouped = parts.query, parts.groups == 1
    for other in filter(None, () if whole_query else (parts.key, parts.value, parts.mask)):
        query = build.expand(query, leading(other, heads=ungrouped or other is parts.mask), other)
    key, value = (
        build.expand(x, leading(query, heads=ungrouped), query) for x in (parts.key, parts.value)
    )
    sizes = build.shape(query)[-2], build.shape(key)[-2]
    mask = parts.mask and build.expand(
        build.with_rank(parts.mask, len(build.shape(query))), sizes, query, key
    )
    return replace(parts, query=query, key=key, value=value, mask=mask)


def _unshared(mask: ir.Value, lead: Shape, build: Builder, *near: ir.Value) -> ir.Value:
    """Older MultiHeadAttention kernels misread a mask that the batch or the heads share."""
    if all(map(build.target.allows, (Feature.SHARED_MASK, Feature.MASK_WITHOUT_HEADS))):
        return mask
    return build.expand(mask, (*lead, 1, 1), *near)


def _with_four_axes(parts: _Operands, build: Builder) -> _Operands:
    """Batch, heads, rows and features, where the number of heads is fixed."""
    lead = build.shape(parts.query)[:-2]
    has_heads = len(lead) > 1 and isinstance(lead[-1], int)
    if len(lead) == 2 and has_heads:
        return parts
    batch = lead[:-1] if has_heads else lead

    def regroup(x: ir.Value) -> ir.Value:
        if any(size != 1 for size in build.shape(x)[: len(batch)]):
            x = build.expand(x, (*batch, *[1] * (len(lead) - len(batch) + 2)), parts.query)
        shape = build.shape(x)
        if len(shape) < 4:
            return build.unsqueeze(x, *range(len(shape) - 2, 2))
        heads = shape[-3] if has_heads else 1
        return build.reshape(x, (product(shape[: len(batch)]), heads, *shape[-2:]))

    query, key, value = map(regroup, (parts.query, parts.key, parts.value))
    return replace(
        parts, query=query, key=key, value=value, mask=parts.mask and regroup(parts.mask)
    )


def _merge_heads(x: ir.Value, build: Builder) -> ir.Value:
    batch, heads, rows, size = build.shape(x)
    return build.reshape(build.transpose(x, _HEADS_FIRST), (batch, rows, heads * size))


def _split_heads(x: ir.Value, like: Shape, build: Builder, *near: ir.Value) -> ir.Value:
    split = build.reshape(x, [like[axis] for axis in _HEADS_FIRST], *near)
    return build.transpose(split, _HEADS_FIRST)


def comes_merged(attention: ir.Node) -> bool:
    """Whether merging the heads of its keys and values only undoes two Transposes."""
    swaps = [made_by(x, "Transpose") for x in attention.inputs[1:3]]
    return all(swap and tuple(attribute(swap, "perm", ())) == _HEADS_FIRST for swap in swaps)


def _multi_head(parts: _Operands, build: Builder, *, merged: bool) -> ir.Value:
    query, mask, groups = parts.query, parts.mask, parts.groups
    batch, heads, rows, size = build.shape(query)
    shared, width = build.shape(parts.key)[1], build.shape(parts.value)[3]
    if groups > 1:
        # Heads that share keys become more rows of one head, so that each key is read once.
        # GroupQueryAttention does no better, and fails on a batch of prompts with a past.
        query = build.reshape(query, (batch, shared, rows * groups, size))
        if mask is not None and build.shape(mask)[1] == 1:
            mask = build.op("Tile", mask, build.const([1, 1, groups, 1]))
        elif mask is not None:
            mask = build.expand(mask, (heads, 1, 1))
            mask = build.reshape(
                mask, (build.shape(mask)[0], shared, rows * groups, build.shape(mask)[3])
            )
    if mask is not None and not (parts.is_mask_spread and 1 not in build.shape(mask)[:2]):
        mask = _unshared(mask, (batch, shared), build, parts.query)
    if mask is None and not build.target.allows(Feature.EMPTY_UNMASKED_ATTENTION):
        # Merged and unmasked, it takes a tiled path, which divides by the lengths.
        merged = merged and all(nonnegative(n - 1) for n in (rows, build.shape(parts.key)[2]))
    # Keys and values that are split into heads must be equally wide.
    merged = merged or width != size or not build.target.allows(Feature.SPLIT_KEYS)
    key, value = (_merge_heads(x, build) if merged else x for x in (parts.key, parts.value))
    inputs = _merge_heads(query, build), key, value, None, None, mask
    result = build.op(MULTI_HEAD, *inputs, num_heads=shared, scale=parts.scale)
    split = _split_heads(result, (*build.shape(query)[:3], width), build, parts.value)
    return build.reshape(split, (batch, heads, rows, width), parts.query)


def _standard(parts: _Operands, build: Builder, *, merged: bool) -> ir.Value:
    mask = parts.mask and _mask_for_standard(parts.mask, build)
    inputs = [parts.query, parts.key, parts.value]
    narrow = build.facts.dtype(parts.query) == ir.DataType.FLOAT16
    settings = {"scale": parts.scale, "softmax_precision": 1 if narrow else None}
    if not merged:
        return build.op("Attention", *inputs, mask, **settings)
    heads, shared = build.shape(parts.query)[1], build.shape(parts.key)[1]
    inputs = [_merge_heads(x, build) for x in inputs]
    result = build.op(
        "Attention", *inputs, mask, q_num_heads=heads, kv_num_heads=shared, **settings
    )
    like = (*build.shape(parts.query)[:3], build.shape(parts.value)[3])
    return _split_heads(result, like, build, parts.value)


def _mask_for_standard(mask: ir.Value, build: Builder) -> ir.Value:
    """The standard op gives zeros for a row of −inf or of the lowest number; Softmax does not."""
    dtype = build.facts.dtype(mask) or ir.DataType.FLOAT
    low, floor = bounds(mask, build.facts)[0], lowest(dtype)
    if low > floor:
        return mask
    # One step nearer to zero, the lowest number averages the values again.
    shrink = np.nextafter(*np.array([1, 0], dtype.numpy()))
    mask = build.op("Mul", mask, build.like(shrink, mask))
    if low == floor:
        return mask
    # −inf times 0 is the NaN that Softmax gives for such a row.
    poison = build.op("Mul", build.reduce("ReduceMax", mask, -1), build.like(0, mask))
    return build.op("Add", mask, poison)


def _kernel(parts: _Operands, build: Builder, *, standard: bool, merged: bool) -> ir.Value:
    shape = (*build.shape(parts.query)[:-1], build.shape(parts.value)[-1])
    result = (_standard if standard else _multi_head)(
        _with_four_axes(parts, build), build, merged=merged
    )
    if len(shape) < 4:
        return build.squeeze(result, *range(len(shape) - 2, 2))
    return build.reshape(result, shape, parts.query)


def _has_cache(key: ir.Value, build: Builder) -> bool:
    joined = made_by(key, "Concat")
    rank = len(build.shape(key))
    return joined is not None and attribute(joined, "axis") % rank == rank - 2


def _call(parts: _Operands, build: Builder) -> ir.Value:
    # Outside the function, all layers share one copy of the mask.
    mask = parts.mask and _unshared(parts.mask, build.shape(parts.query)[:-2], build, parts.query)
    inputs = parts.query, parts.key, parts.value, mask
    return build.op("ms.FusedAttention", *inputs, scale=parts.scale, k_transposed=0)


@rule("lower-attention", "ms.FusedAttention", role="lowering")
def absorb_swap(call: ir.Node, build: Builder) -> Replacement:
    """Keys that arrive transposed are passed as they are."""
    query, key, *rest = operands(call)
    swap, rank = made_by(key, "Transpose"), build.facts.rank(key) or 0
    if (
        attribute(call, "k_transposed")
        or swap is None
        or not swaps_last_axes(swap, rank)
        or made_by(swap.inputs[0], *LAYOUT)
    ):
        return None
    settings = {"scale": attribute(call, "scale"), "k_transposed": 1}
    return build.op("ms.FusedAttention", query, swap.inputs[0], *rest, **settings)


def body(call: ir.Node, build: Builder, *inputs: ir.Value) -> Results:
    query, key, value = inputs[:3]
    key = build.swap(key) if attribute(call, "k_transposed") else key
    scale = attribute(call, "scale", 1.0)
    parts = _Operands(query, key, value, (*inputs, None)[3], scale, is_mask_spread=True)
    return _kernel(parts, build, standard=False, merged=comes_merged(call))


def _warn_of_empty_inputs(parts: _Operands, build: Builder, *, standard: bool) -> None:
    """These kernels fail where the parts give an empty result, and no guard for that is cheap."""
    sizes = build.shape(parts.query)[:-2]
    sizes += (build.shape(parts.query)[-2], build.shape(parts.key)[-2]) if standard else ()
    feature = Feature.EMPTY_STANDARD_ATTENTION if standard else Feature.EMPTY_BATCH_ATTENTION
    lacking = next((each for each in build.target.deployed if not each.has(feature)), None)
    if lacking is None or all(nonnegative(size - 1) for size in sizes):
        return
    note = f"{lacking.without(feature)} may fail on {feature.value} (--disable attention)."
    notes = build.workspace.journal.notes
    notes += [] if note in notes else [note]


@rule("lower-attention", "private.Attention", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    query, key, value = operands(node)[:3]
    target, lead = build.target, build.shape(node.outputs[0])[:-2]
    groups = attribute(node, "groups", 1)
    single = all(
        padded(build.shape(x), 4)[1] == 1 and len(build.shape(x)) == 4 for x in (key, value)
    )
    if len(lead) == 2 and isinstance(lead[1], int) and single and groups == 1:
        groups = lead[1]
    parts = _Operands(query, key, value, operand(node, 3), attribute(node, "scale"), groups)
    standard = not target.contrib or (
        "standard-attention" in target.alternatives
        and target.runs("Attention", build.facts.dtype(query))
    )
    target.choose(build.facts.dtype(query), "Attention" if standard else MULTI_HEAD)
    parts = _spread(parts, build, whole_query=bool(attribute(node, "whole_query")))
    _warn_of_empty_inputs(parts, build, standard=standard)
    if target.functions and not standard and groups == 1 and not _has_cache(key, build):
        return _call(parts, build)
    return _kernel(parts, build, standard=standard, merged=comes_merged(node))
