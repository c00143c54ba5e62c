"""How much of its budget a narrowed file uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxfuse.data.examples import Examples
from onnxfuse.metrics.scorecard import Marks, Score, Scorecard
from onnxfuse.metrics.shares import count_needed
from onnxfuse.metrics.terms import Term

_NEGLIGIBLE = 1e-4
# Where no output has numbers: the held-out third's error, if the fitted two had half of it.
_UNKNOWN_EXCESS = 1.5

# How many times its limit a term may use.
Scale = Callable[[Term], float]


class Measurement:
    """On some examples, or else on all. Without marks, the file did not run."""

    def __init__(
        self,
        marked: Sequence[tuple[Scorecard, Marks]],
        among: Examples | None,
        scale: Scale,
        *,
        is_fitted: bool = False,
    ) -> None:
        scores = (score for card, marks in marked for score in card.scores(marks, among))
        self._scores = [_scaled(each, scale(each.term), is_fitted) for each in scores]
        flaws = (flaw for _, marks in marked for flaw in marks.flaws)
        self.flaw = next((each for each in flaws if not among or each.case in among.rows), None)
        self.is_broken = not marked or self.flaw is not None
        held = (each for each in self._scores if each.term.budget)
        self.worst = max(held, key=lambda each: each.reading.strain, default=None)

    def values(self, *metrics: str) -> list[float]:
        return [each.reading.value for each in self._scores if each.term.metric.name in metrics]

    @property
    def error(self) -> float:
        return math.inf if self.is_broken else max(self.values("error"), default=0.0)

    def excess_over(self, other: Measurement) -> float:
        """How many times the other's mean error it has, in the output where that is most."""
        means = {each.term: each.reading.mean for each in other._scores}
        ratios = (
            (own + _NEGLIGIBLE) / (theirs + _NEGLIGIBLE)
            for each in self._scores
            if (own := each.reading.mean) is not None
            if (theirs := means.get(each.term)) is not None
        )
        return max(max(ratios, default=_UNKNOWN_EXCESS), 1.0)

    @property
    def strain(self) -> float:
        """The share of the budget that is used, with its margin, on a scale that grows as noise."""
        return math.inf if self.is_broken else self.worst.reading.strain if self.worst else 0.0

    @property
    def holds(self) -> bool:
        return bool(self.strain <= 1) and all(each.reading.used <= 1 for each in self._scores)

    @property
    def shows_a_miss(self) -> bool:
        return self.is_broken or self.misses_by(1)

    def misses_by(self, factor: float) -> bool:
        """As a part of the examples can show: a share says nothing until it is taken of enough."""
        return any(
            (each.reading.count or math.inf) >= count_needed(each.term.metric.limit or 0)
            for each in self._scores
            if each.reading.used > factor and not each.term.metric.is_guard
        )


def _scaled(score: Score, scale: float, is_fitted: bool) -> Score:
    """Only the strain grows as noise does, so it alone can be scaled."""
    reading = score.reading
    strain = ((is_fitted and reading.fitted_strain) or reading.strain) / scale
    scaled = replace(reading, used=reading.used if scale <= 1 else strain, strain=strain)
    return replace(score, reading=scaled)
