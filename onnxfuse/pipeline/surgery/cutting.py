"""`--outputs` with inner tensors, and `--start-at`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.interface import Interface, list_names, matching
from onnxfuse.graph.nodes import captured, made_by, operands, subgraphs, walk
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.run.values import Feed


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


def declare_from_runs(
    model: ir.Model, experimenter: Experimenter, names: Mapping[str, str]
) -> None:
    """Nothing describes what most ops of other domains give, as those of ai.onnx.ml. Runs do."""
    graph = model.graph
    foreign = _after_foreign_ops(graph)
    unknown = [v for v in graph.outputs if v.type is None or (v.shape is None and v in foreign)]
    unknown = [value for value in unknown if isinstance(value.type, ir.TensorType | None)]
    # The user's inputs may all be of one size, so they are only the second choice.
    runs = unknown and (replace(experimenter, given=()).runs(model) or experimenter.runs(model))
    for value in unknown:
        arrays = [result[value.name or ""] for _, result in runs or ()]
        if not arrays or not all(isinstance(each, np.ndarray) for each in arrays):
            if value.type is not None:
                continue
            raise InputError(
                f"the model cannot be cut at '{value.name}', which is no tensor of a known type"
            )
        value.type = ir.TensorType(ir.DataType.from_numpy(arrays[0].dtype))
        if len({each.ndim for each in arrays}) == 1:
            sizes = zip(*(each.shape for each in arrays), strict=True)
            stem, feeds = names.get(value.name or "", value.name), [feed for feed, _ in runs or ()]
            value.shape = ir.Shape(
                _seen_size(value, axis, each, feeds, graph) or f"{stem}_dim_{axis}"
                for axis, each in enumerate(sizes)
            )


def _after_foreign_ops(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph:
        if node.domain or not found.isdisjoint(operands(node)):
            found.update(node.outputs)
    return found


def _seen_size(
    value: ir.Value, axis: int, sizes: tuple[int, ...], feeds: list[Feed], graph: ir.Graph
) -> int | str | None:
    """Only an ai.onnx.ml op is known to give a row for each row, of a width that it fixes."""
    while node := made_by(value, "Identity", "Cast"):
        value = operands(node)[0]
    if (node := value.producer()) is None or node.domain != "ai.onnx.ml":
        return None
    for each in graph.inputs:
        for own, dim in enumerate(each.shape or ()):
            fed = tuple(np.shape(feed.get(each.name or "", 0))[own : own + 1] for feed in feeds)
            if not isinstance(dim, int) and fed == tuple((size,) for size in sizes):
                return dim.value if len(set(sizes)) > 1 else None
    return sizes[0] if axis and len(set(sizes)) == 1 else None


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
