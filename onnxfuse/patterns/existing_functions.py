"""Keeps the functions of earlier fusions while one more is added to a model."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, kind, walk
from onnxfuse.graph.shapes import infer
from onnxfuse.graph.shapes.registry import SHAPE_FUNCTIONS, need
from onnxfuse.patterns.chain import hold_opset
from onnxfuse.patterns.declaration import kind_of
from onnxfuse.targets.functions import SIGNATURE


def adopt_functions(workspace: Workspace) -> None:
    """Treat our functions as this run's own, so they follow the opset and new ones join them."""
    functions = workspace.model.functions
    ours = {key: each for key, each in functions.items() if each.doc_string == SIGNATURE}
    counts: Counter[str] = Counter()
    for key, function in ours.items():
        del functions[key]
        op = kind_of(function.domain, function.name)
        # A new overload is numbered by the count of those before it, so these must have no gaps.
        counts[op] += 1
        function.overload = f"v{counts[op]}" if counts[op] > 1 else ""
        workspace.bodies[op, function.overload] = function
        workspace.defined.add(op)
        hold_opset(workspace, function)
    for node in walk(workspace.graph):
        if (called := ours.get(node.op_identifier())) is not None:
            node.overload = called.overload

    def through_body(call: ir.Node, facts: Facts) -> list[Fact]:
        return _results(need(workspace.bodies.get((kind(call), call.overload))), call, facts)

    workspace.facts.custom_ops = dict.fromkeys(counts.keys() - SHAPE_FUNCTIONS, through_body)


def _results(function: ir.Function, call: ir.Node, facts: Facts) -> list[Fact]:
    inner = Facts(facts.opset)
    inner.symbols = facts.symbols
    for formal, actual in zip(function.inputs, call.inputs, strict=False):
        inner[formal] = facts[actual]
    for node in function:
        if kind(node) == "Constant":
            inner[node.outputs[0]] = inner[ir.Value(const_value=attribute(node, "value"))]
        infer(node, inner)
    return [inner[value] for value in function.outputs]


def refuse_clashes(workspace: Workspace) -> None:
    for function in workspace.bodies.values():
        if function.identifier() in workspace.model.functions:
            raise InputError(
                f"the model has its own function {function.domain}::{function.name}; "
                "use optimize, which inlines it first"
            )


def merge_equal_functions(workspace: Workspace) -> None:
    """Fusions that were applied one by one share a definition, as those of one run do."""
    functions = workspace.model.functions
    first: dict[bytes, str] = {}
    merged: dict[ir.OperatorIdentifier, str] = {}
    for key, function in list(functions.items()):
        if function.doc_string == SIGNATURE:
            proto = ir.serde.serialize_function(function)
            proto.ClearField("overload")
            overload = first.setdefault(proto.SerializeToString(), function.overload)
            if overload != function.overload:
                merged[key] = overload
                del functions[key]
    for node in walk(workspace.graph):
        node.overload = merged.get(node.op_identifier(), node.overload)
