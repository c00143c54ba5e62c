"""Finds where the result of a batch holds each row, from the values alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxfuse.run.values import Array, compare, flatten, is_float

_NOISE = 1e-4  # of the largest value


class LayoutError(Exception):
    """A batch's result is not laid out as its rows' results are."""


def nearly_equal(left: Any, right: Any) -> bool:
    values = flatten(left)
    finite = np.abs(values[np.isfinite(values)]) if is_float(values.dtype) else np.zeros(0)
    return compare(left, right, rtol=0, atol=_NOISE * float(finite.max(initial=0))).passed


def rows_have_moved(before: Array, after: Any, old: int) -> bool:
    if np.shape(after) != before.shape:
        return False
    for axis in (axis for axis, size in enumerate(before.shape) if size and size % old == 0):
        was, now = (np.split(each, old, axis) for each in (before, after))
        if not nearly_equal(was[0], now[0]) and nearly_equal(was[:-1], now[1:]):
            return True
    return False


def stacked_rows(alone: list[Any], rows: list[int], old: int, actual: Any) -> Any:
    """What the runs gave for these rows, in the layout of the batch's own result."""
    first, used = alone[0], [alone[row // old] for row in rows]
    if isinstance(first, list) and isinstance(actual, list):
        if len(first) == old and len(actual) == len(rows) != old:
            return [each[row % old] for each, row in zip(used, rows, strict=True)]
        if all(len(each) == len(actual) for each in alone):
            items = zip(*alone, actual, strict=True)
            return [stacked_rows(list(own), rows, old, whole) for *own, whole in items]
    elif isinstance(first, np.ndarray) and isinstance(actual, np.ndarray):
        layouts = [
            each
            for axis in _possible_axes(first.shape, actual.shape, old)
            for each in _along(used, rows, old, axis)
            if each.shape == actual.shape
        ]
        if layouts:
            return next((each for each in layouts if nearly_equal(each, actual)), layouts[0])
    if all(nearly_equal(first, each) for each in used):
        return first  # It does not depend on the rows.
    shapes = (
        list(np.shape(each)) if isinstance(each, np.ndarray) else "no tensor"
        for each in (actual, first)
    )
    raise LayoutError(
        "is {}, which does not hold a result for each row; alone it is {}".format(*shapes)
    )


def _possible_axes(alone: tuple[int, ...], batch: tuple[int, ...], old: int) -> list[int]:
    """A caller looks for the rows on an axis of the old batch's size, if one comes first."""
    if len(alone) != len(batch) or (
        old == 1 and alone[:1] == batch[:1] == (1,) and 1 not in alone[1:]
    ):
        return []
    return list(range(len(alone)))


def _along(used: list[Array], rows: list[int], old: int, axis: int) -> Iterator[Array]:
    """The axis may hold more than the batch: one row after the other, or their items in turns."""
    others = {each.shape[:axis] + each.shape[axis + 1 :] for each in used}
    if len(others) > 1 or any(each.shape[axis] % old for each in used):
        return
    pairs = list(zip(used, rows, strict=True))
    yield np.concatenate([np.split(each, old, axis)[row % old] for each, row in pairs], axis)
    if len({each.shape for each in used}) == 1 and (size := used[0].shape[axis]) > old:
        turns = [each.take(range(row % old, size, old), axis) for each, row in pairs]
        shape = used[0].shape
        yield np.stack(turns, axis + 1).reshape(
            *shape[:axis], size // old * len(rows), *shape[axis + 1 :]
        )
