"""Contrib norms, activations and products, in private and standard ops."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.targets.gemm import Linear

_GEMM_SETTINGS = ("alpha", "beta", "transA", "transB")
_CONV_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def refuse_outputs(node: ir.Node, *indices: int) -> None:
    for index, value in enumerate(node.outputs):
        if index in indices and links.is_used(value):
            raise DeclinedError(f"its output '{value.name}' is read")


def _norm(op: str, node: ir.Node, build: Builder) -> ir.Value:
    refuse_outputs(node, 1, 2)
    x, axis = operands(node)[0], attribute(node, "axis", -1)
    axes = tuple(range(axis if axis < 0 else axis - len(build.shape(x)), 0))
    scale, bias = (
        value and build.cast(value, build.facts.dtype(x) or build.facts.dtype(value))
        for value in (operand(node, 1), operand(node, 2))
    )
    y = build.op(op, x, scale, bias, axes=axes, epsilon=attribute(node, "epsilon", 1e-5))
    return build.cast(y, build.facts.dtype(node.inputs[1])) if build.facts.dtype(x) else y


@rule("decompose", "ms.LayerNormalization ms.FusedAttention ms.FusedMatMulBias", role="lowering")
def contract(node: ir.Node, build: Builder) -> Replacement:
    inputs = operands(node)
    if node.op_type == "LayerNormalization":
        return _norm("private.LayerNorm", node, build)
    if node.op_type == "FusedMatMulBias":
        if build.target.name == "fused":
            return Linear.of(node).private(build).outputs[0]
        return build.op("Add", build.op("MatMul", *inputs[:2]), inputs[2])
    for value in inputs:
        build.shape(value)
    if attribute(node, "k_transposed"):
        inputs[1] = build.swap(inputs[1])
    return build.op("private.Attention", *inputs, scale=attribute(node, "scale", 1.0))


@rule("decompose", "LayerNormalization", role="lowering")
def early_norm(node: ir.Node, build: Builder) -> Replacement:
    """onnxruntime runs this op below opset 17, but no checker or other runtime accepts it."""
    return _norm("private.LayerNorm", node, build)


@rule("decompose", "SimplifiedLayerNormalization", role="lowering")
def simplified_norm(node: ir.Node, build: Builder) -> Replacement:
    return _norm("private.RMSNorm", node, build)


@rule("decompose", "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization", role="lowering")
def skip_norm(node: ir.Node, build: Builder) -> Replacement:
    refuse_outputs(node, 1, 2)
    centred = node.op_type == "SkipLayerNormalization"
    x, skip, scale = operands(node)[:3]
    if (bias := operand(node, 4 if centred else 3)) is not None:
        x = build.op("Add", x, bias)
    total = build.op("Add", x, skip)
    op, shift = ("private.LayerNorm", operand(node, 3)) if centred else ("private.RMSNorm", None)
    normed = build.op(
        op, total, scale, shift, axes=(-1,), epsilon=attribute(node, "epsilon", 1e-12)
    )
    return {node.outputs[0]: normed} | dict.fromkeys(node.outputs[3:], total)


@rule("decompose", "ms.EmbedLayerNormalization", role="lowering")
def embedding(node: ir.Node, build: Builder) -> Replacement:
    ids, segments, words, places, kinds, scale, bias, mask, positions = (
        operand(node, i) for i in range(9)
    )
    assert ids is not None
    if positions is None:
        positions = build.arange(0, build.shape(ids)[1], ids)
    total = build.op("Add", build.op("Gather", words, ids), build.op("Gather", places, positions))
    if segments is not None:
        total = build.op("Add", total, build.op("Gather", kinds, segments))
    epsilon = attribute(node, "epsilon", 1e-12)
    normed = build.op("private.LayerNorm", total, scale, bias, axes=(-1,), epsilon=epsilon)
    zero = build.const(0, ir.DataType.INT32)
    real = (
        build.op("Mul", ids, zero) if mask is None else build.op("Equal", mask, build.like(1, mask))
    )
    lengths = build.reduce("ReduceSum", build.cast(real, ir.DataType.INT32), 1, keep=False)
    return dict(zip(node.outputs, (normed, lengths, total), strict=False))


@rule("decompose", "ms.Gelu ms.BiasGelu ms.FastGelu ms.QuickGelu", role="lowering")
def activation(node: ir.Node, build: Builder) -> Replacement:
    inputs = operands(node)
    x = build.op("Add", *inputs) if len(inputs) > 1 else inputs[0]
    if node.op_type == "QuickGelu":
        return build.op("private.QuickGelu", x, alpha=attribute(node, "alpha", 1.702))
    return build.op("private.Gelu", x, approximate="tanh" if node.op_type == "FastGelu" else "none")


def _batch_last(x: ir.Value, build: Builder) -> ir.Value:
    rank = len(build.shape(x))
    return build.transpose(x, [*range(1, rank - 1), 0, rank - 1])


@rule("decompose", "ms.FusedGemm ms.FusedMatMul ms.FusedConv", role="lowering")
def product(node: ir.Node, build: Builder) -> Replacement:
    settings: dict[str, Any] = {name: found.value for name, found in node.attributes.items()}
    name = settings.pop("activation", None)
    if node.op_type == "FusedMatMul":
        sides = []
        for x, side in zip(operands(node), "AB", strict=True):
            moved = _batch_last(x, build) if settings.get(f"transBatch{side}") else x
            sides.append(
                build.swap(moved)
                if settings.get(f"trans{side}") and len(build.shape(x)) > 1
                else moved
            )
        y = build.op("MatMul", *sides)
        return build.op("Mul", y, build.like(settings.get("alpha", 1.0), y))
    if node.op_type == "FusedGemm":
        y = build.op("Gemm", *node.inputs, **{key: settings.get(key) for key in _GEMM_SETTINGS})
        parameters = {k.removeprefix("activation_"): v for k, v in settings.items() if "_" in k}
    else:
        numbers = settings.pop("activation_params", ())
        y = build.op("Conv", *node.inputs[:3], **settings)
        y = y if operand(node, 3) is None else build.op("Add", y, node.inputs[3])
        if name == "Clip":
            limits = [build.like(number, y) for number in numbers]
            return build.op("Min", build.op("Max", y, limits[0]), limits[1])
        parameters = dict(zip(_CONV_PARAMETERS.get(name, ()), numbers, strict=False))
    if name in ("ScaledTanh", "ParametricSoftplus"):
        raise DeclinedError(f"its activation {name} is not a standard op")
    return (
        build.op("private.HardSwish" if name == "HardSwish" else name, y, **parameters)
        if name
        else y
    )
