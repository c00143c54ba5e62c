"""Runs a model once, and keeps a sketch of every value that it computes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from onnxfuse.graph.dataflow import computed_values
from onnxfuse.graph.nodes import attribute
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Feed


@dataclass(frozen=True)
class Sketch:
    """A tensor as rows along its last axis, each projected on a few directions."""

    shape: tuple[int, ...]
    kind: str  # numpy's letter for the type
    rows: Array


@dataclass(frozen=True)
class Trace:
    graph: ir.Graph
    sketches: dict[ir.Value, Sketch]  # in the order of the nodes


def trace(model: ir.Model, feed: Feed, runner: Runner) -> Trace | None:
    graph = model.graph
    # Weights and what is made from them stay out: they are large, and rewrites refold them.
    computed = computed_values(graph)
    values = [value for node in graph for value in node.outputs if value.name and value in computed]
    declared = list(graph.outputs)
    graph.outputs.extend(value for value in values if not value.is_graph_output())
    results = Session(runner, model).run(feed, sketched=True)
    graph.outputs.clear()
    graph.outputs.extend(declared)
    if isinstance(results, Failure):
        return None
    found = {value: results.get(value.name or "") for value in values}
    return Trace(graph, {value: Sketch(**fields) for value, fields in found.items() if fields})


def cut_before(model: ir.Model, node_name: str) -> bool:
    """Keep only what the named node reads. False if there is no such node, or nothing before it."""
    node = next((node for node in model.graph if node.name == node_name), None)
    read = [value for value in (node.inputs if node else ()) if value and value.producer()]
    model.graph.outputs.clear()
    model.graph.outputs.extend(dict.fromkeys(read))
    RemoveUnusedNodesPass()(model)
    return bool(read)


def inline_taken_branches(model: ir.Model, run: Trace, feed: Feed) -> bool:
    """Replace each If by the branch that it took, so that the next trace sees inside it."""
    changed = False
    for node in list(model.graph):
        if node.op_type == "If" and (taken := _condition(node.inputs[0], run, feed)) is not None:
            _inline(model.graph, node, attribute(node, "then_branch" if taken else "else_branch"))
            changed = True
    if changed:
        NameFixPass()(model)  # two branches may have used one name
    return changed


def _condition(value: ir.Value | None, run: Trace, feed: Feed) -> bool | None:
    if value in run.sketches:
        return bool(run.sketches[value].rows.any())
    return bool(feed[value.name]) if value and value.name and value.name in feed else None


def _inline(graph: ir.Graph, node: ir.Node, body: ir.Graph) -> None:
    results, nodes = list(body.outputs), list(body)
    body.outputs.clear()
    body.remove(nodes)
    for name in list(body.initializers):
        weight = body.initializers.pop(name)
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)
    copies = [ir.node("Identity", [result]) for result in results]
    graph.insert_before(node, [*nodes, *copies])
    new_values = [copy.outputs[0] for copy in copies]
    ir.convenience.replace_all_uses_with(node.outputs, new_values, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    for old, new in zip(node.outputs, new_values, strict=True):
        new.name, new.type = old.name, old.type
