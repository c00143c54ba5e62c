"""Makes a model report which branches of its If nodes a run took."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.nodes import attribute
from onnxfuse.verify.graphs import node_label, scalar_constant
from onnxfuse.verify.inputs.invent import Trial

_PREFIX = "onnxfuse.branch."


@dataclass
class Branches:
    labels: list[str] = field(default_factory=list)  # a branch's number is its index here
    outputs: list[str] = field(default_factory=list)  # each lists the numbers that were taken

    def taken(self, trials: Iterable[Trial]) -> set[int]:
        return {int(n) for _, results in trials for name in self.outputs for n in results[name]}


def mark_branches(model: ir.Model) -> Branches:
    """Give each If, other than those inside loops, one more output."""
    branches = Branches()
    for marker in _mark_ifs(model.graph, branches):
        model.graph.outputs.append(marker)
        branches.outputs.append(marker.name or "")
    return branches


def _mark_ifs(graph: ir.Graph, branches: Branches) -> list[ir.Value]:
    markers = []
    for node in list(graph):
        if node.op_identifier() != ("", "If", "") or _is_decided(node):
            continue
        name = f"{_PREFIX}{len(branches.labels)}.taken"
        for side in ("then", "else"):
            label = f"the {side} branch of {node_label(node)}"
            _mark_body(attribute(node, f"{side}_branch"), label, branches)
        node.resize_outputs(len(node.outputs) + 1)
        markers.append(_declare(node.outputs[-1], name))
    return markers


def _is_decided(node: ir.Node) -> bool:
    condition = node.inputs[0]
    return scalar_constant(condition) is not None and not (condition and condition.is_graph_input())


def _mark_body(body: ir.Graph, label: str, branches: Branches) -> None:
    number = len(branches.labels)
    branches.labels.append(label)
    nested = _mark_ifs(body, branches)
    own = ir.node("Constant", [], {"value": ir.tensor(np.array([number], np.int64))})
    joined = ir.node(
        "Concat", [_declare(own.outputs[0], f"{_PREFIX}{number}"), *nested], {"axis": 0}
    )
    body.outputs.append(_declare(joined.outputs[0], f"{_PREFIX}{number}.path"))
    for node in (own, joined):
        node.name = node.outputs[0].name
        body.append(node)


def _declare(value: ir.Value, name: str) -> ir.Value:
    value.name = name
    value.dtype = ir.DataType.INT64
    return value
