"""Bounds attention scores from the weights, to show that a mask of −10000 really hides a key."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.facts import Array, Facts, array_of, fixed, tensor_of
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.graph.positions import NORMS


def largest_score(attention: ir.Node, facts: Facts) -> float:
    """A bound on every |query·key·scale|, or infinity."""
    lengths = [_longest_heads(value, facts) for value in operands(attention)[:2]]
    scale = attribute(attention, "scale")
    if scale is None or lengths[0] is None or lengths[1] is None:
        return math.inf
    return float(abs(scale) * lengths[0].max() * lengths[1].max())


def _longest_heads(value: ir.Value, facts: Facts) -> Array | None:
    """A bound on the length of each head's vector, for heads split from a dense layer on a norm."""
    swap = made_by(value, "Transpose")
    split = swap and made_by(swap.inputs[0], "Reshape")
    sizes = split and fixed((facts.shape(split.outputs[0]) or ())[2:])
    if (
        not swap
        or not split
        or not sizes
        or len(sizes) != 2
        or permutation(swap, 4) != [0, 2, 1, 3]
    ):
        return None
    dense, bias = operands(split)[0], np.zeros(1)
    if added := made_by(dense, "Add"):
        dense, constant = sorted(operands(added), key=lambda each: tensor_of(each) is not None)
        bias = array_of(constant)  # type: ignore[assignment]
    product = made_by(dense, "MatMul")
    weight = array_of(product.inputs[1]) if product else None
    if product is None or weight is None or bias is None or bias.ndim > 1:
        return None
    norm = _norm_behind(operands(product)[0], facts)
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
    if norm is None or facts.rank(value) != 3:
        return None
    last = (
        tuple(attribute(norm, "axes")) == (-1,)
        if kind(norm).startswith("private.")
        else attribute(norm, "axis", -1) in (-1, 2)
    )
    return norm if last else None
