"""Whether two boxes frame the same thing."""

from __future__ import annotations

import numpy as np

from onnxfuse.run.values import Array

_LEAST_OVERLAP = 0.7
_A_PIXEL = 1e-3  # of the largest coordinate; a tiny box may move by that much


def box_columns(rows: Array) -> slice | None:
    """Four columns are corners if the last two always lie beyond the first two."""
    windows = (slice(start, start + 4) for start in range(min(rows.shape[1] - 3, 4)))
    return next((w for w in windows if (rows[:, w][:, 2:] > rows[:, w][:, :2]).all()), None)


def boxes_agree(want: Array, got: Array) -> Array:
    """For rows that hold corners, or start with a middle and a size. Any others agree."""
    want, got = want.astype(np.float64), got.astype(np.float64)
    if corners := box_columns(want):
        return _agree(want[:, corners], got[:, corners])
    if want.shape[1] >= 4 and (want[:, 2:4] > 0).all():
        return _agree(_corners(want), _corners(got))
    return np.ones(len(want), bool)


def _agree(want: Array, got: Array) -> Array:
    is_in_place = (np.abs(got - want) <= _A_PIXEL * np.abs(want).max(initial=0)).all(axis=1)
    return np.asarray(is_in_place | (_overlap(want, got) >= _LEAST_OVERLAP))


def _corners(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def _overlap(left: Array, right: Array) -> Array:
    """The intersection over the union."""

    def area(low: Array, high: Array) -> Array:
        return np.asarray(np.maximum(high - low, 0).prod(axis=1))

    shared = area(np.maximum(left[:, :2], right[:, :2]), np.minimum(left[:, 2:], right[:, 2:]))
    return np.asarray(shared / (sum(area(b[:, :2], b[:, 2:]) for b in (left, right)) - shared))
