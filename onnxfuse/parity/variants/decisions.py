"""Edits a model's thresholds and choices, to show what they are given or to steer them.

Two models that are opened alike show their scores, and the rows that no input would select.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import append_node, inline_functions, sources_of
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.run.values import Array
from onnxfuse.signature.decisions import GUARDS, NMS, THRESHOLD, Decision, all_decisions

# The input that shifts the pattern. Over all turns, each element takes each side of a threshold.
TURN, TURNS = "onnxfuse.turn", 4
FED = ".fed"  # after the name of an output, names the input that takes its place
_TAP = "onnxfuse.decision"
_PRIME, _STRIDE = 16_777_213, 10_368_889  # in the golden ratio, which spreads multiples evenly
FIRST_PATTERNED_OPSET = 11  # with Range and GatherElements


@dataclass(frozen=True)
class Opening:
    index: int  # among the model's decisions
    # What gets a pattern in place of the scores: all that read them, the decision alone, or none.
    patterned: Literal["readers", "node"] | None = "node"
    shows_logits: bool = False


@dataclass(frozen=True)
class Taps:
    """The names of the outputs that an opened decision adds."""

    label: str
    scores: str
    axis: int | None  # along which only the order of the scores counts
    logits: str | None = None
    threshold: str | None = None
    boxes: tuple[str, ...] = ()  # with how far they may overlap, and their format
    cap: str | None = None

    @classmethod
    def of(cls, number: int, decision: Decision, opening: Opening) -> Taps:
        name, is_nms = f"{_TAP}.{number}", decision.form == NMS
        default_axis = {"ArgMax": 0, "TopK": -1}.get(decision.form)
        return cls(
            decision.label,
            f"{name}.scores",
            None if default_axis is None else attribute(decision.node, "axis", default_axis),
            f"{name}.logits" if opening.shows_logits else None,
            f"{name}.threshold" if is_nms or decision.form == THRESHOLD else None,
            (f"{name}.boxes", f"{name}.overlap", f"{name}.format") if is_nms else (),
            f"{name}.cap" if is_nms else None,
        )

    @property
    def values(self) -> list[str]:
        """Those that change with the form of the scores."""
        return list(filter(None, [self.scores, self.logits, self.threshold]))

    @property
    def labels(self) -> dict[str, str]:
        found = dict.fromkeys([*self.values, *self.boxes], f"(before {self.label})")
        for name in filter(None, [self.threshold, self.cap, *self.boxes[1:]]):
            found[name] = f"({name.rpartition('.')[2]} of {self.label})"
        return found


def inlined_decisions(model: ir.Model) -> list[Decision]:
    inline_functions(model)
    return all_decisions(model.graph)


def open_decisions(model: ir.Model, decisions: Sequence[Decision]) -> None:
    """For a model that is fed its own inputs alone."""
    takes_patterns = model.opset_imports.get("", 0) >= FIRST_PATTERNED_OPSET
    opening = Opening(0, "node" if takes_patterns else None)
    _open(model, [(each, opening) for each in decisions], np.array(0, np.int64))


def open_chosen(model: ir.Model, openings: Sequence[Opening]) -> bool:
    decisions = inlined_decisions(model)
    model.graph.inputs.append(turn := ir.val(TURN, ir.DataType.INT64, []))
    _open(model, [(decisions[each.index], each) for each in openings], turn)
    return True


def operand_names(decisions: Sequence[Decision], chosen: Sequence[int]) -> list[list[str]]:
    """For each of the chosen, the outputs that hold its computed operands, the scores first."""
    return [
        [f"{_TAP}.{number}.{n}" for n in range(len(decisions[index].operands))]
        for number, index in enumerate(chosen)
    ]


def show_operands(model: ir.Model, chosen: Sequence[int], *, feeds: bool = False) -> bool:
    decisions, graph = inlined_decisions(model), model.graph
    for index, names in zip(chosen, operand_names(decisions, chosen), strict=True):
        decision = decisions[index]
        for value, name in zip(decision.operands, names, strict=True):
            _tap(graph, name, decision.dtype, "Identity", value)
            if feeds:
                graph.inputs.append(fed := ir.val(name + FED, decision.dtype))
                decision.node.replace_input_with(decision.node.inputs.index(value), fed)
    return True


# The operands are still shown, but the decisions read new inputs in their place.
feed_operands = partial(show_operands, feeds=True)


def show_results(model: ir.Model, chosen: Sequence[int], kept: Container[str]) -> dict[int, str]:
    """Adds an output for each of the chosen that acts on an output in `kept`."""
    decisions, graph = inlined_decisions(model), model.graph
    read = sources_of(value for value in graph.outputs if value.name in kept)
    names = {n: f"{_TAP}.{n}" for n in chosen if decisions[n].node.outputs[0] in read}
    for index, name in names.items():
        _tap(graph, name, ir.DataType.BOOL, "Identity", decisions[index].node.outputs[0])
    return names


def _open(
    model: ir.Model, chosen: Sequence[tuple[Decision, Opening]], turn: ir.Value | Array
) -> None:
    graph = model.graph
    for number, (decision, opening) in enumerate(chosen):
        _show(graph, decision, Taps.of(number, decision, opening))
    # Last, so that one decision's taps read what an earlier one gives once it is opened.
    for number, (decision, opening) in enumerate(chosen):
        if opening.patterned:
            _Steering(graph, decision, number, turn).apply(opening.patterned == "readers")
    graph.sort()


def _tap(
    graph: ir.Graph, name: str, dtype: ir.DataType, op: str, *inputs: ir.Value | Array
) -> None:
    graph.outputs.append(copy := append_node(graph, name, op, *inputs))
    copy.type = ir.TensorType(dtype)


def _show(graph: ir.Graph, decision: Decision, taps: Taps) -> None:
    node, dtype, flat = decision.node, decision.dtype, np.array([-1], np.int64)
    if taps.logits and (logits := decision.from_logits[-1].inputs[0]):
        _tap(graph, taps.logits, dtype, "Reshape", logits, flat)
    if taps.threshold and decision.threshold and decision.form == THRESHOLD:
        # Either side may have been broadcast beforehand.
        shape = append_node(graph, f"{taps.scores}.shape", "Shape", node.outputs[0])
        _tap(graph, taps.scores, dtype, "Expand", decision.scores, shape)
        _tap(graph, taps.threshold, dtype, "Expand", decision.threshold, shape)
        return
    _tap(graph, taps.scores, dtype, "Identity", decision.scores)
    if taps.threshold and taps.cap:
        (boxes, overlap, box_format), whole = taps.boxes, ir.DataType.INT64
        _tap(graph, boxes, dtype, "Identity", *filter(None, node.inputs[:1]))
        centred = np.array(attribute(node, "center_point_box", 0), np.int64)
        for name, own, value in (
            (taps.cap, whole, operand(node, 2) or np.array(0, np.int64)),
            (overlap, dtype, operand(node, 3) or np.array(0, np.float32)),
            (taps.threshold, dtype, operand(node, 4) or np.array(-np.inf, np.float32)),
            (box_format, whole, centred),
        ):
            _tap(graph, name, own, "Reshape", value, flat)


class _Steering:
    """Replaces the scores of one decision by a pattern that is the same in both models."""

    def __init__(
        self, graph: ir.Graph, decision: Decision, number: int, turn: ir.Value | Array
    ) -> None:
        self._graph, self._decision, self._number, self._turn = graph, decision, number, turn
        self._count = 0

    def apply(self, for_all_readers: bool) -> None:
        decision, node = self._decision, self._decision.node
        scores = node.inputs[decision.slot]  # An earlier pattern may be there already.
        assert scores is not None
        readers = [(node, decision.slot)]
        if for_all_readers:
            readers = [
                (reader, slot) for reader, slot in scores.uses() if reader in decision.readers
            ]
        pattern = self._pattern(scores)
        if decision.form == THRESHOLD or decision.form in GUARDS:
            values = self._around_threshold(for_all_readers) if decision.threshold else []
            values = values or [self._float(each) for each in GUARDS[decision.form]]
            # Real scores might tie. What another threshold on them has put there is kept.
            if decision.threshold and scores is decision.scores:
                values.append(values[0])
            steered = scores
            for quarter, value in reversed(list(enumerate(values, 1))):
                is_before = self._op("Less", pattern, np.array(quarter / TURNS, np.float32))
                steered = self._op("Where", is_before, value, steered)
        else:
            steered = self._op("Cast", self._with_ties(pattern), to=int(decision.dtype))
        for reader, slot in readers:
            reader.replace_input_with(slot, steered)
        if node.op_type == "TopK":
            self._keep_real_values(scores)

    def _around_threshold(self, hits_it: bool) -> list[ir.Value | Array]:
        """Below, at and above it. A decision that alone sees its threshold hit would mislead."""
        op, threshold = self._op, self._decision.threshold
        assert threshold is not None
        low, high = (op(each, threshold, keepdims=0) for each in ("ReduceMin", "ReduceMax"))
        step = op("Mul", op("Add", op("Abs", low), op("Abs", high)), self._float(0.125))
        step = op("Where", op("Greater", step, self._float(0)), step, self._float(0.5))
        above = op("Add", high, step)
        return [op("Sub", low, step), high if hits_it else above, above]

    def _with_ties(self, pattern: ir.Value) -> ir.Value:
        """In the last turn all scores of an ArgMax are equal, which shows the one it then takes."""
        if self._decision.form != "ArgMax":
            return pattern
        turns_left = self._op("Sub", np.array(TURNS - 1, np.int64), self._turn)
        return self._op("Min", pattern, self._op("Cast", turns_left, to=int(ir.DataType.FLOAT)))

    def _keep_real_values(self, scores: ir.Value) -> None:
        node = self._decision.node
        old, indices = node.outputs
        indices.name = indices.name or f"{old.name}.indices"
        new = self._op("GatherElements", scores, indices, axis=attribute(node, "axis", -1))
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name, new.type = new.name, old.name, old.type

    def _pattern(self, like: ir.Value) -> ir.Value:
        """Numbers from 0 to 1 in no order. They are made in integers, so no rounding moves them."""
        op, whole = self._op, partial(np.array, dtype=np.int64)
        places = op("Range", whole(0), op("Size", like), whole(1))
        value = op("Mul", op("Add", places, whole(self._number + 1)), whole(_STRIDE))
        value = op("Add", value, op("Mul", self._turn, whole(_PRIME // TURNS)))
        value = op("Cast", op("Mod", value, whole(_PRIME)), to=int(ir.DataType.FLOAT))
        return op("Reshape", op("Div", value, np.array(_PRIME, np.float32)), op("Shape", like))

    def _float(self, number: float) -> Array:
        return np.array(number, self._decision.dtype.numpy())

    def _op(self, op_type: str, *inputs: ir.Value | Array, **attributes: int) -> ir.Value:
        self._count += 1
        name = f"onnxfuse.open.{self._number}.{self._count}"
        return append_node(self._graph, name, op_type, *inputs, **attributes)
