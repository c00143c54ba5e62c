"""The examples and the metrics that every file of a search is held to."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxfuse.data.examples import JUDGED_EVERY
from onnxfuse.metrics.agreement import Agreement
from onnxfuse.metrics.budget import Budget
from onnxfuse.metrics.scorecard import Marks, Scorecard
from onnxfuse.metrics.terms import Term
from onnxfuse.parity.budgeting import WithinBudget
from onnxfuse.parity.reference import Reference
from onnxfuse.shrink.search.measurement import Measurement, Scale
from onnxfuse.shrink.search.split import Split

Marked = Sequence[tuple[Scorecard, Marks]]

_FEWEST_EXAMPLES = 30  # for a limit on the worst of them
# A default on values only guesses what a program can bear, so one is first offered more error.
_BEYOND_A_GUESS = 2.0
_HOPELESS = 3  # times the budget


class Judges:
    """Raises InputError if the budget has no meaning for the model.

    Where a program judges, the defaults do not hold, and only steer the search.
    """

    def __init__(self, reference: Reference, budget: Budget, *, needs_unseen: bool = False) -> None:
        """With `needs_unseen`, a verdict will rest on the held-out examples, which must stay so."""
        self.needs_unseen = needs_unseen
        self.reference, self.budget, self.split = reference, budget, Split(reference.original)
        steering = Budget(budget.limits, defaults="steer") if budget.by_program else budget
        self._criterion = WithinBudget(steering, is_searching=True, is_hopeless=self._is_hopeless)
        self.scorecard = reference.scorecard(self._criterion, self.split.cases)
        self.calibration = self.split.to_calibrate_on(self.scorecard.with_nan())

    @property
    def are_enough(self) -> bool:
        """Whether the examples tell that the budget will hold on others."""
        terms, count = self.scorecard.terms, len(self.scorecard.examples)
        has_share = any(isinstance(each.metric, Agreement) for each in terms if each.budget)
        return not (self.split.invented or terms.needed) and (
            has_share or count >= _FEWEST_EXAMPLES
        )

    def examples_for_a_verdict(self) -> int | None:
        """How many it takes for the held-out ones to judge alone, if these are too few."""
        metrics = (each.metric for each in self.scorecard.terms if each.budget)
        least = _FEWEST_EXAMPLES * JUDGED_EVERY
        needs = [each.examples_needed(1 / JUDGED_EVERY) or 0 for each in metrics]
        is_few = self.split.invented or len(self.split.held_out) < _FEWEST_EXAMPLES
        return max([least, *needs]) if is_few or any(needs) else None

    def scale(self, allowance: float) -> Scale:
        """Only a program allows more than 1, and it loosens no limit that the user gave."""

        def of(term: Term) -> float:
            if term.is_given or not self.budget.by_program:
                return min(allowance, 1)
            return allowance * (_BEYOND_A_GUESS if term.budget == "max_error" else 1)

        return of

    def _is_hopeless(self, card: Scorecard, marks: Marks) -> bool:
        """A program may yet allow more."""
        found = Measurement([(card, marks)], None, self.scale(1.0))
        return not (self.budget.by_program or found.is_broken) and found.misses_by(_HOPELESS)

    def mark(self, path: Path) -> Marked:
        """Nothing, if the file does not run. One that is far off is not run on all examples."""
        self._criterion.marked.clear()
        evidence = self.reference.measure(path, self._criterion, self.split.cases)
        return [] if evidence.breakdown else list(self._criterion.marked)
