"""Edits a model so that each run rounds a little differently, as another kernel would."""

from __future__ import annotations

import zlib

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxfuse.verify.graphs import computed_values, inline_functions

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
_AMPLITUDE = {
    ir.DataType.FLOAT: 2.0**-20,
    ir.DataType.FLOAT16: 2.0**-10,
    ir.DataType.DOUBLE: 2.0**-20,  # attributes such as epsilon are float32 in any model
}
# A quantizer turns any change into a whole step, but seldom. With this, a few runs show it.
_QUANTIZER_AMPLITUDE = 2.0**-11


def add_jitter(model: ir.Model, seed: int) -> int:
    """Multiply operands by random factors a few rounding steps from 1. Returns how many."""
    inline_functions(model)
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    computed = computed_values(model.graph)
    count = 0
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _SUMMING | _QUANTIZING:
            continue
        slot = next((i for i, value in enumerate(node.inputs[:2]) if value in computed), None)
        if slot is not None and (dtype := _float_type(node, slot)) in _AMPLITUDE:
            count += 1
            _disturb(node, slot, dtype, count, seed)
    return count


def _float_type(node: ir.Node, slot: int) -> ir.DataType:
    # Inference stops at ops that it does not know, and then the weights beside the operand tell.
    for value in (node.inputs[slot], *node.inputs[:2]):
        if value is not None and value.dtype is not None:
            return value.dtype
    return ir.DataType.FLOAT if node.op_type in _QUANTIZING else ir.DataType.UNDEFINED


def _disturb(node: ir.Node, slot: int, dtype: ir.DataType, number: int, seed: int) -> None:
    amplitude = max(_AMPLITUDE[dtype], _QUANTIZER_AMPLITUDE * (node.op_type in _QUANTIZING))
    value = node.inputs[slot]
    own_seed = zlib.crc32(f"{seed} {number}".encode()) % 2**23
    limits = {"low": 1 - amplitude, "high": 1 + amplitude, "seed": float(own_seed)}
    draw = ir.node("RandomUniformLike", [value], {**limits, "dtype": int(ir.DataType.FLOAT)})
    factor = ir.node("Cast", [draw.outputs[0]], {"to": int(dtype)})
    product = ir.node("Mul", [value, factor.outputs[0]])
    for added in (draw, factor, product):
        added.name = added.outputs[0].name = f"onnxfuse.jitter.{number}.{added.op_type}"
    node.prepend([draw, factor, product])
    node.replace_input_with(slot, product.outputs[0])
