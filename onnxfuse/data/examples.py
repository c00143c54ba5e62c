"""The user's unit: a line, a photo or a row, however they were batched."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.run.values import Array
from onnxfuse.signature.batch import BatchAxes
from onnxfuse.signature.signature import Signature

JUDGED_EVERY = 3
# With this many batches they are shared out whole, so that they run as the user's do.
_MANY_BATCHES = 9


@dataclass(frozen=True)
class Examples:
    """Some rows of some cases. Without a batch, each case is one example."""

    rows: Mapping[Case, Array]
    batch: BatchAxes | None

    @classmethod
    def of(cls, cases: Iterable[Case], batch: BatchAxes | None) -> Examples:
        def count(case: Case) -> int:
            return (len(case.origins) or batch.size(case.feed)) if batch else 1

        return cls({case: np.arange(count(case)) for case in cases}, batch)

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def __or__(self, other: Examples) -> Examples:
        shared = self.rows.keys() & other.rows.keys()
        joined = {case: np.union1d(self.rows[case], other.rows[case]) for case in shared}
        return replace(self, rows={**self.rows, **other.rows, **joined})

    @property
    def cases(self) -> list[Case]:
        return list(self.rows)

    @cached_property
    def are_real(self) -> bool:
        """Whether they are all the user's, and none is invented."""
        return all(case.is_given for case in self.rows)

    def origin(self, case: Case, row: int) -> str:
        """The file, and the line or the row in it."""
        if self.batch is None or (not case.origins and self.batch.size(case.feed) == 1):
            return case.label
        return case.origins[row] if case.origins else f"{case.label}, row {row}"

    def where(self, keeps: Callable[[Case, Array], Array | bool]) -> Examples:
        """`keeps` tells for some rows of a case which of them stay."""
        kept = {
            c: rows[np.broadcast_to(keeps(c, rows), rows.shape)] for c, rows in self.rows.items()
        }
        return replace(self, rows={case: rows for case, rows in kept.items() if len(rows)})

    def distinct(self, signature: Signature) -> Examples:
        """The first of each, however its copies are padded."""
        seen = set[bytes]()

        def is_new(case: Case, rows: Array) -> Array:
            found = []
            for key in self._digests(case, rows, signature):
                found.append(key not in seen)
                seen.add(key)
            return np.array(found, bool)

        return self.where(is_new)

    def _digests(self, case: Case, rows: Array, signature: Signature) -> Iterator[bytes]:
        axes = {
            n: a for n, a in (self.batch.inputs if self.batch else {}).items() if n in case.feed
        }
        shared = _digest(value for name, value in sorted(case.feed.items()) if name not in axes)
        masks = [real for _, real in signature.real_tokens(case.feed)]
        for row in rows:
            parts = [shared]
            for name, axis in axes.items():
                value = np.moveaxis(case.feed[name], axis, 0)
                real = next((each for each in masks if each.shape == value.shape[:2]), None)
                parts.append(value[row] if real is None else value[row, real[row]])
            yield _digest(parts)

    def by_case(self) -> Iterator[Examples]:
        return (replace(self, rows={case: rows}) for case, rows in self.rows.items())

    def split(self) -> tuple[Examples, Examples]:
        """Two thirds to fit on, and a third to judge by. The last example is among the judged."""
        sizes = np.array([len(rows) for rows in self.rows.values()])
        is_whole = len(sizes) >= _MANY_BATCHES and sizes.max() * _MANY_BATCHES <= 2 * sizes.sum()
        ends = np.cumsum(np.ones_like(sizes) if is_whole else sizes)
        left = dict(zip(self.rows, ends[-1] - ends, strict=True))

        def is_judged(case: Case, rows: Array) -> Array:
            after = left[case] + (0 if is_whole else np.arange(len(rows))[::-1])
            return np.asarray(after % JUDGED_EVERY == 0)

        return self.where(lambda case, rows: ~is_judged(case, rows)), self.where(is_judged)

    def batches(self) -> Iterator[Case]:
        """Feeds that hold just these examples, each made as it is asked for."""
        for case, rows in self.rows.items():
            if self.batch is None or len(rows) == self.batch.size(case.feed):
                yield case
            else:
                origins = tuple(self.origin(case, row) for row in rows)
                feed = self.batch.take(case.feed, rows)
                yield Case(case.label, feed, origins=origins, is_given=case.is_given)


def _digest(values: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for value in values:
        is_plain = isinstance(value, np.ndarray) and not value.dtype.hasobject
        digest.update(repr(value.shape).encode() + value.tobytes() if is_plain else _pickled(value))
    return digest.digest()


def _pickled(value: Any) -> bytes:
    return pickle.dumps(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
