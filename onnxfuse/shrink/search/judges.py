"""The examples and the metrics that every file of a search is held to."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxfuse.metrics.agreement import Agreement
from onnxfuse.metrics.budget import Budget
from onnxfuse.metrics.scorecard import Marks, Scorecard
from onnxfuse.parity.budgeting import WithinBudget
from onnxfuse.parity.reference import Reference
from onnxfuse.shrink.search.split import Split

Marked = Sequence[tuple[Scorecard, Marks]]

_FEWEST_EXAMPLES = 30  # for a limit on the worst of them


class Judges:
    """Raises InputError if the budget has no meaning for the model."""

    def __init__(self, reference: Reference, budget: Budget) -> None:
        self.reference, self.budget, self.split = reference, budget, Split(reference.original)
        self._criterion = WithinBudget(budget, is_searching=True)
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

    def mark(self, path: Path) -> Marked:
        """Nothing, if the file does not run."""
        self._criterion.marked.clear()
        evidence = self.reference.measure(path, self._criterion, self.split.cases)
        return [] if evidence.breakdown else list(self._criterion.marked)
