"""Bounds attention scores from the weights, to show that a mask of −10000 really hides a key."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.facts import Array, Facts, array_of, fixed, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.graph.views import compose, view_of
from onnxfuse.ops import NORMS, unhandled_part

# Room for the rounding of float16, and of inputs that a kernel brings to int8.
_NARROW_SLACK = 1.05
_WIDE = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def largest_score(attention: ir.Node, facts: Facts) -> float:
    """A bound on every |query·key·scale|, or infinity."""
    lengths = [_longest_heads(value, facts) for value in operands(attention)[:2]]
    scale = attribute(attention, "scale")
    if scale is None or lengths[0] is None or lengths[1] is None:
        return math.inf
    return float(abs(scale) * lengths[0].max() * lengths[1].max())


def _longest_heads(value: ir.Value, facts: Facts) -> Array | None:
    """A bound on the length of each head's vector, for heads split from a dense layer on a norm."""
    sizes, rows = fixed((facts.shape(value) or ())[1::2]), before_heads(value, facts)
    if rows is None or not sizes or (dense := _dense_layer(rows)) is None:
        return None
    product, weight, bias = dense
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
    heads = (scale.reshape(-1, 1) * weight).reshape(len(weight), *sizes).swapaxes(0, 1)
    gains = np.sqrt(np.linalg.eigvalsh(heads.swapaxes(1, 2) @ heads)[:, -1].clip(0))
    offsets = np.linalg.norm((shift.reshape(-1) @ weight + bias).reshape(sizes), axis=1)
    is_exact = kind(product) == "MatMul" and facts.dtype(product.outputs[0]) in _WIDE
    bound: Array = gains * math.sqrt(len(weight)) + offsets
    return bound if is_exact else bound * _NARROW_SLACK


def before_heads(value: ir.Value, facts: Facts) -> ir.Value | None:
    """The [batch, length, width] that became [batch, heads, length, size], in any spelling."""
    shape, chain = facts.shape(value), list[ir.Node]()
    while (node := made_by(value, "Cast", *LAYOUT)) and not unhandled_part(node):
        if kind(node) == "Cast" and facts.dtype(value) not in _WIDE:
            return None
        chain.insert(0, node)
        value = operands(node)[0]
    if not chain or shape is None or len(shape) != 4:
        return None
    batch, heads, length, size = shape
    source = (batch, length, heads * size)
    wanted = view_of(source, (((batch, length, heads, size), (0, 2, 1, 3)),))
    is_split = facts.shape(value) == source and wanted and compose(chain, facts) == wanted
    return value if is_split else None


def _dense_layer(value: ir.Value) -> tuple[ir.Node, Array, Array] | None:
    """The product, its weights and its bias."""
    bias: Array | None = np.zeros(1)
    if add := made_by(value, "Add"):
        value, constant = sorted(operands(add), key=lambda each: tensor_of(each) is not None)
        bias = array_of(constant)
    product = made_by(value, "MatMul", "ms.MatMulNBits")
    if product is None or bias is None or bias.ndim > 1 or unhandled_part(product):
        return None
    weight = array_of(product.inputs[1]) if kind(product) == "MatMul" else unpacked(product)
    return None if weight is None else (product, weight.astype(np.float64), bias)


def unpacked(node: ir.Node) -> Array | None:
    """The weights of a MatMulNBits that has no more than scales and packed zero points."""
    height, width, bits = (attribute(node, name) for name in ("K", "N", "bits"))
    codes, scales, zeros = (array_of(operand(node, index)) for index in (1, 2, 3))
    if codes is None or scales is None or bits not in (4, 8) or any(node.inputs[4:]):
        return None
    if operand(node, 3) and (zeros is None or zeros.dtype != np.uint8):
        return None

    def numbers(packed: Array) -> Array:
        parts = [packed & 15, packed >> 4] if bits == 4 else [packed]
        return np.stack(parts, axis=-1).reshape(width, -1).astype(np.float64)

    steps = scales.reshape(width, -1, 1)
    middle = 2 ** (bits - 1) if zeros is None else numbers(zeros)[:, : steps.shape[1], None]
    blocks = (numbers(codes).reshape(width, steps.shape[1], -1) - middle) * steps
    return np.asarray(blocks.reshape(width, -1)[:, :height].T)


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
