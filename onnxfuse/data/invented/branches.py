"""Makes a model report which branches of its If nodes a run took, inside loops too."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import append_node, node_label, scalar_constant
from onnxfuse.graph.nodes import attribute, subgraphs
from onnxfuse.run.values import Outputs

# The condition of some Ifs, each by its place among all of a model's.
Way = Mapping[int, bool]

_NAME = "onnxfuse.branches"
_AXES_AS_INPUT = 13  # of ReduceSum


@dataclass
class Branches:
    labels: list[str] = field(default_factory=list)  # a branch's number is its index here

    def taken(self, results: Iterable[Outputs]) -> set[int]:
        return {int(n) for each in results for n in np.flatnonzero(each.get(_NAME, ()))}


def branch_label(node: ir.Node, side: str) -> str:
    return f"the {side} branch of {node_label(node)}"


def ways_to(graph: ir.Graph, deciding: Container[ir.Value | None]) -> Iterator[tuple[str, Way]]:
    """Each branch of an If that one of these values decides, with the way that leads there."""
    numbers = {node: number for number, node in enumerate(_ifs(graph))}

    def inside(body: ir.Graph, way: Way) -> Iterator[tuple[str, Way]]:
        for node in body:
            if node not in numbers:
                yield from (each for inner in subgraphs(node) for each in inside(inner, way))
                continue
            for side in ("then", "else"):
                further = way
                if node.inputs[0] in deciding:
                    further = {**way, numbers[node]: side == "then"}
                    yield branch_label(node, side), further
                yield from inside(attribute(node, f"{side}_branch"), further)

    return inside(graph, {})


def forced(model: ir.Model, way: Way) -> ir.Model:
    """A copy in which every run goes this way."""
    model = model.clone()
    for number, node in enumerate(_ifs(model.graph)):
        if number in way and node.graph is not None:
            value = {"value": ir.tensor(np.array(way[number]))}
            fixed = ir.node("Constant", [], value, outputs=[ir.val(f"{_NAME}.forced.{number}")])
            node.graph.insert_before(node, fixed)
            node.replace_input_with(0, fixed.outputs[0])
    return model


def _ifs(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if node.op_identifier() == ("", "If", "")]


def has_branches(nodes: Iterable[ir.Node]) -> bool:
    return any(map(_is_branching, nodes))


def mark_branches(model: ir.Model) -> Branches:
    """Give the model one more output, which counts how often each branch ran."""
    marker = _Marker(model)
    if counts := marker.counts_in(model.graph):
        model.graph.outputs.append(marker.total(model.graph, counts, _NAME))
    return Branches(marker.labels)


def _is_branching(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "If", ""):
        return False
    condition = node.inputs[0]
    return scalar_constant(condition) is None or bool(condition and condition.is_graph_input())


class _Marker:
    """A loop needs results of one shape from each round, so every count has a slot for all."""

    def __init__(self, model: ir.Model) -> None:
        self.labels: list[str] = []
        self._width = 2 * sum(map(_is_branching, model.graph.all_nodes()))
        self._opset, self._made = model.opset_imports.get("", 0), 0

    def counts_in(self, graph: ir.Graph) -> list[ir.Value]:
        counts = []
        for node in list(graph):
            if _is_branching(node):
                for side in ("then", "else"):
                    own = np.eye(1, self._width, len(self.labels), np.float32)[0]
                    self.labels.append(branch_label(node, side))
                    body = attribute(node, f"{side}_branch")
                    mark = append_node(body, self._name(), "Identity", own)
                    body.outputs.append(self.total(body, [mark, *self.counts_in(body)]))
                counts.append(self._further_output(node))
            elif node.op_type == "Loop" or (node.op_type == "Scan" and self._opset > 8):
                counts += self._over_rounds(graph, node)
        return counts

    def total(self, graph: ir.Graph, counts: list[ir.Value], name: str = "") -> ir.Value:
        total = append_node(graph, name or self._name(), "Sum", *counts)
        total.dtype, total.shape = ir.DataType.FLOAT, ir.Shape([self._width])
        return total

    def _over_rounds(self, graph: ir.Graph, loop: ir.Node) -> list[ir.Value]:
        body = attribute(loop, "body")
        unread = len(body.outputs) - (loop.op_type == "Loop") - len(loop.outputs)
        if unread or not (inner := self.counts_in(body)):
            return []
        body.outputs.append(self.total(body, inner))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in loop.attributes:
                loop.attributes[name] = ir.AttrInt64s(name, [*attribute(loop, name), 0])
        by_round = np.array([-1, self._width], np.int64)
        rounds = append_node(graph, self._name(), "Reshape", self._further_output(loop), by_round)
        if self._opset < _AXES_AS_INPUT:
            return [append_node(graph, self._name(), "ReduceSum", rounds, axes=[0], keepdims=0)]
        first = np.array([0], np.int64)
        return [append_node(graph, self._name(), "ReduceSum", rounds, first, keepdims=0)]

    def _further_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name, node.outputs[-1].dtype = self._name(), ir.DataType.FLOAT
        return node.outputs[-1]

    def _name(self) -> str:
        self._made += 1
        return f"{_NAME}.{self._made}"
