"""Opens a model's last decisions: each follows a fixed pattern, and its operands become outputs.

Two models that are opened alike then show their scores, and the rows that no input would select.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import COMPARISONS, append_node, data_values, node_label
from onnxfuse.graph.nodes import attribute
from onnxfuse.signature.decisions import NMS, Decision, Key
from onnxfuse.signature.precision import float_types

_PRIME, _STRIDE = 16_777_213, 10_368_889  # in the golden ratio, which spreads multiples evenly
_FIRST_OPSET = 11  # with Range and GatherElements


@dataclass(frozen=True)
class Taps:
    """The names of the outputs that an opened decision adds."""

    label: str
    scores: str
    threshold: str | None
    others: tuple[str, ...]
    axis: int | None  # along which only the order of the scores counts

    @property
    def names(self) -> list[str]:
        return [self.scores, *filter(None, [self.threshold]), *self.others]


def pair_decisions(own: Sequence[Key], other: Sequence[Key]) -> list[tuple[int, int]]:
    """By the names of their results, or else in order."""
    places = {key: index for index, key in enumerate(other)}
    named = [(index, places[key]) for index, key in enumerate(own) if key in places]
    if len(named) < len(own) and [form for _, form in own] == [form for _, form in other]:
        return [(index, index) for index in range(len(own))]
    return named


def open_decisions(model: ir.Model, decisions: Sequence[Decision]) -> list[Taps]:
    graph, types, data = model.graph, float_types(model.graph), data_values(model.graph)
    found = []
    for number, decision in enumerate(decisions):
        prefix, node = f"onnxfuse.decision.{number}", decision.node

        def tap(value: ir.Value, name: str) -> str:
            flat = () if value in data else (np.array([-1], np.int64),)
            copy = append_node(graph, name, "Reshape" if flat else "Identity", value, *flat)
            copy.type = ir.TensorType(types[value]) if value in types else None
            graph.outputs.append(copy)
            return name

        scores = tap(decision.scores, f"{prefix}.scores")
        threshold = tap(decision.threshold, f"{prefix}.threshold") if decision.threshold else None
        others = tuple(tap(value, f"{prefix}.{i}") for i, value in enumerate(decision.others))
        default_axis = {"ArgMax": 0, "TopK": -1}.get(decision.form)
        axis = None if default_axis is None else attribute(node, "axis", default_axis)
        label = f"{node.op_type} node {node_label(node)}"
        found.append(Taps(label, scores, threshold, others, axis))
    # Last, so that one decision's taps read what an earlier one gives once it is opened.
    for number, decision in enumerate(decisions):
        if model.opset_imports.get("", 0) >= _FIRST_OPSET:
            dtype = types[decision.scores]
            _follow_pattern(
                graph, decision.node, decision.is_negated, dtype, f"onnxfuse.open.{number}"
            )
    graph.sort()
    return found


def _follow_pattern(
    graph: ir.Graph, node: ir.Node, is_negated: bool, dtype: ir.DataType, name: str
) -> None:
    result = node.outputs[0]
    if node.op_type in COMPARISONS:
        opened = append_node(graph, name, "Identity", result)
        _redirect(result, opened)
        pattern, half = _pattern(graph, result, name), np.array(0.5, np.float32)
        chosen = append_node(
            graph, f"{name}.chosen", "Less" if is_negated else "Greater", pattern, half
        )
        _producer(opened).replace_input_with(0, chosen)
        return
    slot = int(node.op_type == NMS)
    scores = node.inputs[slot]
    assert scores is not None
    pattern = append_node(graph, name, "Cast", _pattern(graph, scores, name), to=int(dtype))
    node.replace_input_with(slot, pattern)
    if node.op_type == "TopK":
        indices, axis = node.outputs[1], attribute(node, "axis", -1)
        indices.name = indices.name or f"{name}.indices"
        _redirect(
            result,
            append_node(graph, f"{name}.values", "GatherElements", scores, indices, axis=axis),
        )


def _pattern(graph: ir.Graph, like: ir.Value, name: str) -> ir.Value:
    """Numbers from 0 to 1 in no order. They are made in integers, so no rounding moves them."""
    stride, prime = np.array(_STRIDE, np.int64), np.array(_PRIME, np.int64)
    zero, one = np.array(0, np.int64), np.array(1, np.int64)
    value = append_node(graph, f"{name}.size", "Size", like)
    value = append_node(graph, f"{name}.range", "Range", zero, value, one)
    for op, number in (("Add", one), ("Mul", stride), ("Mod", prime)):
        value = append_node(graph, f"{name}.{op}", op, value, number)
    value = append_node(graph, f"{name}.cast", "Cast", value, to=int(ir.DataType.FLOAT))
    value = append_node(graph, f"{name}.share", "Div", value, prime.astype(np.float32))
    shape = append_node(graph, f"{name}.shape", "Shape", like)
    return append_node(graph, f"{name}.pattern", "Reshape", value, shape)


def _redirect(old: ir.Value, new: ir.Value) -> None:
    """Every reader of `old`, other than the node that makes `new`, gets `new` under its name."""
    maker, kept = _producer(new), list(_producer(new).inputs)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    for slot, value in enumerate(kept):
        maker.replace_input_with(slot, value)
    old.name, new.name, new.type = new.name, old.name, old.type


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
