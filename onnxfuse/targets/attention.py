"""Lowers attention to MultiHeadAttention, the standard Attention, or a FusedAttention function."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.bounds import ABSORBING, bounds, lowest
from onnxfuse.graph.dims import Shape, padded, product
from onnxfuse.graph.facts import scalar_of, tensor_of
from onnxfuse.graph.movement import LAYOUT, swaps_last_axes
from onnxfuse.graph.nodes import attribute, made_by, operand, operands
from onnxfuse.ops.definition import Results
from onnxfuse.ops.spelling import ALLOWZERO_SINCE
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.attention_batches import folded, never_empty, zeros_without_keys
from onnxfuse.targets.attention_operands import (
    HEADS_FIRST,
    Operands,
    has_shared_keys,
    is_swapped,
    on_four_axes,
    spread,
    with_full_mask,
)

MULTI_HEAD = "ms.MultiHeadAttention"
# Before, the body of a function cannot hold the target of a Reshape.
_WHOLE_CONSTANTS_SINCE = 9
_SCALABLE = -2e38


def kernel_type(target: Target, dtype: ir.DataType, *, masked: bool) -> ir.DataType:
    """The type to attend in. Declines if no kernel is at least as precise as `dtype`."""
    # The CPU computes float16 in float32 anyway, where a mask of −65504 absorbs no score.
    widen = target.on_cpu and (masked or target.contrib)
    if dtype == ir.DataType.FLOAT16 and widen:
        dtype = ir.DataType.FLOAT
    target.choose(dtype, MULTI_HEAD if target.contrib else "Attention")
    return dtype


def needs_own_masks(target: Target) -> bool:
    """Older MultiHeadAttention kernels misread a mask that the batch or the heads share."""
    return not all(map(target.allows, (Feature.SHARED_MASK, Feature.MASK_WITHOUT_HEADS)))


def _unshared(mask: ir.Value, lead: Shape, build: Builder, *near: ir.Value) -> ir.Value:
    return build.expand(mask, (*lead, 1, 1), *near) if needs_own_masks(build.target) else mask


def _merge_heads(x: ir.Value, build: Builder) -> ir.Value:
    batch, heads, rows, size = build.shape(x)
    return build.reshape(build.transpose(x, HEADS_FIRST), (batch, rows, heads * size))


def _split_heads(x: ir.Value, like: Shape, build: Builder, *near: ir.Value) -> ir.Value:
    split = build.reshape(x, [like[axis] for axis in HEADS_FIRST], *near)
    return build.transpose(split, HEADS_FIRST)


def comes_merged(attention: ir.Node) -> bool:
    """Whether merging the heads of its keys and values only undoes two Transposes."""
    return all(map(is_swapped, operands(attention)[1:3]))


def _takes_tiles(parts: Operands, build: Builder, *, merged: bool) -> bool:
    """Whether MultiHeadAttention is given merged heads and no mask, and so takes a tiled path.

    Before it could take an empty sequence, that is so only where one is ruled out or must be.
    """
    lengths = (build.shape(x)[-2] for x in (parts.query, parts.key))
    is_safe = build.target.allows(Feature.EMPTY_UNMASKED_ATTENTION) or all(
        map(build.facts.symbols.is_positive, lengths)
    )
    return parts.mask is None and ((merged and is_safe) or _must_merge(parts, build))


def _must_merge(parts: Operands, build: Builder) -> bool:
    """Keys and values that are split into heads must be equally wide."""
    is_uneven = build.shape(parts.key)[-1] != build.shape(parts.value)[-1]
    return is_uneven or not build.target.allows(Feature.SPLIT_KEYS)


def _multi_head(parts: Operands, build: Builder, *, merged: bool) -> ir.Value:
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
    merged = _takes_tiles(parts, build, merged=merged) if mask is None else merged
    merged = merged or _must_merge(parts, build)
    key, value = (_merge_heads(x, build) if merged else x for x in (parts.key, parts.value))
    inputs = _merge_heads(query, build), key, value, None, None, mask
    result = build.op(MULTI_HEAD, *inputs, num_heads=shared, scale=parts.scale)
    split = _split_heads(result, (*build.shape(query)[:3], width), build, parts.value)
    return build.reshape(split, (batch, heads, rows, width), parts.query)


def _standard(parts: Operands, build: Builder, *, merged: bool) -> ir.Value:
    mask, inputs = parts.mask, [parts.query, parts.key, parts.value]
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


def _within_reach(mask: ir.Value, build: Builder) -> ir.Value:
    """The lowest numbers move halfway to zero and keep their order, so a kernel can scale them."""
    if build.facts.dtype(mask) != ir.DataType.FLOAT or bounds(mask, build.facts)[0] > _SCALABLE:
        return mask
    # Most masks get those numbers from a constant, which costs nothing to move.
    if node := made_by(mask, "Mul", "Where"):
        is_low = [(scalar_of(x) or 0) < _SCALABLE for x in node.inputs]
        if any(is_low) and (node.op_type == "Mul" or all(map(tensor_of, node.inputs[1:]))):
            pairs = zip(operands(node), is_low, strict=True)
            inputs = [_within_reach(x, build) if low else x for x, low in pairs]
            return build.copy(node, inputs).outputs[0]
    # They absorb a bias before and after they move.
    if node := made_by(mask, "Add"):
        sizes = [max(map(abs, bounds(x, build.facts))) for x in operands(node)]
        if min(sizes) < -ABSORBING:
            return build.op("Add", *(_within_reach(x, build) for x in operands(node)))
    halved = build.op("Mul", mask, build.like(0.5, mask))
    return build.op("Max", mask, build.op("Add", halved, build.like(ABSORBING, mask)))


def _has_cache(key: ir.Value, build: Builder) -> bool:
    joined = made_by(key, "Concat")
    rank = len(build.shape(key))
    return joined is not None and attribute(joined, "axis") % rank == rank - 2


def _call(parts: Operands, build: Builder) -> ir.Value:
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
    parts = Operands(query, key, value, (*inputs, None)[3], scale, is_mask_spread=True)
    return on_four_axes(parts, partial(_multi_head, merged=comes_merged(call)), build)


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
    parts = Operands(query, key, value, operand(node, 3), attribute(node, "scale"), groups)
    standard = not target.contrib or (
        "standard-attention" in target.alternatives
        and target.runs("Attention", build.facts.dtype(query))
    )
    target.choose(build.facts.dtype(query), "Attention" if standard else MULTI_HEAD)
    whole, merged = bool(attribute(node, "whole")), comes_merged(node)
    if parts.mask and not (whole or standard) and target.lacks(Feature.LOWEST_MASK):
        parts = replace(parts, mask=_within_reach(parts.mask, build))
    shared_keys = not whole and has_shared_keys(parts, build.shape(node.outputs[0]), build)
    parts = spread(parts, build, whole=whole, shared_keys=shared_keys)
    is_call = target.functions and not standard and groups == 1 and not _has_cache(key, build)
    is_call = is_call and build.facts.opset >= _WHOLE_CONSTANTS_SINCE
    kernel = _call if is_call else partial(_standard if standard else _multi_head, merged=merged)
    if standard:
        takes_nothing_empty = target.lacks(Feature.EMPTY_STANDARD_ATTENTION)
    else:
        is_tiled = _takes_tiles(parts, build, merged=merged)
        feature = Feature.EMPTY_UNMASKED_ATTENTION if is_tiled else Feature.EMPTY_BATCH_ATTENTION
        # An empty batch is folded away by a Reshape that older opsets lack.
        can_fold = not is_tiled and target.ceiling >= ALLOWZERO_SINCE
        takes_nothing_empty = target.lacks(feature) and not can_fold
    is_old = not (standard or takes_nothing_empty) and target.lacks(Feature.EMPTY_BATCH_ATTENTION)
    is_filled = build.facts.symbols.is_positive(product(build.shape(parts.key)[:-2]))
    may_be_empty = is_old and not is_filled
    folds = shared_keys or may_be_empty
    guarded = partial(never_empty, node, kernel) if takes_nothing_empty else kernel

    def fitted(parts: Operands, build: Builder) -> ir.Value:
        batch = build.shape(parts.query)[0] if folds else 1
        parts = with_full_mask(parts, build, whole=whole, batch=batch)
        if standard and parts.mask is not None:
            parts = replace(parts, mask=_mask_for_standard(parts.mask, build))
        if folds:
            return folded(parts, guarded, build, may_be_empty=may_be_empty)
        return guarded(parts, build)

    # A call takes any rank, but what keeps batches from a kernel needs four axes.
    is_plain = is_call and not (folds or takes_nothing_empty)
    result = fitted(parts, build) if is_plain else on_four_axes(parts, fitted, build)
    return zeros_without_keys(result, parts, build) if is_old and not whole else result
