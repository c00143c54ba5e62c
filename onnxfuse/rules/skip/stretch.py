"""Masks that an exporter has stretched over the queries, computed at their own size."""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.upstream import rebuilt
from onnxfuse.graph.dims import padded
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import ELEMENTWISE, REDUCTIONS, DeclinedError, unhandled_part
from onnxfuse.ops.positions import Axes, operand_axes

_PASSED = REDUCTIONS | LAYOUT
_MAX_NODES = 64

# For each node that a stretched axis goes through: that axis of its result, and of its inputs.
_Route = dict[ir.Node, tuple[int, Axes]]


def unstretched(value: ir.Value, axis: int, build: Builder) -> ir.Value:
    """`value` with one position along `axis` if it is shown to repeat there, and else as it is."""
    route, made = _Route(), dict[ir.Value, ir.Value]()
    shape = build.facts.shape(value) or ()
    if len(shape) < -axis or not _repeats(value, axis + len(shape), route, build):
        return value
    with suppress(DeclinedError):  # The size of another axis may be known only from `value`.
        for node, (own, axes) in route.items():
            inputs = [made[x] if x and i in axes else x for i, x in enumerate(node.inputs)]
            made |= zip(node.outputs, rebuilt(node, inputs, {own: 1}, build), strict=True)
    return made.get(value, value)


def _repeats(value: ir.Value, axis: int, route: _Route, build: Builder) -> bool:
    """Whether Expands alone give the axis its length. Adds their readers to `route`, in order."""
    facts, pending, entered = build.facts, [(value, axis)], _Route()
    while pending:
        current, axis = pending[-1]
        node = current.producer()
        if node is None or node.graph is not build.graph or len(entered) > _MAX_NODES:
            return False
        if node in entered:
            if entered[node][0] != axis:
                return False
            route[node] = entered[node]
            pending.pop()
            continue
        axes = _input_axes(node, axis, facts)
        if axes is None or not (axes or kind(node) == "Expand"):
            return False
        entered[node] = axis, axes
        pending += ((x, axes[i]) for i, x in enumerate(node.inputs) if x and i in axes)
    return True


def _input_axes(node: ir.Node, axis: int, facts: Facts) -> Axes | None:
    if kind(node) in (*ELEMENTWISE, "Expand") and not unhandled_part(node):
        # Inputs that all repeat may as well differ in their lengths.
        inputs = node.inputs[: 1 if kind(node) == "Expand" else None]
        shapes = {index: facts.shape(x) for index, x in enumerate(inputs) if x is not None}
        rank = facts.rank(node.outputs[0])
        if rank is None or None in shapes.values():
            return None
        long = (i for i, own in shapes.items() if padded(own or (), rank)[axis] != 1)
        return {index: axis - rank + len(shapes[index] or ()) for index in long}
    if kind(node) != "Pad":
        return operand_axes(node, axis, facts) if kind(node) in _PASSED else None
    pads = None if unhandled_part(node) or operand(node, 3) else facts.setting(node, "pads", 1)
    return {0: axis} if pads and not any(pads[axis :: len(pads) // 2]) else None


@rule("key-mask", "private.Attention Mul")
def key_mask(node: ir.Node, build: Builder) -> Replacement:
    """A mask that is the same for every query is computed once for each key."""
    if not build.target.is_tuned_for_cpu or attribute(node, "whole"):
        return None
    inputs = operands(node)
    if kind(node) == "Mul":
        # This factor clears the result of a row that is hidden whole.
        inputs.sort(key=lambda each: not made_by(each, "private.Attention"))
        if not made_by(inputs[0], "private.Attention"):
            return None
        rows = (padded(build.shape(each), 2)[-2] for each in (inputs[0], node.outputs[0]))
        if len(set(rows)) > 1:
            return None
    elif len(inputs) < 4:
        return None
    mask = unstretched(inputs[-1], -2, build)
    return None if mask is inputs[-1] else build.copy(node, [*inputs[:-1], mask]).outputs[0]
