"""A product of one-hot vectors with a table only picks the table's rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.bounds import bounds
from onnxfuse.graph.facts import FLOATS, Array, Facts, array_of, fixed, scalar_of, tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, made_by, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.products import Linear

INT64 = ir.DataType.INT64
_WHERE_SINCE, _NEGATIVE_INDICES_SINCE = 9, 11


@dataclass(frozen=True)
class _OneHot:
    """Along its last axis, 1 where `first` plus the position equals the id, and 0 elsewhere."""

    ids: ir.Value
    nodes: tuple[ir.Node, ...]
    first: int = 0
    # The op OneHot takes ids without the last axis, and counts negative ones from the end.
    is_op: bool = False


@rule("one-hot-product", "MatMul Gemm", role="fusion")
def one_hot_product(node: ir.Node, build: Builder) -> Replacement:
    """A product of one-hot vectors with a table becomes a Gather, with zeros for other ids."""
    linear, facts = Linear.of(node), build.facts
    sizes = fixed(facts.shape(linear.b)) or ()
    if len(sizes) != 2 or 0 in sizes or linear.settings.keys() - {"transB"}:
        return None
    depth, width = sizes[::-1] if linear.transposed_b else sizes
    hot = _one_hot(linear.a, depth, facts)
    if hot is None or tensor_of(hot.ids) is not None:
        return None
    stored = tensor_of(linear.b)
    if stored is None or not np.isfinite(stored.numpy()).all():
        raise DeclinedError("its table may hold NaN or an infinity, which would reach every row")
    dtype = facts.dtype(hot.ids)
    if dtype is None or not dtype.is_integer() or dtype == ir.DataType.UINT64:
        raise DeclinedError("its ids are not integers that int64 holds")
    if facts.opset < _WHERE_SINCE:
        raise DeclinedError(f"ids out of range need opset {_WHERE_SINCE}")

    def with_zeros() -> Array:
        return np.pad(stored.numpy().T if linear.transposed_b else stored.numpy(), [(0, 1), (0, 0)])

    build.rely_on(*hot.nodes)
    build.samples[hot.ids] = _trial_ids(hot.first, depth, dtype)
    rows, is_inside = _rows(hot, depth, build)
    table = build.swap(linear.b) if linear.transposed_b else linear.b
    if is_inside is None:
        y = build.op("Gather", table, rows)
    elif links.use_count(linear.b) == 1:
        longer = build.weight(with_zeros, linear.b, (depth + 1, width))
        y = build.op("Gather", longer, build.op("Where", is_inside, rows, build.const(depth)))
    else:  # A longer copy of a table that others read would store it twice.
        y = build.op("Gather", table, build.op("Where", is_inside, rows, build.const(0)))
        y = build.op("Where", build.unsqueeze(is_inside, -1), y, build.like(0, y))
    return y if linear.bias is None else build.op("Add", y, linear.bias)


def _trial_ids(first: int, depth: int, dtype: ir.DataType) -> tuple[float, ...]:
    near = (-depth - 1, -depth, -1, 0, 1, depth // 2, depth - 1, depth)
    return tuple(first + each for each in near if dtype.min <= first + each <= dtype.max)


def _rows(hot: _OneHot, depth: int, build: Builder) -> tuple[ir.Value, ir.Value | None]:
    """The row that each id picks, and whether it has one, unless all are known to."""
    low, high = bounds(hot.ids, build.facts)
    if hot.is_op and low < 0 and build.facts.opset < _NEGATIVE_INDICES_SINCE:
        raise DeclinedError("runtimes disagree on negative ids in this version of OneHot")
    ids = hot.ids if hot.is_op or not build.shape(hot.ids) else build.squeeze(hot.ids, -1)
    ids, end = build.cast(ids, INT64), hot.first + depth
    rows = build.op("Sub", ids, build.const(hot.first)) if hot.first else ids
    if hot.first <= low and high < end:
        return rows, None
    if hot.is_op:
        is_negative = build.op("Less", ids, build.const(0))
        ids = rows = build.op("Where", is_negative, build.op("Add", ids, build.const(depth)), ids)
    is_above = build.op("Greater", ids, build.const(hot.first - 1))
    return rows, build.op("And", is_above, build.op("Less", ids, build.const(end)))


def _one_hot(value: ir.Value, depth: int, facts: Facts) -> _OneHot | None:
    if (facts.shape(value) or ())[-1:] != (depth,) or (node := value.producer()) is None:
        return None
    found = None
    if made_by(value, "Cast") or (made_by(value, "Where") and _picks_one_or_zero(node, facts)):
        found = _one_hot(operands(node)[0], depth, facts)
    elif made_by(value, "OneHot"):
        levels, last = array_of(node.inputs[2]), len(facts.shape(value) or ()) - 1
        if levels is not None and [*levels] == [0, 1] and attribute(node, "axis", -1) in (-1, last):
            found = _OneHot(operands(node)[0], (), is_op=True)
    elif made_by(value, "Equal"):
        for ids, counter in (operands(node), operands(node)[::-1]):
            own, first = facts.shape(ids), _first_counted(counter, depth, facts)
            if first is not None and own is not None and own[-1:] in ((), (1,)):
                is_widened = len(facts.shape(counter) or ()) > max(len(own), 1)
                found = None if is_widened else _OneHot(ids, (), first)
    return found and replace(found, nodes=(*found.nodes, node))


def _picks_one_or_zero(node: ir.Node, facts: Facts) -> bool:
    condition, *choices = operands(node)
    keeps_shape = facts.shape(condition) == facts.shape(node.outputs[0])
    return keeps_shape and [*map(scalar_of, choices)] == [1, 0]


def _first_counted(value: ir.Value, depth: int, facts: Facts) -> int | None:
    """The first of the consecutive numbers that this holds along its last axis, its only one."""
    sizes = fixed(facts.shape(value))
    if not sizes or sizes[-1] != depth or any(size != 1 for size in sizes[:-1]):
        return None
    while reshape := made_by(value, *RESHAPES):
        value = operands(reshape)[0]
    if counter := made_by(value, "Range"):
        start, step = scalar_of(counter.inputs[0]), scalar_of(counter.inputs[2])
        return int(start) if start is not None and abs(start) < 2**31 and step == 1 else None
    numbers = array_of(value)
    if numbers is None or not (facts.dtype(value) in FLOATS or numbers.dtype.kind in "iu"):
        return None
    first = numbers.ravel()[0].item()
    counts = abs(first) < 2**31 and np.array_equal(numbers.ravel(), int(first) + np.arange(depth))
    return int(first) if counts else None
