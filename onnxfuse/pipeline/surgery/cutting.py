"""`--outputs` with inner tensors, and `--start-at`."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.nodes import captured, operands, subgraphs, walk
from onnxfuse.verify import Interface, list_names, matching


def inner_tensors(flag: str, patterns: Sequence[str], graph: ir.Graph) -> list[ir.Value]:
    """The results of the main graph's nodes that have these names. An input is passed over."""
    made = {value.name: value for node in graph for value in node.outputs if value.name}
    found: dict[ir.Value, None] = {}
    for pattern in patterns:
        names = matching(pattern, made)
        if not names and (flag == "--outputs" or not matching(pattern, _names(graph.inputs))):
            raise InputError(f"{flag}: {_why_not(pattern, graph, list(made))}")
        found.update(dict.fromkeys(made[name] for name in names))
    return list(found)


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _why_not(name: str, graph: ir.Graph, made: list[str]) -> str:
    for node in walk(graph):
        if node.graph is not graph and name in _names(node.outputs):
            return f"'{name}' lies inside a subgraph, where a model cannot be cut"
        if node.name == name and node.graph is graph:
            return (
                f"'{name}' is a node; its result is the tensor {list_names(_names(node.outputs))}"
            )
    if name in graph.initializers or name in _names(graph.inputs):
        return f"'{name}' is an input or a weight, and not a tensor that the model computes"
    guess = "".join(f"did you mean '{each}'? " for each in get_close_matches(name, made, 1, 0.8))
    outputs = list_names(_names(graph.outputs))
    return f"the model has no output '{name}', and no such inner tensor; {guess}it has {outputs}"


def wanted_outputs(patterns: Sequence[str], graph: ir.Graph) -> list[ir.Value]:
    """The model's own come first, in its order. A pattern that fits one of those means no other."""
    names = _names(graph.outputs)
    kept = {name for pattern in patterns for name in matching(pattern, names)}
    inner = inner_tensors("--outputs", [p for p in patterns if not matching(p, names)], graph)
    own = [value for value in graph.outputs if value.name in kept or not patterns]
    return list(dict.fromkeys([*own, *inner]))


def end_at(outputs: Sequence[ir.Value], graph: ir.Graph, *, drop_inputs: bool) -> None:
    """Make these the outputs, and remove all that they do not need."""
    if list(outputs) == list(graph.outputs) and not drop_inputs:
        return
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    needed, dead = set(outputs), []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            dead.append(node)
        else:
            needed.update(operands(node), captured(node))
    for node in dead:
        for each in (*(n for body in subgraphs(node) for n in walk(body)), node):
            links.detach(each)
    graph.remove(dead)
    inputs = [value for value in graph.inputs if value in needed or not drop_inputs]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for name, value in list(graph.initializers.items()):
        if value not in needed and not value.is_graph_input():
            del graph.initializers[name]


def require_ranks(graph: ir.Graph, before: Interface) -> None:
    """A valid model declares how many axes each of its inputs and outputs has."""
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None and value.name not in (*before.inputs, *before.outputs):
            remedy = "; --input-shape can give it" if value.is_graph_input() else ""
            raise InputError(
                f"the model cannot be cut at '{value.name}', whose number of axes is neither "
                f"stored nor known{remedy}"
            )


def start_at(starts: Sequence[ir.Value], graph: ir.Graph) -> None:
    """Make inputs of these outputs, whose types are declared."""
    outputs, fed = [value for value in graph.outputs if value not in starts], []
    for value in starts:
        fed.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
        links.redirect(value, fed[-1])
        value.name = f"{value.name}_before_the_cut"  # Its node may have other results that stay.
    graph.inputs.extend(fed)
    end_at(outputs, graph, drop_inputs=True)
    if unread := [value.name or "" for value in fed if not value.is_graph_input()]:
        raise InputError(f"--start-at: no output is computed from {list_names(unread)}")
