"""`--min-order`: whether a score for each example ranks them as before."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnxfuse.metrics.choices import as_logits
from onnxfuse.metrics.metric import Metric, Reading
from onnxfuse.metrics.results import Output, Results
from onnxfuse.metrics.shares import count_needed, dispersion_of, share_reading
from onnxfuse.run.values import Array

_MOST_PARTNERS = 256
_BEST_SHARE, _FEWEST_BEST = 0.1, 16


def order_metrics(output: Output, limit: float) -> Iterator[Metric]:
    """Of two classes, the score is how much the second leads."""
    meaning = output.meaning
    columns = meaning.axes[0] if meaning.kind == "classes" else None
    if output.is_float and meaning.kind in ("score", "thresholds", "classes", "numbers"):
        shapes = {each.table(columns).expected.shape[1:] for each in output.originals}
        if shapes == {(1, 1 if columns is None else 2)}:
            yield Order(output, limit)


class Order(Metric):
    """Users read the best few, so pairs are counted among all and again among the best tenth."""

    name = "order"

    def marks(self, results: Results) -> Array:
        meaning = self.output.meaning
        table = results.table(meaning.axes[0] if meaning.kind == "classes" else None)
        both = [each[:, 0] for each in (table.expected, table.actual)]
        if meaning.kind == "classes":
            both = [np.diff(as_logits(each)) for each in both]
        return np.concatenate(both, axis=1).astype(np.float64)

    def read(self, marks: Array) -> Reading | None:
        everyone = np.flatnonzero(~np.isnan(marks[:, 0]))
        groups = {"{count} examples": everyone}
        if len(everyone) >= 2 * _FEWEST_BEST:
            size = max(int(_BEST_SHARE * len(everyone)), _FEWEST_BEST)
            best = np.argsort(-marks[everyone], axis=0, kind="stable")[:size]
            groups["the {count} examples that either model ranks highest"] = everyone[
                np.unique(best)
            ]
        readings = []
        for what, members in groups.items():
            kept, pairs = _kept_pairs(*marks[members].T)
            if pairs.any():
                hits, worst = len(members) * kept.sum() / pairs.sum(), (pairs - kept).argmax()
                figures = hits, len(members), len(members) - hits, self.limit
                wording = f"{{share}} of the pairs among {what} keep their order"
                # Each pair has two members, so an example moves the share by twice its part.
                misses, counts = (each / pairs.mean() for each in (pairs - kept, pairs))
                dispersion = 4 * dispersion_of(misses, counts)
                readings.append(share_reading(*figures, wording, int(members[worst]), dispersion))
        return min(readings, key=lambda each: each.value, default=None)

    def distance(self, results: Results) -> float | None:
        marks = self.marks(results)
        return float(np.nanstd(marks[:, 1] - marks[:, 0])) if len(marks) > 1 else None

    def _distinct(self) -> int:
        scores = np.concatenate([self.marks(each)[:, 0] for each in self.output.originals])
        return len(np.unique(scores[~np.isnan(scores)]))

    @property
    def blindness(self) -> str | None:
        return "has no two scores to put in order" if self._distinct() < 2 else None

    def examples_needed(self, judged: float = 1.0) -> int | None:
        needed = math.ceil(count_needed(self.limit or 0) / judged)
        return needed if self._distinct() < needed else None


def _kept_pairs(want: Array, got: Array) -> tuple[Array, Array]:
    """For each example, how many of its pairs keep their order, and how many have one.

    Among very many, its partners are those that follow it, as the results for one query do.
    """
    kept, pairs = np.zeros((2, len(want)))
    for step in range(1, min(len(want), _MOST_PARTNERS + 1)):
        with np.errstate(invalid="ignore"):
            before, after = (np.sign(each - np.roll(each, -step)) for each in (want, got))
        pairs += np.abs(before) == 1
        kept += (np.abs(before) == 1) & (before == after)
    return kept, pairs
