"""Folds what is constant for each channel into the weights of the layer beside it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.structure import anything, first_match, result_of
from onnxfuse.engine.workspace import SHARED_BYTES
from onnxfuse.graph import links
from onnxfuse.graph.dims import padded
from onnxfuse.graph.facts import Array, array_of, fixed, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import NORMS, DeclinedError

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_ARITHMETIC = "Mul Div Add Sub"
_SCALING = NORMS | {
    "Mul",
    "Div",
    "BatchNormalization",
    "InstanceNormalization",
    "GroupNormalization",
}
# A larger shift may be what centres a precise signal. In the bias it would have to cancel a sum of
# its own size, whose rounding then drowns the signal.
_MAX_INPUT_SHIFT, _MAX_WEIGHTED_SHIFT, _MAX_SCALED_BIAS = 4, 32, 1024
_LOSES_DIGITS = "its shift is so large that folding it could lose digits"

_PRODUCT = result_of("MatMul Gemm")
_BIASED = result_of("Add", _PRODUCT, anything())


@dataclass(frozen=True)
class _Affine:
    """x·scale + shift, with one number for each channel."""

    scale: Array
    shift: Array


def _per_channel(node: ir.Node, x: ir.Value, axis: int, channels: int, rank: int) -> _Affine | None:
    """What `node` does to `x`, if that is constant for each channel."""
    ones, zeros = np.ones(channels), np.zeros(channels)
    constants = [value for value in operands(node) if value is not x]
    if any(tensor_of(value) is None for value in constants) or len(constants) + 1 != len(
        node.inputs
    ):
        return None
    shapes = [
        tuple(tensor.shape.numpy())
        for value in constants
        if (tensor := tensor_of(value)) is not None
    ]
    if kind(node) == "BatchNormalization":
        training = attribute(node, "training_mode") or len(node.outputs) > 1
        if training or axis != 1 or any(each != (channels,) for each in shapes):
            return None
        scale, shift, mean, variance = (np.asarray(array_of(v), np.float64) for v in constants)
        scale = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return _Affine(scale, shift - mean * scale)
    shape = padded(shapes[0], rank)
    allowed = ((1,) * rank, tuple(channels if each == axis else 1 for each in range(rank)))
    if shape not in allowed or (kind(node) == "Div" and node.inputs[0] is not x):
        return None
    number = np.asarray(array_of(constants[0]), np.float64).reshape(-1) * ones
    if kind(node) == "Sub":
        return _Affine(ones, -number) if node.inputs[0] is x else _Affine(-ones, number)
    if kind(node) == "Add":
        return _Affine(ones, number)
    return _Affine(number if kind(node) == "Mul" else 1 / number, zeros)


def _check(affine: _Affine, layer: ir.Node, build: Builder) -> None:
    weight = operands(layer)[1]
    if build.facts.dtype(weight) not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        raise DeclinedError("the folded weights could leave the range of their narrow type")
    magnitudes = np.abs(affine.scale[affine.scale != 0])
    if (
        not np.isfinite(affine.shift).all()
        or not ((magnitudes > 1e-15) & (magnitudes < 1e15)).all()
    ):
        raise DeclinedError("the folded weights could overflow or vanish")
    shared = links.use_count(weight) > 1 and (build.facts.nbytes(weight) or 0) > SHARED_BYTES
    if shared and (affine.scale != 1).any():
        raise DeclinedError(f"'{weight.name}' is shared, so folding would store it twice")


def _scaled(weight: ir.Value, factors: Array, build: Builder) -> ir.Value:
    tensor = tensor_of(weight)
    assert tensor is not None
    if (factors == 1).all():
        return weight
    return build.weight(lambda: tensor.numpy() * factors.astype(tensor.dtype.numpy()), weight)


def _output_factors(layer: ir.Node, shape: tuple[int, ...], scale: Array) -> Array:
    """The scale of each output channel, in a shape that broadcasts against the weight."""
    trailing = (1,) * (len(shape) - 2)
    if kind(layer) == "ConvTranspose":
        groups = attribute(layer, "group", 1)
        return scale.reshape(groups, -1, *trailing).repeat(shape[0] // groups, 0)
    return (
        scale.reshape(-1, 1, *trailing)
        if kind(layer) == "Conv" or attribute(layer, "transB")
        else scale
    )


def _fold_after(node: ir.Node, x: ir.Value, build: Builder) -> Replacement:
    biased = first_match(_BIASED, x)
    bias_add, product = (biased.node(_BIASED), biased[_PRODUCT]) if biased else (None, None)
    layer = made_by(product or x, *_CONVOLUTIONS, "Gemm", "MatMul")
    shape = build.facts.shape(x)
    if layer is None or not shape or tensor_of(layer.inputs[1]) is None:
        return None
    weight, dense = operands(layer)[1], kind(layer) not in _CONVOLUTIONS
    axis, weight_shape = len(shape) - 1 if dense else 1, fixed(build.shape(weight)) or ()
    channels = shape[axis] if len(shape) > axis else None
    if not isinstance(channels, int) or (dense and len(weight_shape) != 2):
        return None
    if dense and kind(node) in ("Add", "Sub") and not (product or operand(layer, 2)):
        return None  # That is the layer's bias, which the GEMM rules take.
    with np.errstate(all="ignore"):
        affine = _per_channel(node, x, axis, channels, len(shape))
        before = _Affine(np.ones(channels), np.zeros(channels))
        if bias_add and product:
            before = _per_channel(bias_add, product, axis, channels, len(shape))  # type: ignore[assignment]
    bias = operand(layer, 2) if attribute(layer, "beta", 1) else None
    if product and operand(layer, 2):
        return None
    if affine is None or before is None or (bias is not None and tensor_of(bias) is None):
        return None
    if dense and kind(node) != "BatchNormalization" and links.only_reader(x) is not node:
        return None
    build.claim(layer, node, *filter(None, [bias_add]))
    _check(affine, layer, build)
    old_bias = before.shift if bias is None else array_of(bias) * attribute(layer, "beta", 1.0)
    new_bias = old_bias * affine.scale + affine.shift
    is_single = build.facts.dtype(weight) == ir.DataType.FLOAT
    if is_single and ((affine.scale != 1) & (np.abs(new_bias) > _MAX_SCALED_BIAS)).any():
        raise DeclinedError(_LOSES_DIGITS)
    shift = build.like(new_bias, weight) if new_bias.any() or bias is not None or product else None
    inputs = [
        layer.inputs[0],
        _scaled(weight, _output_factors(layer, weight_shape, affine.scale), build),
    ]
    if kind(layer) != "MatMul":
        return build.copy(layer, [*inputs, shift], beta=None).outputs[0]
    result = build.op("MatMul", *inputs)
    return result if shift is None else build.op("Add", result, shift)


@rule("fold-batchnorm", "BatchNormalization", role="fusion")
def fold_batchnorm(node: ir.Node, build: Builder) -> Replacement:
    """BatchNormalization after Conv, ConvTranspose, Gemm or MatMul goes into its weights."""
    return _fold_after(node, operands(node)[0], build)


@rule("fold-scale", _ARITHMETIC)
def fold_scale(node: ir.Node, build: Builder) -> Replacement:
    """A constant Mul or Add beside a convolution or a weight product goes into its weights."""
    variable = [value for value in operands(node) if tensor_of(value) is None]
    return _fold_after(node, variable[0], build) if len(variable) == 1 else None


@rule("fold-scale", _CONVOLUTIONS)
def fold_input_scale(layer: ir.Node, build: Builder) -> Replacement:
    """The same, on the input side of a convolution."""
    node, weight, bias = (
        made_by(layer.inputs[0], *_ARITHMETIC.split()),
        operands(layer)[1],
        operand(layer, 2),
    )
    x = (
        next((value for value in operands(node) if tensor_of(value) is None), None)
        if node
        else None
    )
    tensor, shape = tensor_of(weight), build.facts.shape(x)
    if node is None or x is None or tensor is None or shape != build.facts.shape(layer.inputs[0]):
        return None
    dims, groups = tuple(tensor.shape.numpy()), attribute(layer, "group", 1)
    transposed = kind(layer) == "ConvTranspose"
    with np.errstate(all="ignore"):
        affine = _per_channel(node, x, 1, dims[0] if transposed else dims[1] * groups, len(dims))
    if affine is None or shape is None or (bias is not None and tensor_of(bias) is None):
        return None
    trailing = (1,) * (len(dims) - 2)

    def spread(numbers: Array) -> Array:
        if transposed:
            return numbers.reshape(-1, 1, *trailing)
        return numbers.reshape(groups, -1, *trailing).repeat(dims[0] // groups, 0)

    build.claim(node, layer)
    _check(affine, layer, build)
    if affine.shift.any():
        # The border is padded with zeros, not with the shift.
        pads = any(attribute(layer, "pads", ())) or "SAME" in attribute(layer, "auto_pad", "")
        if transposed or pads or _is_scaled_later(layer):
            return None
        terms = (tensor.numpy() * spread(affine.shift)).reshape(dims[0], -1)
        weighted = np.linalg.norm(terms, axis=1).max(initial=0)
        if np.abs(affine.shift).max() > _MAX_INPUT_SHIFT or weighted > _MAX_WEIGHTED_SHIFT:
            raise DeclinedError(_LOSES_DIGITS)
        bias = build.like(terms.sum(1) + (0 if bias is None else array_of(bias)), weight)
    return build.copy(layer, [x, _scaled(weight, spread(affine.scale), build), bias]).outputs[0]


def _is_scaled_later(layer: ir.Node) -> bool:
    """A scale after the layer magnifies its rounding. A constant one is folded first."""
    readers = list(links.readers(layer.outputs[0]))
    readers += [
        r
        for each in readers
        if kind(each) in ("Add", "Sub")
        for r in links.readers(each.outputs[0])
    ]
    return any(kind(each) in _SCALING for each in readers)


RULES = (fold_batchnorm, fold_scale, fold_input_scale)
