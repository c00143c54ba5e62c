"""The examples and the metrics that every file of a search is held to."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxfuse.metrics.budget import Budget
from onnxfuse.metrics.scorecard import Marks, Scorecard
from onnxfuse.parity.budgeting import WithinBudget
from onnxfuse.parity.reference import Reference
from onnxfuse.shrink.search.split import Split

Marked = Sequence[tuple[Scorecard, Marks]]


class Judges:
    """Raises InputError if the budget has no meaning for the model."""

    def __init__(self, reference: Reference, budget: Budget) -> None:
        self.reference, self.budget, self.split = reference, budget, Split(reference.original)
        self._criterion = WithinBudget(budget, is_searching=True)
        self.scorecard = reference.scorecard(self._criterion, self.split.cases)
        self.calibration = self.split.to_calibrate_on(self.scorecard.with_nan())

    def mark(self, path: Path) -> Marked:
        """Nothing, if the file does not run."""
        self._criterion.marked.clear()
        evidence = self.reference.measure(path, self._criterion, self.split.cases)
        return [] if evidence.breakdown else list(self._criterion.marked)
