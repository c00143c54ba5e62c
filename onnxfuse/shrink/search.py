"""Finds how much can be narrowed within the budget."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from onnxfuse.errors import ParityError
from onnxfuse.files import stage_model
from onnxfuse.options import Progress
from onnxfuse.shrink.cases import Cases
from onnxfuse.shrink.discontinuities import items_before_jumps
from onnxfuse.shrink.items import Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.probe import Probe
from onnxfuse.verify import Case, Reference

# After this many files over the budget, the estimates are given up and each round narrows half.
GUIDED_ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    selection: Selection
    error: float
    size: int


@dataclass(frozen=True)
class _Step:
    item: Item
    form: Form
    harm: float  # the squared error of the item in this form
    price: float  # the squared error that the step adds, for each unit of gain


class Search:
    def __init__(
        self, mode: Mode, reference: Reference, cases: Cases, budget: float, progress: Progress
    ) -> None:
        self._mode, self._reference, self._cases = mode, reference, cases
        self._budget, self._progress = budget, progress
        self._misses: list[Outcome] = []
        self._barred: set[tuple[Item, Form]] = set()

    def run(self) -> Outcome:
        for selection in self._mode.attempts():
            self._progress(f"Trying every {self._mode.unit} narrow")
            outcome, _ = self._measure(selection, learn=False)
            if outcome.error <= self._budget:
                return outcome
        with ExitStack() as cleanup:
            self._progress(f"Looking for the sensitive {self._mode.unit}s")
            return self._search(Probe(self._mode, self._reference, cleanup))

    def _search(self, probe: Probe) -> Outcome:
        items, unit = self._mode.items, self._mode.unit
        probe.load()
        harm = probe.harm(probe.worst_first(set(items), self._cases.searched), self._progress, unit)
        aim = self._mode.spent_share * self._budget
        steps, allowance, rounds = _steps(harm), aim, 0
        while steps:
            guided = rounds < GUIDED_ROUNDS
            count = self._affordable(probe, steps, allowance) if guided else len(steps) // 2
            count = max(count, 1)  # even if it misses, it is the nearest result
            selection = _selection(steps[:count])
            self._progress(f"Trying {len(selection)} of {len(items)} {unit}s narrow")
            outcome, learnt = self._measure(selection, learn=guided)
            if outcome.error <= self._budget:
                return outcome
            rounds += 1
            if rounds <= GUIDED_ROUNDS:
                probe.load()
            if math.isinf(outcome.error) and (
                safer := self._widened_before_jumps(steps, selection)
            ):
                steps = safer
            elif learnt:
                further = probe.harm([learnt], self._progress, unit)
                harm = {item: max(harm[item], further[item]) for item in items}
                steps = [
                    step for step in _steps(harm) if (step.item, step.form) not in self._barred
                ]
            else:
                # The estimates were too low.
                steps = steps[: count - 1]
                allowance *= max(aim / outcome.error, 0.25)
        raise ParityError(self._nothing_saved())

    def _affordable(self, probe: Probe, steps: Sequence[_Step], allowance: float) -> int:
        """How many of the steps stay within the allowance on every searched input."""
        cases = list(self._cases.searched)

        def exceeds(count: int) -> bool:
            last = {step.item: step for step in steps[:count]}
            switched = {item for item, step in last.items() if step.form is item.forms[-1]}
            # The forms between wide and narrowest have no switch, so their error is estimated.
            rest = math.sqrt(sum(step.harm for item, step in last.items() if item not in switched))
            for case in cases:
                if math.hypot(probe.error(switched, case), rest) > allowance:
                    cases.sort(key=lambda other: other is not case)  # likely to fail next, too
                    return True
            return False

        self._progress("Fitting the budget")
        return bisect_left(range(1, len(steps) + 1), True, key=exceeds)

    def _widened_before_jumps(self, steps: Sequence[_Step], selection: Selection) -> list[_Step]:
        """The steps that are left once the items that can change a shape are one form wider.

        A shape that changes on one input in ten shows in no single item's measurement.
        """
        before_jumps = items_before_jumps(self._mode.model, self._mode.items)
        if before_jumps.isdisjoint(selection) or len(before_jumps) == len(self._mode.items):
            return []
        narrowest = max(
            item.forms.index(selection[item]) for item in before_jumps if item in selection
        )
        self._barred |= {(item, form) for item in before_jumps for form in item.forms[narrowest:]}
        return [step for step in steps if (step.item, step.form) not in self._barred]

    def _measure(self, selection: Selection, *, learn: bool) -> tuple[Outcome, Case | None]:
        """The error of a real file on all inputs, and the held-out one that it failed on."""
        with (
            stage_model(self._mode.build(selection), None) as staged,
            self._mode.as_measured(staged.path) as path,
        ):

            def error_on(cases: Sequence[Case]) -> float:
                return max(self._reference.errors(path, cases).values(), default=0.0)

            outcome = Outcome(selection, error_on(self._cases.all), staged.size)
            if outcome.error <= self._budget:
                return outcome, None
            self._misses.append(outcome)
            if not learn or error_on(self._cases.searched) > self._budget:
                return outcome, None
            return outcome, self._cases.learn(lambda case: error_on([case]) > self._budget)

    def _nothing_saved(self) -> str:
        nearest, unit = min(self._misses, key=lambda each: each.error), self._mode.unit
        head = f"nothing can be narrowed within an error of {self._budget:g}"
        if math.isinf(nearest.error):
            return f"{head}: every choice tried changes an output's shape or its NaN positions"
        return (
            f"{head}; the nearest result, with {len(nearest.selection)} of {len(self._mode.items)} "
            f"{unit}s narrow, has an error of {nearest.error:.3g} at {nearest.size:,} bytes; "
            "raise --max-error"
        )


def _steps(harm: dict[Item, float]) -> list[_Step]:
    """Every move of one item to its next form, the least error for its gain first.

    Independent errors add in squares, so each prefix is near the best selection of its error.
    """
    steps = []
    for item, squared in harm.items():
        gain = noise = price = 0.0
        for form in item.forms:
            price = max(price, squared * (form.noise**2 - noise**2) / (form.gain - gain))
            steps.append(_Step(item, form, squared * form.noise**2, price))
            gain, noise = form.gain, form.noise
    return sorted(steps, key=lambda step: step.price)


def _selection(steps: Sequence[_Step]) -> Selection:
    return {step.item: step.form for step in steps}
