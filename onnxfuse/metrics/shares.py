"""How sure a measured share is."""

from __future__ import annotations

import math
from bisect import bisect_left

import numpy as np

from onnxfuse.metrics.metric import Reading, share_of
from onnxfuse.run.values import Array

SURE = 1.645  # standard deviations, for a one-sided confidence of 95%
# However few the examples are, a search may spend this much of a budget.
_LEAST_SPENT = 0.4
# A few examples can look steadier than they are.
_LEAST_DISPERSION = 0.25


def wilson_bound(hits: float, count: float, deviations: float) -> float:
    """The lower end for a negative number of deviations, and otherwise the upper one."""
    share = min(max((hits + math.copysign(0.5, deviations)) / count, 0), 1)
    spread = math.sqrt(share * (1 - share) / count + (deviations / count / 2) ** 2)
    return (share + deviations**2 / count / 2 + deviations * spread) / (1 + deviations**2 / count)


def count_needed(least: float) -> int:
    """With fewer, even a model that always agrees is not sure to keep this share."""
    counts, least = range(1, 10_000), min(least, 0.999)
    return counts[bisect_left(counts, least, key=lambda n: wilson_bound(n, n, -SURE))]


def dispersion_of(losses: Array, counts: Array) -> float:
    """The variance of a share of losses, over that of as many coin flips."""
    share = losses.sum() / counts.sum()
    flips = counts.sum() * share * (1 - share)
    return float(np.square(losses - share * counts).sum() / flips) if flips > 0 else 1.0


def share_reading(
    hits: float,
    count: float,
    likely_misses: float,
    least: float | None,
    wording: str,
    worst: int,
    dispersion: float = 1.0,
) -> Reading:
    """`wording` has the fields {share} and {count}, and {s} for a plural.

    `dispersion` is that of the mean of the counted and the likely misses.
    """
    share, lower = float(min(hits / count, 1)), float(max(wilson_bound(hits, count, -SURE), 0))
    used, strains = 0.0, [0.0, 0.0]
    if least is not None:
        used = share_of(1 - share, 1 - least)
        # A count of misses is partly luck, and an estimate partly wrong.
        loss = (1 - share + likely_misses / count) / 2
        deviation, step = math.sqrt(least * (1 - least) / count), 0.5 / count
        own_error = (deviation + step) * math.sqrt(max(dispersion, _LEAST_DISPERSION))
        doubts = SURE * deviation + step, own_error
        strains = [float(loss / (_spendable(least, each) or step)) for each in doubts]
    whole = round(count) or 1
    for field, text in (
        ("share", percent(share)),
        ("count", f"{whole:,}"),
        ("s", "s" * (whole > 1)),
    ):
        wording = wording.replace(f"{{{field}}}", text)
    if least is not None and used <= 1:
        wording += f", at least {percent(lower, 0 if lower < 0.99 else 1)} at 95% confidence"
    return Reading(
        share, wording, worst, used, strains[0], float(count), lower, fitted_strain=strains[1]
    )


def _spendable(least: float, doubt: float) -> float:
    return max(1 - least - doubt, _LEAST_SPENT * (1 - least))


def percent(share: float, digits: int = 1) -> str:
    """Rounded down, since people copy it into their budgets, and 99.96% is not all."""
    return f"{math.floor(round(share * 10 ** (digits + 2), 6)) / 10**digits:g}%"
