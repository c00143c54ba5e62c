"""Ops that quantize, and products of quantized operands."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute
from onnxfuse.ops.definition import Trait, define, like_input, shape_of
from onnxfuse.ops.products import matmul

_SETTINGS = "axis block_size output_dtype"


def matmul_nbits(node: ir.Node, facts: Facts) -> Fact:
    return like_input(node, facts, (*shape_of(node, facts)[:-1], attribute(node, "N")))


define("QuantizeLinear ms.QuantizeLinear", None, Trait.QUANTIZE, f"{_SETTINGS} saturate precision")
define("DequantizeLinear ms.DequantizeLinear", None, Trait.DEQUANTIZE, _SETTINGS)
define("MatMulInteger ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul", matmul)
define(
    "ms.MatMulNBits",
    matmul_nbits,
    Trait.WEIGHT_PRODUCT,
    "K N bits block_size accuracy_level weight_prepacked",
)
