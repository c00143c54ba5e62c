"""Finds the axes along which inputs and outputs hold one example after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Array, Feed, Outputs, as_tensor, distance
from onnxfuse.signature.axis_names import names_a_batch, names_a_length
from onnxfuse.signature.inputs import Input

Run = Callable[[Feed], Outputs | Failure]

_TRIED_ROWS = 3
# A quantizer's step, which all rows share, leaves this much of the difference between two rows.
_NOISE = 0.2
_ROUNDING = 1e-4


@dataclass(frozen=True)
class BatchAxes:
    inputs: Mapping[str, int]
    is_fixed: bool
    # An output's axis may hold several items for each example, one example after the other.
    outputs: Mapping[str, int] = field(default_factory=dict)

    def size(self, feed: Feed) -> int:
        return next((np.shape(feed[n])[a] for n, a in self.inputs.items() if n in feed), 1)

    def take(self, feed: Feed, rows: Sequence[int] | Array) -> dict[str, Any]:
        """A feed of these rows. A batch of a fixed size is filled up with them."""
        rows = np.resize(rows, self.size(feed)) if self.is_fixed else rows
        fed = (name for name in self.inputs if name in feed)
        return {**feed, **{name: feed[name].take(rows, self.inputs[name]) for name in fed}}


def possible_batches(inputs: Sequence[Input], feeds: Sequence[Feed]) -> Iterator[BatchAxes]:
    """The likeliest first. Each is a guess, until `find_batch` has tried it."""
    fed = [i for i in inputs if any(isinstance(feed.get(i.name), np.ndarray) for feed in feeds)]

    def sizes(item: Input, axis: int) -> list[int | None]:
        shapes = (np.shape(feed[item.name]) if item.name in feed else () for feed in feeds)
        return [shape[axis] if len(shape) > axis else None for shape in shapes]

    def name(item: Input, axis: int) -> object:
        return (*(item.port.shape or ()), *[None] * (axis + 1))[axis]

    leads = [(i, axis) for axis in (0, 1) for i in fed if all(sizes(i, axis)) and i.port.required]

    def doubt(lead: tuple[Input, int]) -> tuple[bool, bool]:
        """A fixed axis of several rows is less likely the batch than an open one behind it."""
        dim = name(*lead)
        is_open = not isinstance(dim, int) and not (lead[1] and names_a_length(dim))
        return not names_a_batch(dim), not (is_open or (dim, lead[1]) == (1, 0))

    leads.sort(key=doubt)
    seen = []
    for lead, own in leads:
        wanted, axes = sizes(lead, own), dict[str, int]()
        for item in fed:
            fitting = [
                axis
                for axis in sorted(range(3), key=lambda axis: axis != own)
                if any(found := sizes(item, axis))
                and all(a in (b, None) for a, b in zip(found, wanted, strict=True))
            ]
            fitting.sort(key=lambda axis: name(item, axis) != name(lead, own))
            axes |= {item.name: fitting[0]} if fitting else {}
        if axes not in seen:
            seen.append(axes)
            yield BatchAxes(
                axes, any(isinstance(name(i, axes[i.name]), int) for i in fed if i.name in axes)
            )


def find_batch(
    inputs: Sequence[Input], runs: Sequence[tuple[Feed, Outputs]], run: Run
) -> BatchAxes | None:
    """Rows are examples if their results follow them to other places in the batch."""
    feeds = [feed for feed, _ in runs]
    for number, batch in enumerate(possible_batches(inputs, feeds)):
        several = [each for each in runs if batch.size(each[0]) > 1]
        if number > 2 or (not several and not number and set(batch.inputs.values()) == {0}):
            break  # Each input is one example.
        if several and (found := _following(batch, *several[0], run)):
            return replace(batch, outputs=found)
    return None


def _following(batch: BatchAxes, feed: Feed, whole: Outputs, run: Run) -> dict[str, int]:
    size = batch.size(feed)
    rows = np.arange(size) if batch.is_fixed else _spread(size)
    before = whole if len(rows) == size else run(batch.take(feed, rows))
    after = run(batch.take(feed, np.roll(rows, 1)))
    if isinstance(before, Failure) or isinstance(after, Failure):
        return {}
    found, alike = dict[str, int](), dict[str, int]()
    for name in whole:
        full, old, new = (as_tensor(each[name]) for each in (whole, before, after))
        for axis, length in enumerate(old.shape if old.shape == new.shape else ()):
            items = length // len(rows)
            if items and (length, *full.shape[axis : axis + 1]) == (
                items * len(rows),
                items * size,
            ):
                moved = np.roll(old, items, axis)
                if not (apart := distance(old, moved)):
                    alike.setdefault(name, axis)
                elif distance(moved, new) <= _NOISE * apart:
                    found.setdefault(name, axis)
    # Equal results show nothing, unless their number has followed that of the rows.
    return alike | found if found or len(rows) < size else {}


def _spread(size: int) -> Array:
    return np.linspace(0, size - 1, min(size, _TRIED_ROWS)).astype(int)


def rows_interact(batch: BatchAxes, feed: Feed, run: Run) -> bool:
    """Whether a row's result changes when the other rows become copies of it."""
    rows = np.arange(batch.size(feed)) if batch.is_fixed else _spread(batch.size(feed))
    together = run(batch.take(feed, rows))
    for place in range(2):
        alone = run(batch.take(feed, np.full(len(rows), rows[place])))
        if isinstance(together, Failure) or isinstance(alone, Failure):
            return False
        for name, axis in batch.outputs.items():
            both = [as_tensor(each.get(name)) for each in (together, alone)]
            if both[0].shape == both[1].shape and both[0].size:
                own, other = (np.array_split(each, len(rows), axis)[place] for each in both)
                if distance(own, other) > _ROUNDING * distance(own, np.zeros_like(own)):
                    return True
    return False
