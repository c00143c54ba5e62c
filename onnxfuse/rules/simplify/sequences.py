"""Sequences that are built and read at known positions."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import fixed, scalar_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import DeclinedError

_READERS = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
_MAX_ELEMENTS = 4096
_SIZES_AS_INPUT_SINCE = 13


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


def _elements(sequence: ir.Value, build: Builder) -> list[ir.Value] | None:
    edits: list[ir.Node] = []
    while edit := made_by(sequence, "SequenceInsert", "SequenceErase"):
        edits.append(edit)
        sequence = operands(edit)[0]
    first = made_by(sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence")
    if first is None or len(edits) > _MAX_ELEMENTS:
        return None
    if kind(first) == "SplitToSequence" and first.graph is not build.graph:
        return None  # A loop would split it again on every turn.
    elements = _pieces(first, build) if kind(first) == "SplitToSequence" else operands(first)
    for edit in reversed(edits):
        count = len(elements)
        if kind(edit) == "SequenceInsert":
            elements.insert(_position(edit, 2, count, default=count), operands(edit)[1])
        else:
            del elements[_position(edit, 1, count, default=-1)]
    build.rely_on(first, *edits)
    return elements


def _read(reader: ir.Node, elements: list[ir.Value], build: Builder) -> ir.Value:
    if kind(reader) == "SequenceAt":
        return elements[_position(reader, 1, len(elements))]
    if kind(reader) == "SequenceLength":
        return build.const(len(elements))
    axis = attribute(reader, "axis")
    if attribute(reader, "new_axis"):
        elements = [build.unsqueeze(each, axis) for each in elements]
    return build.op("Concat", *elements, axis=axis)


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
