"""Contrib ops that later became standard ops of the same name."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import operands
from onnxfuse.graph.schemas import first_opset
from onnxfuse.ops.definition import Results, define, same_shape
from onnxfuse.ops.layout import gather_nd
from onnxfuse.ops.norms import GROUP_NORM_SINCE
from onnxfuse.ops.spelling import ALLOWZERO_SINCE, Speller

_TYPES = ir.DataType
_LATE_TYPES = {_TYPES.INT16, _TYPES.UINT16, _TYPES.INT4, _TYPES.UINT4}
_LATE_TYPES_SINCE, _PER_AXIS_SINCE = 21, 13


def opset_for(node: ir.Node, facts: Facts) -> int:
    """The first opset at which the standard op of this name takes such operands."""
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        if _LATE_TYPES.intersection(map(facts.dtype, node.inputs)):
            return _LATE_TYPES_SINCE
        if facts.rank(node.inputs[1]) != 0 if node.domain else "axis" in node.attributes:
            return _PER_AXIS_SINCE
    if node.op_type == "Reshape" and "allowzero" in node.attributes:
        return ALLOWZERO_SINCE
    if node.op_type == "GroupNormalization":
        return GROUP_NORM_SINCE  # A node of the older meaning holds the opset below this.
    return first_opset(node.op_type, 1) or 0


def standard_namesake(node: ir.Node, build: Speller) -> Results:
    if node.op_type == "GatherND":
        data, indices = operands(node)
        return build.op("GatherND", data, build.cast(indices, _TYPES.INT64))
    return build.node(node.op_type, node.inputs, node.attributes.values()).outputs


define("ms.Trilu", same_shape, attributes="upper", inputs=2, expansion=standard_namesake)
define("ms.GatherND", gather_nd, inputs=2, expansion=standard_namesake)
