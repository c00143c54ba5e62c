"""Sizes that runtimes may round either way: too unsure for a rewrite, close enough for a cost."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfuse.graph.facts import Fact, Facts, fixed
from onnxfuse.graph.schemas import schema_at
from onnxfuse.graph.shapes.registry import NotInferableError, ShapeFunction, need

_MAX_SETTING_SIZE = 64


def _as_onnx_infers(node: ir.Node, facts: Facts) -> list[Fact]:
    proto = ir.serde.serialize_node(node)
    types, data = {}, {}
    for value in filter(None, node.inputs):
        name, dtype, shape = value.name or "", need(facts.dtype(value)), facts.shape(value)
        types[name] = onnx.helper.make_tensor_type_proto(dtype, need(fixed(shape)))
        if (sizes := facts.ints(value)) is not None:
            data[name] = onnx.helper.make_tensor(name, dtype, need(fixed(shape)), sizes)
        elif value.const_value is not None and value.const_value.size <= _MAX_SETTING_SIZE:
            data[name] = ir.serde.serialize_tensor(value.const_value)
    schema = need(schema_at(node.op_type, facts.opset))
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise NotInferableError from error
    return [_fact(inferred.get(name, onnx.TypeProto()).tensor_type) for name in proto.output]


def _fact(found: onnx.TypeProto.Tensor) -> Fact:
    need((found.shape.dim and all(dim.HasField("dim_value") for dim in found.shape.dim)) or None)
    return Fact(ir.DataType(found.elem_type), tuple(dim.dim_value for dim in found.shape.dim))


ESTIMATES: dict[str, ShapeFunction] = dict.fromkeys(
    ("Resize", "Upsample", "MaxPool", "AveragePool", "LpPool", "ConvTranspose"), _as_onnx_infers
)
