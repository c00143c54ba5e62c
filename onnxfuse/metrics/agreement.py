"""What all shares of equal answers have in common, and the guard of a rare answer."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfuse.metrics.metric import Metric, Reading, share_of
from onnxfuse.metrics.results import Output, Results
from onnxfuse.metrics.shares import (
    count_needed,
    dispersion_of,
    percent,
    share_reading,
    wilson_bound,
)
from onnxfuse.run.values import Array

# An answer that is this common is the background, and agreeing on it counts for nothing.
_BACKGROUND = 0.6
MOST_WATCHED, FEWEST_SIGHTINGS = 64, 5
_VERY_SURE = 2.33  # standard deviations, for 99%


def is_background(share: Any, least: float | None) -> Any:
    """A model that always gave this answer must miss any budget."""
    return (share > _BACKGROUND) | (share >= (least or 1) - 1e-9)


class Agreement(Metric):
    name = "top1"
    wording = "{share} of {count} example{s} agree"

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        # In a map, answers lie too near each other to count alone. A usual example counts once.
        self.is_map = False
        self.watched: list[str] = []

    @abstractmethod
    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        """For each example: how many answers count, how many agree, and how many may well not."""

    def kept_of_watched(self, results: Results) -> tuple[Array, Array]:
        """For each example and watched answer: whether a model gives it, and the share kept."""
        raise NotImplementedError

    @cached_property
    def _own_counts(self) -> Array:
        return np.concatenate([self.counts(each)[0] for each in self.output.originals])

    def _weights(self, counts: Array) -> Array:
        own = self._own_counts if self.is_map else np.zeros(0)
        return (
            1 / np.maximum(counts, np.median(own[own > 0])) if own.any() else np.ones(len(counts))
        )

    def marks(self, results: Results) -> Array:
        counts = np.stack(self.counts(results), axis=1).astype(np.float64)
        return np.asarray(counts * self._weights(counts[:, 0])[:, None])

    def read(self, marks: Array) -> Reading | None:
        count, hits, likely = marks.sum(axis=0)
        if not count:
            return None
        worst = int((marks[:, 0] - marks[:, 1]).argmax())
        dispersion = dispersion_of((marks[:, 0] - marks[:, 1] + marks[:, 2]) / 2, marks[:, 0])
        found = share_reading(hits, count, likely, self.limit, self.wording, worst, dispersion)
        if self.limit and found.value == 1 and self.blindness:
            return replace(found, wording=f"as the original, it {self.blindness}", lower_bound=None)
        return found

    def examples_needed(self, judged: float = 1.0) -> int | None:
        own, needed = self._own_counts, count_needed(self.limit or 0) / judged
        count = float(np.dot(own, self._weights(own)))
        return math.ceil(needed * len(own) / max(count, 1)) if count < needed else None


class EachAnswer(Metric):
    """A rare class can vanish within a budget on all examples. None may surely lose twice it."""

    name, is_guard = "least_kept", True

    def __init__(self, agreement: Agreement) -> None:
        least = agreement.limit or 0
        super().__init__(agreement.output, max(2 * least - 1, least / 2))
        self._agreement = agreement

    def marks(self, results: Results) -> Array:
        is_there, kept = self._agreement.kept_of_watched(results)
        return np.concatenate([is_there, is_there * kept], axis=1, dtype=np.float32)

    def read(self, marks: Array) -> Reading | None:
        there, kept = np.split(marks, 2, axis=1)
        counts, hits = there.sum(axis=0, dtype=float), kept.sum(axis=0, dtype=float)
        seen = np.flatnonzero(counts >= FEWEST_SIGHTINGS)
        bounds = {n: wilson_bound(float(hits[n]), float(counts[n]), _VERY_SURE) for n in seen}
        if not bounds:
            return None
        number = min(bounds, key=bounds.__getitem__)
        share, label = float(hits[number] / counts[number]), self._agreement.watched[number]
        having = f"the {round(counts[number]):,} examples that have it"
        wording = f"{label} agrees in only {percent(share)} of {having}"
        used = share_of(1 - bounds[number], 1 - (self.limit or 0))
        return Reading(share, wording, int((there - kept)[:, number].argmax()), used, used)
