"""Splits an output whose columns are on different scales, as boxes and their scores are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxfuse.run.values import MASKED_BELOW, Array, flatten, is_float, scale_of
from onnxfuse.signature.precision import Segment

FAR_BELOW = 16  # how much smaller than the largest slice a part is, at least
LEAST_GAP, WIDEST_SPAN = 4, 1000  # between two parts, and within one
MOST_PARTS = 4
SAMPLED_CASES, SAMPLED_ELEMENTS = 4, 1 << 19
SMALLEST_SHARE = 1 / 16  # of an axis, for a part to count against an error budget


@dataclass(frozen=True)
class Part:
    """Some slices along one axis of an output, or some items of a sequence."""

    indices: tuple[int, ...] = ()  # none for the whole
    axis: int | None = None
    size: int = 0  # of the axis or the sequence
    narrowest: str | None = None  # where it differs from the output's

    def fits(self, value: Any) -> bool:
        if self.axis is None:
            return not self.indices or (isinstance(value, list) and len(value) == self.size)
        return isinstance(value, np.ndarray) and bool(value.shape[self.axis :][:1] == (self.size,))

    def of(self, value: Any) -> Any:
        if not self.indices or not self.fits(value):
            return value
        if self.axis is None:
            return [value[index] for index in self.indices]
        return value.take(self.indices, self.axis)

    def __str__(self) -> str:
        first, last, count = self.indices[0], self.indices[-1], len(self.indices)
        if last - first + 1 == count:
            which = f"index {first}" if count == 1 else f"indices {first} to {last}"
        else:
            which = f"{count} of the {self.size} indices"
        return f"{which} of {'the sequence' if self.axis is None else f'axis {self.axis}'}"


WHOLE = Part()


def find_parts(
    values: Sequence[Any], segments: Sequence[Segment], not_along: Sequence[int] = ()
) -> list[Part]:
    """The parts that the whole's tolerance is too loose for. `values` are one output's results."""
    values = [value for value in values if flatten(value).size][:SAMPLED_CASES]
    if not values or not is_float(flatten(values[0]).dtype):
        return []
    if not not_along and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        items = zip(*values, strict=True)
        levels = np.array([scale_of(list(item)) for item in items])
        samples = min(flatten(item).size for item in values[0]) * len(values)
        return [Part(group, None, len(levels)) for group in _low_groups(levels, samples)]
    if not all(isinstance(value, np.ndarray) and value.ndim == values[0].ndim for value in values):
        return []
    shape = values[0].shape
    parts = [
        Part(tuple(each.indices), each.axis % len(shape), shape[each.axis], each.narrowest)
        for each in segments
    ]
    for axis, size in enumerate(shape):
        if (
            size > 1
            and axis not in not_along
            and all(value.shape[axis] == size for value in values)
        ):
            rows = np.concatenate([_sample(value, axis) for value in values], axis=1)
            levels = np.sqrt(np.mean(np.square(rows), axis=1))
            parts += (Part(group, axis, size) for group in _low_groups(levels, rows.shape[1]))
    return parts[: len(segments) + MOST_PARTS]


def budgeted_parts(parts: Sequence[Part], values: Sequence[Any]) -> list[Part]:
    """A budget is about what an output is used for: all probabilities count as one part."""

    def is_unit(part: Part) -> bool:
        arrays = (flatten(part.of(value)) for value in values)
        return all(((array >= 0) & (array <= 1)).all() for array in arrays)

    if not parts or is_unit(WHOLE):
        return []
    merged: dict[object, Part] = {}
    for part in parts:
        key = part.axis if is_unit(part) else part
        earlier = merged[key].indices if key in merged else ()
        merged[key] = replace(part, indices=tuple(sorted({*earlier, *part.indices})))
    return [part for part in merged.values() if len(part.indices) >= SMALLEST_SHARE * part.size]


def _sample(value: Array, axis: int) -> Array:
    """One row for each slice, without the numbers that say nothing about its scale."""
    rows = np.moveaxis(value, axis, 0)
    while rows.size > SAMPLED_ELEMENTS and max(rows.shape[1:], default=1) > 4:
        longest = 1 + int(np.argmax(rows.shape[1:]))
        rows = rows[(slice(None),) * longest + (slice(None, None, 3),)]
    wide = rows.reshape(len(rows), -1).astype(np.float64)
    return np.where(np.isfinite(wide) & (wide > MASKED_BELOW) & (wide < 1e150), wide, 0)


def _low_groups(levels: Array, samples: int) -> Iterator[tuple[int, ...]]:
    """A few samples can be small by chance, so they need a wider gap to the next slice."""
    gap = max(LEAST_GAP, 1000 ** (1 / max(samples, 1)))
    order = np.argsort(-levels, kind="stable")[: np.count_nonzero(levels)]
    falling, start = levels[order], 0
    for _ in range(MOST_PARTS + 1):
        if start == len(order):
            return
        rest = falling[start:]
        ends = (rest[1:] * gap < rest[:-1]) | (rest[1:] * max(gap, WIDEST_SPAN) < rest[0])
        end = start + 1 + int(np.argmax(ends)) if ends.any() else len(order)
        if rest[0] * FAR_BELOW <= falling[0]:
            yield tuple(sorted(map(int, order[start:end])))
        start = end
