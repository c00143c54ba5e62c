"""How a node does its work on operands whose axes are in another order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.graph.facts import Facts, fixed
from onnxfuse.graph.nodes import attribute, kind, operand
from onnxfuse.graph.schemas import schema_at
from onnxfuse.ops.definition import OPS, Op, Trait, unhandled_part

# Before this opset, a Softmax works on all axes from its own on.
_SINGLE_AXIS_SINCE = 13


@dataclass
class Reordered:
    """What changes in a node once axis i of each operand is what axis `order[i]` was."""

    operands: range = range(1)
    attributes: dict[str, object] = field(default_factory=dict)
    # By the index of an input: the axes that it now names, or which of its elements it now lists.
    named: dict[int, list[int]] = field(default_factory=dict)
    listed: dict[int, list[int]] = field(default_factory=dict)
    # The axes of the operands that the result lacks.
    dropped: Sequence[int] = ()


def reordered(node: ir.Node, order: Sequence[int], facts: Facts) -> Reordered | None:
    """None if the op, or this node of it, has no such form."""
    op = OPS.get(kind(node))
    if op is None or not node.inputs or unhandled_part(node, facts.opset):
        return None
    if op.traits & Trait.BROADCASTING and not op.traits & Trait.ROW_BIAS:
        found: Reordered | None = Reordered(range(len(node.inputs)))
    elif facts.rank(node.inputs[0]) != len(order):
        return None
    elif op.traits & Trait.UNARY:
        found = Reordered()
    elif op.traits & Trait.REDUCTION:
        found = _reduction(node, order, facts)
    elif op.traits & (Trait.QUANTIZE | Trait.DEQUANTIZE):
        found = _quantization(node, order, facts)
    elif op.traits & Trait.ALONG_AXIS:
        found = _along_axis(node, order, facts)
    else:
        found = _by_axis(node, op, order, facts) if op.traits & Trait.BY_AXIS else None
    if found is None or any(facts.shape(node.inputs[index]) is None for index in found.operands):
        return None
    rank = len(order) - len(found.dropped)
    return found if all(facts.rank(value) == rank for value in node.outputs) else None


def _naming(node: ir.Node, index: int | None, axes: list[int], facts: Facts) -> Reordered:
    """Axes are an attribute in old opsets and an input in new ones."""
    schema = schema_at(node.op_type, facts.opset)
    if index is None or (schema and "axes" in schema.attributes):
        return Reordered(attributes={"axes": axes})
    return Reordered(named={index: axes})


def _reduction(node: ir.Node, order: Sequence[int], facts: Facts) -> Reordered | None:
    if not (reduced := facts.reduced_axes(node)):
        return None
    axes = [axis % len(order) for axis in reduced]
    found = _naming(node, 1, sorted(map(order.index, axes)), facts)
    found.dropped = () if attribute(node, "keepdims", 1) else axes
    return found


def _quantization(node: ir.Node, order: Sequence[int], facts: Facts) -> Reordered | None:
    scales = facts.shape(node.inputs[1])
    if scales is None or len(scales) > 1 or attribute(node, "block_size"):
        return None
    if scales in ((), (1,)):
        return Reordered()
    return Reordered(attributes={"axis": order.index(attribute(node, "axis", 1) % len(order))})


def _along_axis(node: ir.Node, order: Sequence[int], facts: Facts) -> Reordered | None:
    schema = schema_at(node.op_type, facts.opset)
    assert schema is not None
    axis = attribute(node, "axis", schema.attributes["axis"].default_value.i) % len(order)
    if "Softmax" in node.op_type and facts.opset < _SINGLE_AXIS_SINCE:
        return Reordered() if min(order[axis:]) == axis else None
    return Reordered(
        range(len(node.inputs) if node.op_type == "Concat" else 1),
        {"axis": order.index(axis)},
        dropped=() if attribute(node, "keepdims", 1) else [axis],
    )


def _by_axis(node: ir.Node, op: Op, order: Sequence[int], facts: Facts) -> Reordered | None:
    rank = len(order)
    axes = facts.setting(node, "axes", op.axes or len(node.inputs))
    if axes is None:
        return None
    if not axes and not op.per_axis:
        # It takes the first axes, as many as it has settings for.
        starts = attribute(node, "starts")
        (count,) = [len(starts)] if starts else fixed(facts.shape(operand(node, 1))) or (0,)
        axes = list(range(count))
    if axes:
        return _naming(node, op.axes, [order.index(axis % rank) for axis in axes], facts)
    found, picks = Reordered(), [*order, *(rank + axis for axis in order)]
    if pads := attribute(node, "pads"):
        return Reordered(attributes={"pads": [pads[index] for index in picks]})
    for index in (each for each in op.per_axis if operand(node, each) is not None):
        shape = fixed(facts.shape(node.inputs[index]))
        if shape not in ((0,), (rank,), (2 * rank,)):
            return None
        found.listed.update({index: picks[: shape[0]]} if shape and shape[0] else {})
    return found if found.listed else None
