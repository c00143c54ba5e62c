"""Bounds attention scores from the weights, to show that a mask of −10000 really hides a key."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.structure import anything, constant, either, first_match, result_of
from onnxfuse.graph.facts import Array, Facts, array_of, fixed
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import NORMS, unhandled_part

_ROWS, _WEIGHT, _BIAS = anything(), constant(), constant()
_PRODUCT = result_of("MatMul", _ROWS, _WEIGHT)
_SPLIT = result_of("Reshape", either(result_of("Add", _PRODUCT, _BIAS), _PRODUCT))
_HEADS = result_of("Transpose", _SPLIT)


def largest_score(attention: ir.Node, facts: Facts) -> float:
    """A bound on every |query·key·scale|, or infinity."""
    lengths = [_longest_heads(value, facts) for value in operands(attention)[:2]]
    scale = attribute(attention, "scale")
    if scale is None or lengths[0] is None or lengths[1] is None:
        return math.inf
    return float(abs(scale) * lengths[0].max() * lengths[1].max())


def _longest_heads(value: ir.Value, facts: Facts) -> Array | None:
    """A bound on the length of each head's vector, for heads split from a dense layer on a norm."""
    found = first_match(_HEADS, value)
    if found is None or permutation(found.node(_HEADS), 4) != [0, 2, 1, 3]:
        return None
    sizes = fixed((facts.shape(found[_SPLIT]) or ())[2:])
    weight, bias = (
        array_of(found[_WEIGHT]),
        array_of(found[_BIAS]) if _BIAS in found else np.zeros(1),
    )
    if not sizes or len(sizes) != 2 or weight is None or bias is None or bias.ndim > 1:
        return None
    norm = _norm_behind(found[_ROWS], facts)
    if norm is None or weight.shape[1:] != (math.prod(sizes),):
        return None
    scale, shift = (
        np.full(len(weight), default)
        if operand(norm, index) is None
        else array_of(norm.inputs[index])
        for index, default in ((1, 1.0), (2, 0.0))
    )
    if scale is None or shift is None or not scale.size == shift.size == len(weight):
        return None
    # Before its scale and shift, a normalised row is at most √width long.
    heads = (
        (scale.reshape(-1, 1) * weight.astype(np.float64))
        .reshape(len(weight), *sizes)
        .swapaxes(0, 1)
    )
    gains = np.sqrt(np.linalg.eigvalsh(heads.swapaxes(1, 2) @ heads)[:, -1].clip(0))
    offsets = np.linalg.norm((shift.reshape(-1) @ weight + bias).reshape(sizes), axis=1)
    bound: Array = gains * math.sqrt(len(weight)) + offsets
    return bound


def _norm_behind(value: ir.Value, facts: Facts) -> ir.Node | None:
    """The norm over the last axis whose rows, or some of them, `value` holds."""
    if (
        (rows := made_by(value, "Gather"))
        and attribute(rows, "axis") == 1
        and facts.rank(value) == 3
    ):
        value = operands(rows)[0]
    norm = made_by(value, *NORMS)
    if norm is None or unhandled_part(norm) or facts.rank(value) != 3:
        return None
    last = (
        tuple(attribute(norm, "axes")) == (-1,)
        if kind(norm).startswith("private.")
        else attribute(norm, "axis", -1) in (-1, 2)
    )
    return norm if last else None
