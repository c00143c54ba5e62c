"""Sequences that are built and read at known positions."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import fixed, scalar_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import DeclinedError

_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
_ORIGINS = ("SequenceEmpty", "SequenceConstruct", "SplitToSequence")
_KEPT = "sequence_places"
_MAX_ELEMENTS, _MAX_CHECKED = 4096, 32
_SIZES_AS_INPUT_SINCE = 13


@dataclass(frozen=True)
class Elements:
    pieces: list[ir.Value]
    # For each element, its index among the pieces, or the node that inserted it.
    places: list[int | ir.Node]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> ir.Value:
        place = self.places[index]
        return self.pieces[place] if isinstance(place, int) else operands(place)[1]


def _position(node: ir.Node, index: int, count: int, *, default: int = 0) -> int:
    """The position that a node names, among `count` elements or after the last of them."""
    number = default if operand(node, index) is None else scalar_of(node.inputs[index])
    if number is None or not -count <= number < count + (kind(node) == "SequenceInsert"):
        raise DeclinedError("its position is not known to lie in the sequence")
    return int(number) + (count if number < 0 else 0)


def _pieces(split: ir.Node, build: Builder) -> list[ir.Value]:
    facts, x, given = build.facts, operands(split)[0], operand(split, 1)
    axis = attribute(split, "axis", 0) % len(build.shape(x))
    length, step = build.shape(x)[axis], 1 if given is None else scalar_of(given)
    if given is not None and not attribute(split, "keepdims", 1) and not build.shape(given):
        raise DeclinedError("onnxruntime drops the axis here, and the spec keeps it")
    if given is not None and build.shape(given):
        (count,) = fixed(build.shape(given)) or (0,)
        if (sizes := facts.ints(given)) is None and count and facts.opset >= _SIZES_AS_INPUT_SINCE:
            inputs = x, build.cast(given, ir.DataType.INT64)
            return [*build.node("Split", inputs, [ir.AttrInt64("axis", axis)], count).outputs]
    elif isinstance(length, int) and step and 0 < length <= step * _MAX_ELEMENTS:
        sizes = [min(int(step), length - start) for start in range(0, length, int(step))]
    else:
        sizes = None
    if not sizes:
        raise DeclinedError("the number of its pieces is not known")
    keeps_axis = given is not None or attribute(split, "keepdims", 1)
    return [
        each if keeps_axis else build.squeeze(each, axis) for each in build.split(x, axis, sizes)
    ]


def _elements(sequence: ir.Value, build: Builder) -> Elements | None:
    """The list is kept on the last edit, so that a long chain is walked only once."""
    edits: list[ir.Node] = []
    while (edit := made_by(sequence, "SequenceInsert", "SequenceErase")) and _KEPT not in edit.meta:
        edits.append(edit)
        sequence = operands(edit)[0]
    first, places = edit.meta.pop(_KEPT) if edit else (sequence.producer(), None)
    if first is None or kind(first) not in _ORIGINS or not build.workspace.is_alive(first):
        return None
    if kind(first) == "SplitToSequence" and first.graph is not build.graph:
        return None  # A loop would split it again on every turn.
    pieces = _pieces(first, build) if kind(first) == "SplitToSequence" else operands(first)
    places = list(range(len(pieces))) if places is None else places
    for each in reversed(edits):
        if kind(each) == "SequenceInsert":
            places.insert(_position(each, 2, len(places), default=len(places)), each)
        else:
            del places[_position(each, 1, len(places), default=-1)]
    if (last := edits[0] if edits else edit) and len(places) > _MAX_CHECKED:
        last.meta[_KEPT] = first, places
    if edit or len(edits) > _MAX_CHECKED:
        build.incomparable = "its sequence is built by too many nodes to run it again"
    else:
        build.rely_on(first, *edits)
    return Elements(pieces, places)


def _read(reader: ir.Node, elements: Elements, build: Builder) -> ir.Value:
    if kind(reader) == "SequenceAt":
        return elements[_position(reader, 1, len(elements))]
    if kind(reader) == "SequenceLength":
        return build.const(len(elements))
    axis = attribute(reader, "axis")
    parts = (elements[index] for index in range(len(elements)))
    is_stacked = attribute(reader, "new_axis")
    return build.op(
        "Concat", *(build.unsqueeze(x, axis) if is_stacked else x for x in parts), axis=axis
    )


@rule("known-sequence", _READERS)
def known_sequence(node: ir.Node, build: Builder) -> Replacement:
    """A sequence that is built and read at known positions becomes plain tensors."""
    sequence = operands(node)[0]
    if kind(node) == "SequenceAt" and scalar_of(node.inputs[1]) is None:
        return None
    if not (elements := _elements(sequence, build)):
        return None
    # All at once, since each would otherwise list the elements again.
    picks = [
        each
        for each in links.readers(sequence)
        if kind(each) == "SequenceAt" and each.graph is node.graph
        if (at := scalar_of(each.inputs[1])) is not None and -len(elements) <= at < len(elements)
    ]
    return {each.outputs[0]: _read(each, elements, build) for each in (node, *picks)}
