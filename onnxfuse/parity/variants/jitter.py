"""Edits a model so that each run rounds a little differently, as another kernel would."""

from __future__ import annotations

import zlib

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import computed_values, inline_functions
from onnxfuse.graph.nodes import attribute
from onnxfuse.parity.variants.unrounded import INT8_ACCURACY
from onnxfuse.signature.precision import float_types

# Ops that sum, and so can cancel. Their operand is disturbed, which shows that cancellation.
_SUMMING = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm", "MatMulNBits"),
    *("Conv", "ConvTranspose", "FusedConv"),
    *("ReduceMean", "BatchNormalization", "InstanceNormalization", "GroupNormalization"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("LSTM", "GRU", "RNN"),
    *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
}
_QUANTIZING = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"])
# Of a large operand these keep only the last digits.
_SHARP = frozenset(["Sin", "Cos", "Tan", "Mod"])
_AMPLITUDE = {
    ir.DataType.FLOAT: 2.0**-20,
    ir.DataType.FLOAT16: 2.0**-10,
    ir.DataType.DOUBLE: 2.0**-20,  # attributes such as epsilon are float32 in any model
}
# A quantizer turns any change into a whole step, but seldom. With this, a few runs show it.
_QUANTIZER_AMPLITUDE = 2.0**-11
_NO_RANDOM_KERNELS = 22  # the opset from which onnxruntime has no RandomUniformLike


def add_jitter(model: ir.Model, seed: int) -> bool:
    """Multiply operands by random factors a few rounding steps from 1. False if none is."""
    inline_functions(model)
    computed, types = computed_values(model.graph), float_types(model.graph)
    count = 0
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _SUMMING | _QUANTIZING | _SHARP:
            continue
        slot = next((i for i, value in enumerate(node.inputs[:2]) if value in computed), None)
        # Where the operand's type is not known, that of the weights beside it tells.
        typed = (types[v] for v in (node.inputs[slot or 0], *node.inputs[:2]) if v in types)
        if slot is not None and (dtype := next(typed, None)) in _AMPLITUDE:
            count += 1
            _disturb(node, slot, dtype, count, seed, model.opset_imports.get("", 0))
    return count > 0


def _disturb(
    node: ir.Node, slot: int, dtype: ir.DataType, number: int, seed: int, opset: int
) -> None:
    amplitude = _AMPLITUDE[dtype]
    if node.op_type in _QUANTIZING or attribute(node, "accuracy_level") == INT8_ACCURACY:
        amplitude = max(amplitude, _QUANTIZER_AMPLITUDE)
    elif node.op_type in _SHARP and dtype == ir.DataType.FLOAT:
        amplitude = 2.0**-22
    value = node.inputs[slot]
    own_seed = zlib.crc32(f"{seed} {number}".encode()) % 2**23
    added = _draws(value, amplitude, own_seed, opset)
    added.append(ir.node("Cast", [added[-1].outputs[0]], {"to": int(dtype)}))
    added.append(product := ir.node("Mul", [value, added[-1].outputs[0]]))
    for index, each in enumerate(added):
        each.name = each.outputs[0].name = f"onnxfuse.jitter.{number}.{index}"
    node.prepend(added)
    node.replace_input_with(slot, product.outputs[0])


def _draws(like: ir.Value | None, amplitude: float, seed: int, opset: int) -> list[ir.Node]:
    """Nodes of which the last gives a float32 factor for each element."""
    if opset < _NO_RANDOM_KERNELS:
        limits = {"low": 1 - amplitude, "high": 1 + amplitude, "seed": float(seed)}
        return [ir.node("RandomUniformLike", [like], {**limits, "dtype": int(ir.DataType.FLOAT)})]
    step = 0.6 * amplitude  # up or down, which has the spread of the uniform draw
    numbers = (np.float32(0.5), np.True_, np.float32(1 - step))
    half, on, low = (ir.node("Constant", [], {"value": ir.tensor(np.array(n))}) for n in numbers)
    shape = ir.node("Shape", [like])
    steps = ir.node(
        "ConstantOfShape", shape.outputs, {"value": ir.tensor(np.array([step], np.float32))}
    )
    kept = ir.node("Dropout", [*steps.outputs, *half.outputs, *on.outputs], {"seed": seed})
    return [half, on, low, shape, steps, kept, ir.node("Add", [*low.outputs, *kept.outputs])]
