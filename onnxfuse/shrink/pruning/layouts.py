"""Where a group's heads or channels lie in a value, and how each op carries them along."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import Shape, divide, product
from onnxfuse.graph.facts import Array, Facts, array_of
from onnxfuse.graph.movement import RESHAPES, slice_range, slices
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.ops import NORMS, DeclinedError, unhandled_part
from onnxfuse.ops.positions import is_plain_attention, operand_axes
from onnxfuse.ops.windows import crops
from onnxfuse.shrink.integer.channels import is_stored_conv

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
_OTHER_NORMS = ("private.GroupNorm", "GroupNormalization", "LpNormalization", "Softmax")


@dataclass(frozen=True)
class Layout:
    """Along `axis`, each of the units holds `inner` neighbours, and all of that repeats.

    It repeats where one product makes the queries, keys and values, or a gate and what it gates.
    """

    axis: int
    inner: int

    def positions(self, size: int, units: int, kept: Array) -> Array:
        return np.arange(size).reshape(-1, units, self.inner)[:, kept].ravel()


class UnitsTooFineError(DeclinedError):
    """It may work with one of these numbers of units."""

    def __init__(self, message: str, counts: Sequence[object]) -> None:
        super().__init__(message)
        self.counts = [each for each in counts if isinstance(each, int)]


def is_depthwise(node: ir.Node, facts: Facts) -> bool:
    if not is_stored_conv(node):
        return False
    return facts.shape(operands(node)[1])[:2] == (attribute(node, "group", 1), 1)  # type: ignore[index]


def carried(
    node: ir.Node, value: ir.Value, layout: Layout, units: int, facts: Facts
) -> dict[ir.Value, Layout]:
    """The layout of each input and result of `node` that holds the units, given that of one.

    Raises DeclinedError if the node mixes them, or is not known.
    """
    op, x, y = kind(node), operand(node, 0), node.outputs[0]
    shapes = [facts.shape(each) for each in (x, y)]
    if unhandled_part(node, facts.opset) or x is None or shapes[0] is None or shapes[1] is None:
        raise DeclinedError(f"they reach {node.op_type}, which onnxfuse does not know")
    if op in RESHAPES and value in (x, y):
        own, other = (x, y) if value is x else (y, x)
        new = _reshaped(layout, units, *(facts.shape(each) or () for each in (own, other)))
        return {own: layout, other: new}
    if is_plain_attention(node):
        return _by_head(node, value, layout, units, facts)
    if layout.axis == 1 and value in (x, y):
        if op in _POOLS:
            return dict.fromkeys((x, y), layout)
        if op in ("BatchNormalization", "InstanceNormalization") or is_depthwise(node, facts):
            settings = dict.fromkeys(operands(node)[1:], replace(layout, axis=0))
            return settings | dict.fromkeys((x, y), layout)
    if value in (x, y) and _spares_the_axis(node, layout.axis, facts):
        return dict.fromkeys((x, y), layout)
    if _cuts_whole_repeats(node, layout, units, facts):
        return dict.fromkeys((x, *node.outputs), layout)
    for found in _by_position(node, layout, facts):
        if found.get(value) == layout:
            return found
    if op in NORMS or op in _OTHER_NORMS:
        raise DeclinedError("they reach a norm over those channels")
    raise DeclinedError(f"they reach {node.op_type}, which mixes them")


def _spares_the_axis(node: ir.Node, axis: int, facts: Facts) -> bool:
    """Whether it is a Pad or a Resize of other axes, whose settings hold for any width."""
    rank = facts.rank(node.outputs[0]) or 0
    if kind(node) == "Pad" and operand(node, 3) is None:
        pads = facts.setting(node, "pads", 1)
        return pads is not None and pads[axis::rank] == [0, 0]
    if kind(node) != "Resize" or crops(node) or "axes" in node.attributes:
        return False
    scales = array_of(operand(node, 2))
    return scales is not None and scales.size == rank and scales[axis] == 1


def _by_position(node: ir.Node, layout: Layout, facts: Facts) -> Iterator[dict[ir.Value, Layout]]:
    for axis in range(facts.rank(node.outputs[0]) or 0):
        if kind(node) != "Expand" and (axes := operand_axes(node, axis, facts)):
            inputs = {node.inputs[index]: replace(layout, axis=own) for index, own in axes.items()}
            results = dict.fromkeys(node.outputs, replace(layout, axis=axis))
            yield {value: own for value, own in (inputs | results).items() if value is not None}


def _reshaped(layout: Layout, units: int, own: Shape, other: Shape) -> Layout:
    tail = product(own[layout.axis + 1 :]) * layout.inner
    for axis, size in enumerate(other):
        inner = divide(tail, product(other[axis + 1 :]))
        if isinstance(inner, int) and inner and divide(size, inner * units) is not None:
            return Layout(axis, inner)
    raise UnitsTooFineError("a Reshape spreads them over several axes", other)


def _by_head(
    node: ir.Node, value: ir.Value, layout: Layout, units: int, facts: Facts
) -> dict[ir.Value, Layout]:
    """A unit is a head of keys and values, with the queries that share it."""
    found = {}
    for each in (*operands(node), node.outputs[0]):
        shape = facts.shape(each) or ()
        heads, is_mask = shape[-3] if len(shape) > 2 else 1, each is operand(node, 3)
        if is_mask and heads == 1:
            continue
        if len(shape) != 4 and not is_mask:
            raise DeclinedError("its attention has no axis of heads")
        if not isinstance(heads, int) or heads % units:
            raise UnitsTooFineError("its heads share their keys and values", [heads])
        found[each] = Layout(len(shape) - 3, heads // units)
    if found.get(value) != layout:
        raise UnitsTooFineError("attention mixes them", [(facts.shape(value) or (0, 0))[1]])
    return found


def _cuts_whole_repeats(node: ir.Node, layout: Layout, units: int, facts: Facts) -> bool:
    if kind(node) not in ("Split", "Slice"):
        return False
    source, repeat = facts.shape(node.inputs[0]) or (), units * layout.inner
    sizes = [(facts.shape(each) or ())[layout.axis] for each in (node.inputs[0], *node.outputs)]
    if not all(isinstance(size, int) and size and size % repeat == 0 for size in sizes):
        return False
    if kind(node) == "Split":
        return bool(attribute(node, "axis", 0) % len(source) == layout.axis)
    span = sliced_range(node, layout.axis, facts)
    return span is not None and span.step == 1 and span.start % repeat == 0


def sliced_range(node: ir.Node, axis: int, facts: Facts) -> range | None:
    """If the Slice cuts only this axis, and at fixed places."""
    cuts, size = slices(node, facts) or {}, (facts.shape(node.inputs[0]) or ())[axis]
    if list(cuts) != [axis] or not all(isinstance(each, int) for each in (size, *cuts[axis])):
        return None
    return slice_range(size, *cuts[axis])  # type: ignore[arg-type]
