"""Tiny graphs for the engine's own tests, which use none of the product's rules."""

import onnx
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.ops.inference import infer_model
from onnxfuse.runtimes.target import Target


def workspace_of(
    nodes, *, outputs="y", constants="", dtype="float", opset=17, target=None, disabled=()
):
    """The inputs are `x` and `z`. They and the outputs have the shape [2,3]."""
    declared = ", ".join(f"{dtype}[2,3] {name}" for name in outputs.split())
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : {opset}, "test" : 1]>
        g ({dtype}[2,3] x, {dtype}[2,3] z) => ({declared}) <{constants}> {{ {nodes} }}""")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    workspace = Workspace(ir.from_proto(model), target or Target(), disabled)
    infer_model(workspace.graph, workspace.facts)
    return workspace


def builder_of(nodes="y = Relu(x)", **settings):
    workspace = workspace_of(nodes, **settings)
    return Builder(workspace, workspace.graph)


def value(workspace, name):
    return ir.convenience.create_value_mapping(workspace.graph)[name]


def ops(workspace):
    return [node.op_type for node in workspace.graph]


def snapshot(workspace):
    """The model, and who reads each value, which a node outside the graph could still do."""
    values = ir.convenience.create_value_mapping(workspace.graph)
    readers = {name: {use.node.name for use in each.uses()} for name, each in values.items()}
    return ir.to_proto(workspace.model).SerializeToString(), readers
