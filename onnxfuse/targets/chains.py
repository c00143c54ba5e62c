"""Functions whose bodies are the user's own nodes.

Until the last step each is a private op, so that no rule looks inside it or trusts its name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Fact, Facts, constant_tensor
from onnxfuse.graph.nodes import kind, split_kind, walk
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.inference import infer
from onnxfuse.runtimes.features import Feature
from onnxfuse.targets import bodies, opset


def named(workspace: Workspace, op: str) -> dict[str, ir.Function]:
    return {k: f for k, f in workspace.chains.items() if (f.domain, f.name) == split_kind(op)}


def add(workspace: Workspace, op: str, body: Workspace, attributes: Iterable[str] = ()) -> str:
    """The private op that stands for a call of `op` with this body."""
    graph = body.graph.clone()
    bodies.embed_constants(graph)
    function, known = bodies.as_function(op, graph, attributes), bodies.description(graph)
    others = named(workspace, op)
    for private, other in others.items():
        if bodies.description(other.graph) == known:
            return private
    for profile in (*workspace.target.binding, workspace.target.checker) if others else ():
        if profile and not profile.has(Feature.OVERLOADS):
            raise DeclinedError(f"it needs a second body, and {profile} mixes up overloads")
    opset.hold(workspace, body)
    if attributes:
        # A node that refers to its call's attributes cannot be respelled.
        cause = f"the function {function.name}"
        workspace.target = workspace.target.held_at(workspace.facts.opset, cause)
    private = f"private.{function.name}#{len(workspace.chains) + 1}"
    workspace.chains[private] = function
    workspace.facts.custom_ops[private] = partial(_results, function)
    return private


def adopt(workspace: Workspace) -> None:
    """Treat the chains that the model has as this run's own, so that new ones join them."""
    functions = workspace.model.functions
    ours = [key for key, each in functions.items() if each.doc_string == bodies.SIGNATURE]
    taken = {key: functions.pop(key) for key in ours}
    for node in walk(workspace.graph):
        if (function := taken.get(node.op_identifier())) is not None:
            body = bodies.workspace_of(function.graph.clone(), workspace.target)
            node.domain, node.op_type = split_kind(
                add(workspace, kind(node), body, function.attributes)
            )
            node.overload = ""


def _results(function: ir.Function, call: ir.Node, facts: Facts) -> list[Fact]:
    inner = Facts(function.opset_imports[""])
    inner.symbols, inner.custom_ops = facts.symbols, facts.custom_ops
    for formal, actual in zip(function.inputs, call.inputs, strict=False):
        inner[formal] = facts[actual]
    for node in function:
        if (tensor := constant_tensor(node)) is not None:
            inner[node.outputs[0]] = inner[ir.Value(const_value=tensor)]
        infer(node, inner)
    return [inner[value] for value in function.outputs]


def define(workspace: Workspace) -> list[ir.Function]:
    """A function for each chain that is called. Further bodies of one name are its overloads."""
    defined: dict[str, ir.Function] = {}
    counts: Counter[str] = Counter()
    for node in walk(workspace.graph):
        if (chain := workspace.chains.get(private := kind(node))) is None:
            continue
        node.domain, node.op_type = chain.domain, chain.name
        if private not in defined:
            body = bodies.workspace_of(chain.graph.clone(), workspace.target)
            if body.facts.opset != workspace.facts.opset:
                opset.change(body, workspace.facts.opset)
            bodies.embed_constants(body.graph)
            counts[op := kind(node)] += 1
            overload = f"v{counts[op]}" if counts[op] > 1 else ""
            defined[private] = bodies.as_function(op, body.graph, chain.attributes, overload)
        node.overload = defined[private].overload
    return list(defined.values())
