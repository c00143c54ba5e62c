"""`--min-top1` on scores that are each read against a threshold, as a detector's are."""

from __future__ import annotations

import numpy as np

from onnxfuse.metrics.agreement import FEWEST_SIGHTINGS, MOST_WATCHED, Agreement, is_background
from onnxfuse.metrics.boxes import boxes_agree
from onnxfuse.metrics.results import Output, Results
from onnxfuse.run.values import Array


class ThresholdDecisions(Agreement):
    """In each column the usual side of the threshold is the background.

    Where the threshold is not known, the counts are the mean over the usual ones. A score that
    passes agrees only if its box does.
    """

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        meaning = output.meaning
        self._axis = meaning.axes[0] if meaning.axes else None
        widths = {each.table(self._axis).expected.shape[2] for each in output.originals}
        self._is_one_column = len(widths) > 1 or self._axis is None
        passing, total = [], 0
        for results in output.originals:
            want, _, real = self._scores(results)
            passing.append([((want > each) & real).sum(axis=1) for each in meaning.thresholds])
            total = total + real.sum(axis=(0, 1))
        by_example = np.concatenate(passing, axis=1)  # [thresholds, examples, columns]
        share = by_example.sum(axis=1) / np.maximum(total, 1)
        self._varies = bool(((share > 0) & (share < 1)).any())
        # For each threshold and column: whether agreeing below it counts, and above it.
        self._counts_below = ~(is_background(1 - share, limit) & self._varies)
        self._counts_above = ~(is_background(share, limit) & self._varies)
        sightings = (by_example[-1] > 0).sum(axis=0)
        common = np.argsort(-sightings, kind="stable")[:MOST_WATCHED]
        self._watched = common[sightings[common] >= FEWEST_SIGHTINGS]
        columns = meaning.columns or range(len(sightings))
        self.watched = [f"column {columns[number]}" for number in self._watched]
        self.is_map = output.position_axes(self._axis) > 1 and not meaning.columns
        at = " and ".join(f"{each:g}" for each in meaning.thresholds)
        boxes = ", with their boxes" if meaning.columns or output.originals[0].boxes else ""
        self.wording = f"{{share}} of {{count}} decision{{s}} at {at} agree{boxes}"
        if self.is_map:
            self.wording = f"{{share}} of the decisions at {at} agree in {{count}} example{{s}}"

    def _scores(self, results: Results) -> tuple[Array, Array, Array]:
        """With which of them count."""
        table, columns = results.table(self._axis), list(self.output.meaning.columns) or slice(None)
        want, got = table.expected[..., columns], table.actual[..., columns]
        real = table.real[..., None] & ~np.isnan(want)
        shape = (len(want), want[:1].size, 1) if self._is_one_column else want.shape
        return want.reshape(shape), got.reshape(shape), real.reshape(shape)

    def _decisions(self, results: Results, threshold: float) -> tuple[Array, Array, Array, Array]:
        """Which pass in the original, in the candidate, and in both; and which count."""
        want, got, real = self._scores(results)
        want, got = (want > threshold) & real, (got > threshold) & real
        both = want & got
        if (found := both.any(axis=2)).any() and (boxes := self._boxes(results)):
            both[found] &= boxes_agree(*(each[found] for each in boxes))[:, None]
        return want, got, both, real

    def _boxes(self, results: Results) -> list[Array]:
        """Those of both models, by example and position."""
        table = results.table(self._axis)
        if columns := self.output.meaning.columns:
            return [np.delete(each, columns, 2) for each in (table.expected, table.actual)]
        if results.boxes is None or self._is_one_column:
            return []
        return [
            each.reshape(-1, table.real.shape[1], 4)[: results.examples] for each in results.boxes
        ]

    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        counts = []
        for number, threshold in enumerate(self.output.meaning.thresholds):
            want, got, both, real = self._decisions(results, threshold)
            misses, neither = ((want | got) & ~both).sum(axis=(1, 2)), real & ~(want | got)
            agree = (both & self._counts_above[number]) | (neither & self._counts_below[number])
            hits = agree.sum(axis=(1, 2))
            counts.append((hits + misses, hits, misses))
        count, hits, misses = np.mean(counts, axis=0)
        return count, hits, misses

    def kept_of_watched(self, results: Results) -> tuple[Array, Array]:
        found = self._decisions(results, self.output.meaning.thresholds[-1])
        want, got, both = (each[..., self._watched] for each in found[:3])
        return np.asarray((want | got).any(axis=1)), both.sum(axis=1) / np.maximum(
            (want | got).sum(axis=1), 1
        )

    @property
    def blindness(self) -> str | None:
        return None if self._varies else "gives every example the same decisions"
