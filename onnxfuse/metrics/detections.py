"""`--min-top1` on the rows that a detector selects."""

from __future__ import annotations

import math

import numpy as np

from onnxfuse.metrics.agreement import Agreement
from onnxfuse.metrics.boxes import box_columns, boxes_agree
from onnxfuse.metrics.error import overall_reading
from onnxfuse.metrics.metric import Metric, Reading
from onnxfuse.metrics.pairing import column_scales, columns_of
from onnxfuse.metrics.results import Output, Results
from onnxfuse.run.values import Array

_CONFIDENT = 0.25
_NEAR = 0.1  # of a column's usual size


class Detections(Agreement):
    """Partners have the same class and box, and scores on the same side of the threshold.

    A list may be filled up with one row, or with the best of the unlikely. Those do not count.
    """

    name, wording = "matched", "{share} of {count} detection{s} keep their class and their box"

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        rows = np.concatenate([np.concatenate(t[0]) for t in map(_tables, output.originals) if t])
        rows = rows[rows.any(axis=1)]
        self._scales = column_scales(rows)
        self._width = np.shape(output.originals[0].expected)[-1]
        is_score = ((rows >= 0) & (rows <= 1)).all(axis=0) & (rows % 1 > 0).any(axis=0)
        is_score[box_columns(rows[:, : self._width]) or slice(4)] = False
        self._score = int(is_score.argmax()) if is_score.any() else None
        self._scales[is_score] = math.inf
        self._threshold = (*output.meaning.thresholds, _CONFIDENT)[0]
        if self._score is not None and not (rows[:, self._score] > self._threshold).any():
            self._threshold = 0.0

    @property
    def needs_its_scores(self) -> bool:
        """Whether they might be read at another threshold."""
        return self._score is not None and not self.output.meaning.thresholds

    def judged(self, results: Results) -> tuple[Array, Array, Array]:
        """By example and row: which count, which of them agree, and both models' scores."""
        if (tables := _tables(results)) is None:  # There are too many to pair.
            nothing = np.zeros((results.examples, 0), bool)
            return nothing, nothing, np.stack([nothing, nothing])
        want, got = tables
        agree = (np.abs(got - want) <= _NEAR * self._scales).all(axis=2)
        if self._score is None:
            scores = np.zeros((2, *agree.shape))
            repeats = (want == np.roll(want, 1, axis=1)).all(axis=2) & (
                np.arange(want.shape[1]) > 0
            )
            counted = ~((want == got).all(axis=2) & (repeats | (np.ptp(want, axis=2) == 0)))
        else:
            scores = np.stack([want[..., self._score], got[..., self._score]])
            counted = (scores > self._threshold).any(axis=0)
            agree &= (scores > self._threshold).all(axis=0)
        agree &= counted
        agree[agree] = boxes_agree(*(each[agree][:, : self._width] for each in (want, got)))
        return counted, agree, scores

    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        count, hits = (each.sum(axis=1) for each in self.judged(results)[:2])
        return count, hits, count - hits

    @property
    def blindness(self) -> str | None:
        return None if self._own_counts.any() else "finds nothing"


class Confidences(Metric):
    """The user's threshold may be another, so the scores of the partners must stay near."""

    name, is_guard = "overall_error", True

    def __init__(self, detections: Detections, limit: float) -> None:
        super().__init__(detections.output, limit)
        self._detections = detections

    def marks(self, results: Results) -> Array:
        _, agree, (want, got) = self._detections.judged(results)
        return np.stack([np.sum(each**2, axis=1, where=agree) for each in (want, got - want)], 1)

    def read(self, marks: Array) -> Reading | None:
        power, missed = marks.sum(axis=0)
        return overall_reading("scores", power, missed, self.limit, int(marks[:, 1].argmax()))


def _tables(results: Results) -> tuple[Array, Array] | None:
    """Both models' rows, as [examples, rows, columns], with the columns of the boxes first."""
    if (pairing := results.pairing) is None:
        return None
    places, batch = pairing.expected[pairing.boxes].shape[:-1], (results.batch or (0, 1))[1]
    names = sorted(pairing.expected, key=lambda name: name != pairing.boxes)
    want, got = (
        columns_of([each[name] for name in names], len(places))
        for each in (pairing.expected, pairing.actual)
    )
    shape = batch, math.prod(places) // batch, want.shape[-1]
    return want.reshape(shape)[: results.examples], got.reshape(shape)[: results.examples]
