"""The interval that holds every element of a value. Masks and index arithmetic need it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import nonnegative
from onnxfuse.graph.facts import FLOATS, Facts, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, kind, operands

Interval = tuple[float, float]

ANYTHING: Interval = (-math.inf, math.inf)
# Added to any real score, a number below this is left exactly as it is.
ABSORBING = -1e30
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_MAX_DEPTH = 40
_MAX_ELEMENTS = 1 << 20
_EXACT_INTEGERS = 2.0**53
_SELECTING = LAYOUT | {"Identity", "Expand", "Tile", "Slice", "Gather", "GatherND", "Split"}


def lowest(dtype: ir.DataType) -> float:
    """The most negative finite number of a floating type."""
    return float(ml_dtypes.finfo(dtype.numpy()).min)  # type: ignore[no-untyped-call]


def bounds(value: ir.Value, facts: Facts, depth: int = 0) -> Interval:
    """Both ends are included. A value that may hold NaN gets `ANYTHING`."""
    if value not in facts.bounds:
        if depth > _MAX_DEPTH:
            return _within(ANYTHING, facts.dtype(value))
        facts.bounds[value] = _within(_derive(value, facts, depth + 1), facts.dtype(value))
    return facts.bounds[value]


def bounds_given(
    values: Sequence[ir.Value], filled: Mapping[ir.Value, float | Interval], facts: Facts
) -> list[Interval]:
    """The bounds of `values` if each of `filled` held one number, or one interval, throughout."""
    general = facts.bounds
    facts.bounds = {
        v: each if isinstance(each, tuple) else (each, each) for v, each in filled.items()
    }
    try:
        return [bounds(value, facts) for value in values]
    finally:
        facts.bounds = general


def uniform(value: ir.Value, facts: Facts) -> float | None:
    """The number that every element equals, if there is one."""
    low, high = bounds(value, facts)
    return low if low == high else None


def _within(interval: Interval, dtype: ir.DataType | None) -> Interval:
    """The interval after rounding, overflow or wrap-around in `dtype`."""
    low, high = interval
    if dtype in FLOATS and not math.isnan(low) and not math.isnan(high):
        with np.errstate(over="ignore"):
            low, high = np.array(interval).astype(dtype.numpy()).astype(float)
        return float(low), float(high)
    if dtype == ir.DataType.BOOL:
        return interval if 0 <= low <= high <= 1 else (0, 1)
    if dtype is not None and dtype.is_integer():
        limits = float(dtype.min), float(dtype.max)
        exact = low != high or abs(low) < _EXACT_INTEGERS
        return interval if exact and limits[0] <= low <= high <= limits[1] else limits
    return ANYTHING


def _extremes(tensor: ir.TensorProtocol | None) -> Interval:
    if tensor is None:
        return 0, 0
    numeric = tensor.dtype in (*FLOATS, ir.DataType.BOOL) or tensor.dtype.is_integer()
    if not numeric or not 0 < tensor.size <= _MAX_ELEMENTS:
        return ANYTHING
    array = tensor.numpy()
    return float(array.min()), float(array.max())


def _derive(value: ir.Value, facts: Facts, depth: int) -> Interval:
    node, dims = value.producer(), facts.dims(value)
    if tensor_of(value) is not None:
        return _extremes(tensor_of(value))
    if dims and all(map(nonnegative, dims)):
        return 0, 2.0**40
    if node is None:
        return ANYTHING
    op = kind(node)
    if op == "ConstantOfShape":
        return _extremes(attribute(node, "value"))
    if op in _SELECTING or op == "Trilu":
        low, high = bounds(operands(node)[0], facts, depth)
        return (min(low, 0), max(high, 0)) if op == "Trilu" else (low, high)
    if op not in _COMBINING:
        return ANYTHING
    return _combine(op, [bounds(each, facts, depth) for each in operands(node)], facts.dtype(value))


_COMBINING = COMPARISONS | {
    *["Cast", "Where", "Concat", "Not", "And", "Or", "Range", "Neg", "Add", "Sub", "Mul"]
}


def _combine(op: str, parts: list[Interval], dtype: ir.DataType | None) -> Interval:
    (a, b), (c, d) = parts[0], parts[-1]
    if op == "Where" and a == b:
        return parts[1 if a else 2]
    if op in ("Where", "Concat"):
        chosen = parts[1:] if op == "Where" else parts
        return min(low for low, _ in chosen), max(high for _, high in chosen)
    if ANYTHING in parts:
        return ANYTHING
    if op in COMPARISONS:
        return _compare(op, parts[0], parts[1])
    match op:
        case "Cast" if dtype == ir.DataType.BOOL:
            return float(a > 0 or b < 0), float(a != 0 or b != 0)
        case "Cast" if dtype in FLOATS:
            return a, b
        case "Cast":
            return float(np.trunc(a)), float(np.trunc(b))
        case "Not":
            return 1 - b, 1 - a
        case "And":
            return min(a, c), min(b, d)
        case "Or":
            return max(a, c), max(b, d)
        case "Range":
            return min(a, parts[1][0]), max(b, parts[1][1])
        case "Neg":
            return -b, -a
        case "Add":
            corners = [x + y for x in (a, b) for y in (c, d)]
        case "Sub":
            corners = [x - y for x in (a, b) for y in (c, d)]
        case _:
            corners = [x * y for x in (a, b) for y in (c, d)]
            if any(math.isinf(end) for end in (a, b, c, d)):
                return ANYTHING
    return ANYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))


def _compare(op: str, left: Interval, right: Interval) -> Interval:
    (a, b), (c, d) = (right, left) if op.startswith("Greater") else (left, right)
    if op == "Equal":
        return float(a == b == c == d), float(a <= d and c <= b)
    if op.endswith("OrEqual"):
        return float(b <= c), float(a <= d)
    return float(b < c), float(a < d)
