"""The thresholds and choices at the end of a model, which hide what it computes before them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.dataflow import COMPARISONS, PRODUCTS, data_values, sources_of
from onnxfuse.graph.nodes import operand
from onnxfuse.signature.precision import float_types

NMS = "NonMaxSuppression"
PICKS = frozenset({"ArgMax", "ArgMin", "TopK", NMS})
Key = tuple[str, str]  # the name of a decision's result, and its form


@dataclass(frozen=True)
class Decision:
    node: ir.Node
    scores: ir.Value
    threshold: ir.Value | None
    others: tuple[ir.Value, ...]  # the boxes, and how far they may overlap
    form: str  # equal for the spellings of one decision
    is_negated: bool = False

    @property
    def key(self) -> Key:
        return self.node.outputs[0].name or "", self.form


def find_decisions(graph: ir.Graph) -> list[Decision]:
    """Those on floats, and after the last product: an earlier one is part of the network."""
    nodes = [node for node in graph if node.op_type in PICKS | COMPARISONS - {"Equal"}]
    if not nodes:
        return []
    data, types, read = data_values(graph), float_types(graph), sources_of(graph.outputs)
    weighted = (n for n in graph.all_nodes() if n.op_type in PRODUCTS or "Attention" in n.op_type)
    read -= sources_of(value for node in weighted for value in node.inputs if value)
    found = (_decision(node, data) for node in nodes if not read.isdisjoint(node.outputs))
    return [each for each in found if each.scores in data and each.scores in types]


def _decision(node: ir.Node, data: set[ir.Value]) -> Decision:
    first, *rest = (value for value in node.inputs if value is not None)
    if node.op_type == NMS:
        overlap = filter(None, [operand(node, 3)])
        return Decision(node, rest[0], operand(node, 4), (first, *overlap), NMS)
    if node.op_type in PICKS:
        return Decision(node, first, None, (), "TopK" if node.op_type == "TopK" else "ArgMax")
    is_less = node.op_type.startswith("Less")
    if first not in data or (is_less and rest[0] in data):
        return Decision(node, rest[0], first, (), "threshold", is_negated=not is_less)
    return Decision(node, first, rest[0], (), "threshold", is_negated=is_less)
