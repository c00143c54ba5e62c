"""A change of a model's batch size, and feeds of the one size made from those of the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.run.values import Array, Feed, compare

MOST_PARTS = 3


@dataclass(frozen=True)
class NewBatch:
    axes: Mapping[str, int]  # by the name of the input
    old: int
    new: int | str

    def joined(self, feeds: Sequence[Feed], rows: Sequence[int] | Array) -> dict[str, Any]:
        """One feed with these rows of the feeds, and with the first one's other inputs."""
        stacked = {
            name: np.concatenate([feed[name] for feed in feeds], axis).take(rows, axis)
            for name, axis in self.axes.items()
            if name in feeds[0]
        }
        return {**feeds[0], **stacked}

    def filled(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Feeds of the old size as feeds of the new, fixed one. Those that are alike share one."""
        assert isinstance(self.new, int)
        groups: list[list[Feed]] = []
        for feed in feeds:
            is_open = groups and len(groups[-1]) * self.old < self.new
            if is_open and self.alike(groups[-1][0], feed):
                groups[-1].append(feed)
            else:
                groups.append([feed])
        return [self.joined(each, np.arange(self.new) % (len(each) * self.old)) for each in groups]

    def alike(self, first: Feed, other: Feed) -> bool:
        """Whether they differ only in the values of their rows."""
        return first.keys() == other.keys() and all(
            np.shape(value) == np.shape(other[name])
            if name in self.axes
            else compare(value, other[name], rtol=0, atol=0).passed
            for name, value in first.items()
        )

    def parts(self, feed: Feed) -> list[Feed]:
        """The rows of a feed in batches of the old size, as far as `MOST_PARTS` of them."""
        sizes = {np.shape(feed[n])[axis] for n, axis in self.axes.items() if n in feed}
        if len(sizes) != 1 or not (size := sizes.pop()):
            return [feed]
        starts = range(0, size, self.old)[:MOST_PARTS]
        return [self.joined([feed], (np.arange(self.old) + start) % size) for start in starts]
