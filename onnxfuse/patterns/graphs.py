"""Copies a caller's model or graph in, and a changed model back out."""

from __future__ import annotations

from typing import TypeAlias

import onnx
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, protos, to_bytes
from onnxfuse.graph.schemas import schema_at

Model: TypeAlias = onnx.ModelProto | ir.Model
Graph: TypeAlias = onnx.GraphProto | ir.Graph

_IR_VERSION = 10


def copy_of(graph: Model | Graph) -> ir.Model:
    """A model that shares nothing with the caller's."""
    if isinstance(graph, onnx.GraphProto):
        imports = [onnx.helper.make_opsetid(*each) for each in _opsets_that_fit(graph).items()]
        graph = onnx.ModelProto(graph=graph, ir_version=_IR_VERSION, opset_import=imports)
    if isinstance(graph, ir.Graph):
        graph = ir.Model(graph, ir_version=_IR_VERSION)
    if isinstance(graph, ir.Model):
        graph = onnx.load_from_string(to_bytes(graph))
    if not isinstance(graph, onnx.ModelProto):
        raise InputError(
            f"expected a model or a graph of onnx or onnx_ir, not {type(graph).__name__}"
        )
    return load_model(graph).model


def overwrite(model: Model, result: ir.Model) -> None:
    proto = onnx.load_from_string(to_bytes(result))
    if isinstance(model, onnx.ModelProto):
        model.CopyFrom(proto)
        return
    fresh = ir.from_proto(proto)
    model.graph, model.ir_version = fresh.graph, fresh.ir_version
    model.functions.clear()
    model.functions.update(fresh.functions)


def _opsets_that_fit(graph: onnx.GraphProto) -> dict[str, int]:
    """A GraphProto does not state its opset, so take the newest that its nodes are valid in."""
    nodes = [node for body in protos.bodies([graph]) for node in body.node]
    standard = [node for node in nodes if node.domain in ("", "ai.onnx")]
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        if all(_is_valid(node, opset) for node in standard):
            return {node.domain: 1 for node in nodes if node.domain != "ai.onnx"} | {"": opset}
    raise InputError("no opset fits this graph's nodes; pass the whole model, which states it")


def _is_valid(node: onnx.NodeProto, opset: int) -> bool:
    schema = schema_at(node.op_type, opset)
    if schema is None or not schema.min_input <= len(node.input) <= schema.max_input:
        return False
    return all(each.name in schema.attributes for each in node.attribute)
