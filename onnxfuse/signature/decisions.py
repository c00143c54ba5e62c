"""The thresholds and choices of a model, which hide what it computes before them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.dataflow import (
    COMPARISONS,
    MOVERS,
    PRODUCTS,
    SHAPE_READERS,
    data_values,
    made_from,
    node_label,
    scalar_constant,
    sources_of,
)
from onnxfuse.graph.nodes import operand
from onnxfuse.signature.precision import float_types

NMS, THRESHOLD = "NonMaxSuppression", "threshold"
PICKS = frozenset({"ArgMax", "ArgMin", "TopK", NMS})
GUARDS = {"IsNaN": (math.nan,), "IsInf": (math.inf, -math.inf)}  # with what each looks for
_SELECTING = MOVERS - {"Cast", "CastLike"} | {"ReduceMax", "ReduceMin", "ReduceMean", "MaxPool"}
_SATURATING = frozenset({"Sigmoid", "Tanh"})
Key = tuple[str, str]  # the name of a decision's result, and its form


@dataclass(frozen=True)
class Decision:
    node: ir.Node
    form: str  # equal for the spellings of one decision
    slot: int  # of the scores
    operands: tuple[ir.Value, ...]  # those that follow the inputs, the scores first
    threshold: ir.Value | None  # of a comparison
    dtype: ir.DataType
    readers: frozenset[ir.Node]  # of the scores' elements, with the decision itself
    is_last: bool  # no product follows it

    @property
    def scores(self) -> ir.Value:
        return self.operands[0]

    @property
    def key(self) -> Key:
        return self.node.outputs[0].name or "", self.form

    @property
    def label(self) -> str:
        return f"{self.node.op_type} node {node_label(self.node)}"

    @property
    def is_fixed(self) -> bool:
        """Whether it holds each score against a number that no input changes."""
        return self.form in GUARDS or (self.form == THRESHOLD and len(self.operands) == 1)

    @property
    def level(self) -> float | None:
        return scalar_constant(self.threshold)

    @property
    def is_activation(self) -> bool:
        """Whether it only chooses between the scores and something else, as a Clip would."""
        users = self.node.outputs[0].consumers()
        return bool(users) and all(n.op_type == "Where" and n in self.readers for n in users)

    @property
    def from_logits(self) -> list[ir.Node]:
        """The steps back to a Sigmoid, if there is one. Far from its middle it hides any change."""
        steps, node = [], self.scores.producer()
        while node and node.op_type in _SELECTING and (value := node.inputs[0]):
            steps.append(node)
            node = value.producer()
        return [*steps, node] if node and node.op_type in _SATURATING else []


def find_decisions(graph: ir.Graph) -> list[Decision]:
    """Those on floats, and after the last product: an earlier one is part of the network."""
    return [each for each in all_decisions(graph) if each.is_last]


def all_decisions(graph: ir.Graph) -> list[Decision]:
    """Also earlier thresholds, and tests for NaN, unless attention may have them in its masks."""
    nodes = [(node, form) for node in graph if (form := form_of(node))]
    if not nodes:
        return []
    data, types, read = data_values(graph), float_types(graph), sources_of(graph.outputs)
    weighted = (n for n in graph.all_nodes() if n.op_type in PRODUCTS or "Attention" in n.op_type)
    early = sources_of(value for node in weighted for value in node.inputs if value)
    found, takes_early = [], not has_attention(graph)
    for node, form in nodes:
        is_last = form not in GUARDS and any(v in read and v not in early for v in node.outputs)
        is_early = takes_early and (form == THRESHOLD or form in GUARDS) and node.outputs[0] in read
        slot = _slot_of_scores(node, form, data)
        if (is_last or is_early) and (scores := node.inputs[slot]) in data and scores in types:
            other = operand(node, 1 - slot) if form in (THRESHOLD, NMS) else None
            operands = (scores, *([other] if other and other in data else []))
            threshold = other if form == THRESHOLD else None
            readers = frozenset(n for n in scores.consumers() if n.op_type not in SHAPE_READERS)
            found.append(
                Decision(node, form, slot, operands, threshold, types[scores], readers, is_last)
            )
    return found


def form_of(node: ir.Node) -> str | None:
    op = node.op_type
    if op == "Equal":  # Only NaN differs from itself.
        return "IsNaN" if node.inputs[0] is node.inputs[1] else None
    if op in COMPARISONS:
        return THRESHOLD
    return "ArgMax" if op == "ArgMin" else op if op in PICKS or op in GUARDS else None


def has_attention(graph: ir.Graph) -> bool:
    nodes = list(graph.all_nodes())
    if any("Attention" in node.op_type for node in nodes):
        return True
    weights = [node.outputs[0] for node in nodes if node.op_type == "Softmax"]
    after = made_from(graph, weights, lambda node: node.op_type not in PRODUCTS) if weights else ()
    return any(n.op_type in PRODUCTS and any(v in after for v in n.inputs) for n in nodes)


def _slot_of_scores(node: ir.Node, form: str, data: set[ir.Value]) -> int:
    if form != THRESHOLD:
        return int(form == NMS)
    first, second = node.inputs
    return int(first not in data or (node.op_type.startswith("Less") and second in data))
