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
from onnxfuse.shrink.brittle import brittle_items
from onnxfuse.shrink.cases import Cases
from onnxfuse.shrink.mode import Form, Item, Mode, Plan
from onnxfuse.shrink.probe import Probe
from onnxfuse.verify import Reference

# The share of the budget that the search spends. The rest is for inputs that it has not seen.
MARGIN = 0.85
# After this many files over the budget, the estimates are given up and each round halves the plan.
GUIDED_ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    plan: Plan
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

    def run(self) -> Outcome:
        for plan in self._mode.attempts():
            self._progress(f"Trying every {self._mode.unit} narrow")
            outcome = self._measure(plan, searching=False)
            if outcome.error <= self._budget:
                return outcome
        with ExitStack() as cleanup:
            self._progress(f"Looking for the sensitive {self._mode.unit}s")
            return self._search(Probe(self._mode, self._reference.runner, cleanup))

    def _search(self, probe: Probe) -> Outcome:
        probe.load()
        ranked = probe.worst_first(set(self._mode.items), self._cases.searched)
        steps = _steps(probe.harm(ranked, self._progress, self._mode.unit))
        allowance, rounds = MARGIN * self._budget, 0
        while steps:
            if rounds and rounds < GUIDED_ROUNDS:
                probe.load()
            count = self._affordable(probe, steps, allowance) if rounds < GUIDED_ROUNDS else 0
            count = count or (math.ceil(len(steps) / 2) if rounds >= GUIDED_ROUNDS else 1)
            plan = _plan(steps[:count])
            self._progress(
                f"Trying {len(plan)} of {len(self._mode.items)} {self._mode.unit}s narrow"
            )
            seen = len(self._cases.searched)
            outcome = self._measure(plan, searching=True)
            if outcome.error <= self._budget:
                return outcome
            rounds += 1
            if math.isinf(outcome.error) and (safer := self._without_brittle(steps, plan)):
                steps = safer
                continue
            steps = steps[: count - 1]
            # A new input explains the miss by itself; otherwise the estimates were too low.
            if len(self._cases.searched) == seen:
                allowance *= max(MARGIN * self._budget / outcome.error, 0.25)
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

    def _without_brittle(self, steps: Sequence[_Step], plan: Plan) -> list[_Step]:
        """A shape that changes on one input in ten shows in no single item's measurement."""
        brittle = brittle_items(self._mode.model, self._mode.items)
        taken = [plan[item] for item in brittle if item in plan]
        if not taken or len(brittle) == len(self._mode.items):
            return []
        gentlest = {item for item in brittle if item in plan and plan[item] is not item.forms[0]}
        return [
            step
            for step in steps
            if step.item not in brittle or (gentlest and step.form is not step.item.forms[-1])
        ]

    def _measure(self, plan: Plan, *, searching: bool) -> Outcome:
        """The error of a real file, on all inputs."""
        with (
            stage_model(self._mode.build(plan), None) as staged,
            self._mode.as_measured(staged.path) as path,
        ):
            error = max(self._reference.errors(path, self._cases.all).values(), default=0.0)
            if searching and error > self._budget:
                self._cases.learn(
                    lambda case: max(self._reference.errors(path, [case]).values()) > self._budget
                )
            outcome = Outcome(plan, error, staged.size)
        if error > self._budget:
            self._misses.append(outcome)
        return outcome

    def _nothing_saved(self) -> str:
        nearest, unit = min(self._misses, key=lambda each: each.error), self._mode.unit
        head = f"nothing can be narrowed within an error of {self._budget:g}"
        if math.isinf(nearest.error):
            return f"{head}: every choice changes an output's shape or its NaN positions, or fails to run"
        return (
            f"{head}; the nearest result, with {len(nearest.plan)} of {len(self._mode.items)} "
            f"{unit}s narrow, has an error of {nearest.error:.3g} at {nearest.size:,} bytes; "
            "raise --max-error"
        )


def _steps(harm: dict[Item, float]) -> list[_Step]:
    """Every move of one item to its next form, the least error for its gain first.

    Independent errors add in squares, so each prefix is near the best plan of its error.
    """
    steps = []
    for item, squared in harm.items():
        gain = noise = price = 0.0
        for form in item.forms:
            price = max(price, squared * (form.noise**2 - noise**2) / (form.gain - gain))
            steps.append(_Step(item, form, squared * form.noise**2, price))
            gain, noise = form.gain, form.noise
    return sorted(steps, key=lambda step: step.price)


def _plan(steps: Sequence[_Step]) -> Plan:
    return {step.item: step.form for step in steps}
