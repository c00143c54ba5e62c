"""Tells scores that are wrong from those that are only spelled otherwise, as logits are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

import numpy as np

from onnxfuse.parity.variants.decisions import Taps
from onnxfuse.run.values import Array, Outputs, compare, scale_of

SAME_ORDER = 0.99  # the share of scores that rise together, for two forms of one score
SAME_MARGINS, SAME_VALUES = 1e-3, 1e-4
SATURATED = 1e-6
NO_CAP = 2**31 - 1
# The scores of one decision: as in the original, in a form with the same boundary, or in another.
Form = Literal["same", "respelled", "unknown"]
Runs = Sequence[tuple[Outputs, Outputs]]  # of the original and the candidate, on each case


def form_of_scores(taps: Taps, runs: Runs, missed: set[str], *, may_be_moved: bool) -> Form:
    """`missed` names the taps that differ. A Transpose may have moved past a renamed threshold."""
    is_movable = may_be_moved and taps.axis is None and not taps.boxes
    permuted = (_is_permuted(own[name], other[name]) for own, other in runs for name in taps.values)
    if is_movable and missed.intersection(taps.values) and all(permuted):
        return "respelled"
    if any(
        np.shape(own[name]) != np.shape(other[name]) for own, other in runs for name in taps.values
    ):
        return "unknown"
    if taps.scores not in missed or missed.intersection(taps.boxes):
        return "same"
    if taps.threshold and _share_a_boundary(taps.scores, taps.threshold, runs):
        return "respelled"
    # Other scores against the same threshold decide otherwise for some input.
    if taps.threshold and any(np.isfinite(own[taps.threshold]).any() for own, _ in runs):
        if taps.threshold not in missed:
            return "same"
        if any(_is_saturated([run[side][taps.scores] for run in runs]) for side in (0, 1)):
            return "unknown"
    is_ordered = (
        all(
            _rise_together(own[taps.scores], sign * other[taps.scores], taps.axis)
            for own, other in runs
        )
        for sign in (1, -1)
    )
    return "unknown" if any(is_ordered) else "same"


def _is_permuted(own: Array, other: Array) -> bool:
    left, right = (np.sort(each, axis=None) for each in (own, other))
    return compare(left, right, rtol=SAME_VALUES, atol=SAME_VALUES * scale_of(own)).passed


def _share_a_boundary(scores: str, threshold: str, runs: Runs) -> bool:
    """Whether both are as far from their thresholds, but for a factor, a power or a Sigmoid."""

    def margins(side: int) -> Iterator[Array]:
        values, limits = (
            np.concatenate([np.ravel(each[part]).astype(np.float64) for each in pairs])
            for pairs in [[np.broadcast_arrays(r[side][scores], r[side][threshold]) for r in runs]]
            for part in (0, 1)
        )
        yield values - limits
        yield np.log(values / limits)
        # Near its ends a Sigmoid has lost its digits.
        clear = np.where((values > 1e-3) & (values < 1 - 1e-3), values, np.nan)
        yield np.log(clear / (1 - clear) * (1 - limits) / limits)

    with np.errstate(all="ignore"):
        for own, other in product(margins(0), margins(1)):
            known = np.isfinite(own) & np.isfinite(other)
            left, right = own[known], other[known]
            if 2 * known.sum() >= known.size and np.unique(left).size > 2 and right.any():
                rest = right - left * (left @ right) / (left @ left)
                if np.linalg.norm(rest) <= SAME_MARGINS * np.linalg.norm(right - right.mean()):
                    return True
    return False


def _is_saturated(scores: Sequence[Array]) -> bool:
    """A Sigmoid gives one number for all that is far from its middle, so no order shows."""
    values = np.concatenate([each.ravel() for each in scores]).astype(np.float64)
    return bool(np.all(np.minimum(np.abs(values), np.abs(1 - values)) < SATURATED))


def _rise_together(left: Array, right: Array, axis: int | None) -> bool:
    order = np.argsort(left, axis=axis)
    own, other = (
        np.take_along_axis(each.astype(np.float64), order, axis) for each in (left, right)
    )
    along = -1 if axis is None else axis
    steps, rises = np.diff(own, axis=along) > 0, np.diff(other, axis=along)
    if not steps.any():
        return True
    return bool(np.mean(rises[steps] >= 0) >= SAME_ORDER and np.any(rises[steps] > 0))


def cap_is_idle(taps: Taps, runs: Runs) -> bool:
    """Neither cap can be reached, since the number of boxes is fixed below both."""
    counts = {np.shape(own[taps.scores])[-1] for own, _ in runs}
    most = counts.pop() if len(counts) == 1 else NO_CAP
    return all(np.all(result[str(taps.cap)] >= most) for run in runs for result in run)
