"""Joins single examples into the batches that a model takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, groupby, islice

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.run.values import Array
from onnxfuse.signature.inputs import Input

BATCH = 8
# Rows of a few numbers are too quick to run eight at a time.
_LARGE_BATCH, _FEW_NUMBERS = 64, 256


@dataclass(frozen=True, eq=False)
class Example:
    file: str
    # Without the axis of the batch, if the model has one.
    arrays: Mapping[str, Array] = field(default_factory=dict)
    line: int | None = None
    texts: tuple[str, ...] = ()  # one, or a pair

    @property
    def origin(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Tokens:
    """Makes the inputs for the texts of a whole batch, since they are padded to one length."""

    ids: Input
    can_batch: bool
    feed: Callable[[Sequence[Example]], dict[str, Array]]


def batched_cases(
    examples: Iterable[Example], inputs: Sequence[Input], tokens: Tokens | None = None
) -> Iterator[Case]:
    """Neighbours of one shape share a batch. One of a fixed size is filled up with its own."""
    items = {item.name: item for item in inputs}
    for shapes, alike in groupby(examples, lambda e: {n: a.shape for n, a in e.arrays.items()}):
        ranks = {name: len(own) for name in shapes if (own := items[name].shape) is not None}
        unbatched = {name for name, rank in ranks.items() if rank == len(shapes[name])}
        fed = [items[name] for name in shapes if name not in unbatched]
        firsts = [(item.shape or (None,))[0] for item in [*fed, *([tokens.ids] if tokens else [])]]
        fixed = max((size for size in firsts if isinstance(size, int)), default=None)
        is_light = not tokens and sum(map(np.prod, shapes.values())) <= _FEW_NUMBERS
        is_single = unbatched or (tokens and not tokens.can_batch)
        size = fixed or (1 if is_single else _LARGE_BATCH if is_light else BATCH)
        while batch := list(islice(alike, size)):
            rows = list(islice(cycle(batch), fixed or len(batch)))
            feed = tokens.feed(rows) if tokens else {}
            feed |= {name: np.stack([row.arrays[name] for row in rows]) for name in shapes}
            feed |= {name: batch[0].arrays[name] for name in unbatched}
            yield Case(label(batch), feed, origins=tuple(each.origin for each in batch))


def label(batch: Sequence[Example]) -> str:
    first, last = batch[0], batch[-1]
    if first.origin == last.origin:
        return first.origin
    if first.line is None:
        return f"{first.file} and {len(batch) - 1} more"
    return f"{first.file}, lines {first.line} to {last.line}"
