"""Makes a lowered graph a valid model: its opset, its functions and its IR version."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.nodes import MICROSOFT, ONNXFUSE, PRIVATE, walk
from onnxfuse.targets import opset as opsets
from onnxfuse.targets.downgrade import lower_to

# Below this, every weight must also be a graph input.
_IR_WITH_CONSTANTS = 4
_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERLOADS = 10


def finish(workspace: Workspace) -> None:
    model = workspace.model
    opsets.raise_as_needed(workspace)
    if workspace.target.ceiling < workspace.facts.opset:
        for each in opsets.with_bodies(workspace):
            lower_to(each, workspace.target.ceiling)
    functions = opsets.called_functions(workspace)
    for function in functions:
        _embed_constants(function.graph)
        model.functions[function.identifier()] = function
    if not model.functions:
        for domain in (MICROSOFT, ONNXFUSE):
            if all(node.domain != domain for node in walk(model.graph)):
                model.opset_imports.pop(domain, None)
    for graph in (model.graph, *(function.graph for function in functions)):
        for node in walk(graph):
            if node.domain == PRIVATE:
                raise RuntimeError(f"no lowering took the private op {node.op_type}")
            version = model.opset_imports.setdefault(
                node.domain, 1 if node.domain else workspace.facts.opset
            )
            graph.opset_imports[node.domain] = version
    _restate_shapes(workspace)
    _raise_ir_version(workspace, functions)


def _embed_constants(graph: ir.Graph) -> None:
    """A function has no initializers and no declared shapes."""
    for name, value in list(graph.initializers.items()):
        node = ir.node("Constant", [], {"value": value.const_value})
        graph.insert_before(graph[0], node)
        links.redirect(value, node.outputs[0])
        del graph.initializers[name]
        node.outputs[0].name = name
    for value in graph.inputs:
        value.type = value.shape = None


def _restate_shapes(workspace: Workspace) -> None:
    """Stored shapes may be stale, and runtimes derive their own.

    onnx's inference stops at a contrib op, so there the type is written. Opaque ops keep theirs.
    """
    for node in walk(workspace.graph):
        for value in node.outputs if workspace.is_understood(node) else ():
            if value.is_graph_output() or not isinstance(value.type, ir.TensorType | None):
                continue
            fact = workspace.facts[value]
            if node.domain in ("", "ai.onnx.ml"):
                value.type = value.shape = None
            elif fact.dtype is not None:
                sizes = [dim if isinstance(dim, int) else None for dim in fact.shape or ()]
                value.type = ir.TensorType(fact.dtype)
                value.shape = None if fact.shape is None else ir.Shape(sizes)


def _raise_ir_version(workspace: Workspace, functions: list[ir.Function]) -> None:
    model = workspace.model
    standard = onnx.helper.make_opsetid("", workspace.facts.opset)
    raised = workspace.facts.opset > workspace.first_opset
    needs = {
        "constant weights": _IR_WITH_CONSTANTS,
        "the opset": onnx.helper.find_min_ir_version_for([standard]) if raised else 0,
        "local functions": _IR_WITH_FUNCTIONS if functions else 0,
        "function overloads": _IR_WITH_OVERLOADS if any(f.overload for f in functions) else 0,
    }
    cause = max(needs, key=needs.__getitem__)
    if needs[cause] > model.ir_version:
        workspace.journal.notes.append(
            f"The IR version was raised from {model.ir_version} to {needs[cause]}, for {cause}."
        )
        model.ir_version = needs[cause]
