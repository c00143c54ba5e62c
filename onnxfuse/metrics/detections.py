"""`--min-top1` on the rows that a detector selects."""

from __future__ import annotations

import numpy as np

from onnxfuse.metrics.agreement import Agreement
from onnxfuse.metrics.boxes import boxes_agree
from onnxfuse.metrics.pairing import Pairing
from onnxfuse.metrics.results import Results
from onnxfuse.run.values import Array

_CONFIDENT = 0.25


class Detections(Agreement):
    name, wording = "matched", "{share} of {count} detections have a partner"

    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        if (pairing := results.pairing) is None:  # There are too many to pair.
            return (nothing := np.zeros(results.examples)), nothing, nothing
        counted, near = _are_detections(pairing), pairing.near.copy()
        boxes = (each[pairing.boxes][counted & near] for each in (pairing.expected, pairing.actual))
        near[counted & near] = boxes_agree(*boxes)
        rows = results.batch[1] if results.batch else 1
        count, hits = (
            each.reshape(rows, each.size // rows).sum(axis=1)[: results.examples]
            for each in (counted, counted & near)
        )
        return count, hits, count - hits

    @property
    def blindness(self) -> str | None:
        return None if self._own_counts.any() else "finds nothing"


def _are_detections(pairing: Pairing) -> Array:
    """A list of a fixed length is filled up with one row, or with the best of the unlikely."""
    shape = pairing.near.shape
    if not pairing.near.size:
        return pairing.near
    want, got = (
        np.concatenate([np.reshape(value, (*shape, -1))[..., :8] for value in each.values()], -1)
        for each in (pairing.expected, pairing.actual)
    )
    is_filling = (want == got).all(axis=-1) & (want == want[..., :1]).all(axis=-1)
    is_filling[..., 1:] |= ((want == got) & (want == np.roll(want, 1, axis=-2))).all(axis=-1)[
        ..., 1:
    ]
    rows = tuple(range(len(shape)))
    falls = (np.diff(want, axis=-2) <= 0).all(axis=rows) & (want % 1 > 0).any(axis=rows)
    is_score = falls & ((want >= 0) & (want <= 1)).all(axis=rows) & (shape[-1] > 8)
    if is_score.any() and (want[..., is_score.argmax()] >= _CONFIDENT).any():
        return np.asarray(np.maximum(want, got)[..., is_score.argmax()] >= _CONFIDENT)
    return np.asarray(~is_filling)
