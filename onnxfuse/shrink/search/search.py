"""Finds how much can be narrowed within the budget."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from onnxfuse.data.examples import Examples
from onnxfuse.errors import ParityError
from onnxfuse.files import stage_model
from onnxfuse.options import Progress
from onnxfuse.parity.budgeting import as_figure
from onnxfuse.shrink.items import Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.search.discontinuities import items_before_jumps
from onnxfuse.shrink.search.judges import Judges, Marked
from onnxfuse.shrink.search.measurement import Measurement
from onnxfuse.shrink.search.probe import Probe

# After this many files, the estimates are given up and each round narrows half.
GUIDED_ROUNDS = 5
# The strain that the search aims at, so that its next file is likely to stay below 1.
AIM = 0.92
# Once a file is within the budget, another is tried only for this share of all the gain.
_WORTH_A_FILE = 0.03
# The relative error that a budget of another kind is taken for, until a file shows better.
_GUESSED_ERROR = 0.05
_NO_LIMIT = 1e12
# A wary search gives up some of the gain, unless all of it strains the budget this little.
_WARY_GAIN, _WARY_STRAIN = 0.8, 0.25
_MOST_PROBED_WORK = 3e10  # multiplications in one run

Harm = Mapping[Item, float]


@dataclass(frozen=True)
class Trial:
    """A real file, and what it gave on all inputs."""

    selection: Selection
    size: int
    measured: Measurement
    passed: bool
    strain: float  # what the next choice is made by; above 1 if it failed

    @property
    def gain(self) -> float:
        return _gain(self.selection)


@dataclass(frozen=True)
class _Step:
    item: Item
    form: Form
    harm: float  # the squared error that the step adds
    price: float  # the same for each unit of gain


class Search:
    """It can run again with another allowance, and measures nothing twice."""

    def __init__(self, mode: Mode, judges: Judges, progress: Progress) -> None:
        self.mode, self._judges, self._progress = mode, judges, progress
        self._split = judges.split
        self.trials: list[Trial] = []
        self._marked: Marked = []  # of the last trial
        self._barred: set[tuple[Item, Form]] = set()
        # The measures that steer are then a poor guess, and one changed line is a miss.
        self._is_wary = judges.budget.by_program and mode.is_for_speed and not judges.are_enough
        if self._is_wary:
            self._barred = {(item, form) for item in mode.items for form in _coarse_forms(item)}
        self._scale = judges.scale(1.0)
        self._files: dict[frozenset[tuple[Item, Form]], tuple[int, Marked]] = {}
        self._probe: Probe | None = None
        self._harm: dict[Item, float] = {}

    def run(self, allowance: float = 1.0) -> Trial:
        self.trials, self._scale = [], self._judges.scale(allowance)
        for selection in self.mode.attempts():
            self._progress(f"Trying every {self.mode.unit} narrow")
            trial = self._try(self._allowed(selection))
            if trial.passed and not (self._is_wary and trial.strain > _WARY_STRAIN):
                return trial
        if self._probe is None:
            self._progress(f"Looking for the sensitive {self.mode.unit}s")
            worst = trial.measured.worst
            self._probe = Probe(
                self.mode, self._judges.reference, worst.term.metric if worst else None
            )
            cases = sorted(self._judges.calibration.by_case(), key=lambda c: -self._on(c).strain)
            probed = [self._worst_rows(each) for each in cases[: self.mode.probed_cases]]
            self._harm = self._probe.harm(probed, self._progress)
            if self._is_wary:
                self._bar_the_costliest()
        return self._search(self._probe) or self._nearest()

    @property
    def room(self) -> float:
        """How many times the budget bears the squared error of all items in their probed forms."""
        total = sum(self._harm.values())
        return self._bearable(self.trials, self._harm) / total if total else math.inf

    def _search(self, probe: Probe) -> Trial | None:
        items, unit, harm = self.mode.items, self.mode.unit, self._harm
        steps, best = self._unbarred(_steps(harm)), None
        guides, enough = self.trials[-1:], _WORTH_A_FILE * self.trials[-1].gain
        rounds = 0
        while steps:
            rounds, guided = rounds + 1, rounds < GUIDED_ROUNDS
            totals = list(accumulate(step.harm for step in steps))
            count = (
                bisect_right(totals, self._bearable(guides, harm)) if guided else len(steps) // 2
            )
            count = max(count, 1)  # even if it misses, it is the nearest result
            selection = {step.item: step.form for step in steps[:count]}
            if best and (not guided or _gain(selection) < best.gain + enough):
                break
            self._progress(f"Trying {len(selection)} of {len(items)} {unit}s narrow")
            guides.append(trial := self._try(selection))
            if trial.passed:
                best = trial
            elif math.isinf(trial.strain):
                steps = self._widened_before_jumps(steps, selection) or steps[: count // 2]
            elif guided and not best and (learnt := self._learn()):
                further = probe.harm([self._worst_rows(learnt)], self._progress)
                harm |= {item: max(harm[item], further[item]) for item in items}
                steps = self._unbarred(_steps(harm))
            else:
                steps = steps[: count - 1]
        return best

    def _worst_rows(self, examples: Examples) -> Examples:
        """Of one case, as many as can be run some twenty times."""
        ((case, rows),) = examples.rows.items()
        affordable = math.ceil(_MOST_PROBED_WORK / (self.mode.work_per_example or 1))
        if affordable >= len(rows):
            return examples
        alone = (replace(examples, rows={case: rows[n : n + 1]}) for n in range(len(rows)))
        order = np.argsort([-self._on(each).strain for each in alone], kind="stable")
        return replace(examples, rows={case: np.sort(rows[order[:affordable]])})

    def _nearest(self) -> Trial:
        """Where only a default is missed, a program may still take the nearest result."""
        if self._judges.budget.by_program:
            selection = min(self.trials, key=lambda each: each.strain).selection
            scale, self._scale = self._scale, lambda term: 1 if term.is_given else _NO_LIMIT
            if (trial := self._try(selection)).passed:
                return replace(trial, measured=Measurement(self._marked, None, scale))
        raise ParityError(self._nothing_saved())

    def _allowed(self, selection: Selection) -> Selection:
        """With each barred form replaced by the narrowest that is not."""

        def options(item: Item) -> list[Form]:
            return [
                each for each in (*item.forms, selection[item]) if (item, each) not in self._barred
            ]

        return {item: own[-1] for item in selection if (own := options(item))}

    def _bar_the_costliest(self) -> None:
        """A few layers often cause most of the error."""
        steps = self._unbarred(_steps(self._harm))
        least = _WARY_GAIN * _gain({step.item: step.form for step in steps})
        while _gain({step.item: step.form for step in steps[:-1]}) >= least > 0:
            step = steps.pop()
            self._barred.add((step.item, step.form))

    def _unbarred(self, steps: Sequence[_Step]) -> list[_Step]:
        return [step for step in steps if (step.item, step.form) not in self._barred]

    def _bearable(self, trials: Sequence[Trial], harm: Harm) -> float:
        """The harm at which the files so far let expect that the aim is met."""
        points = [
            (sum(harm[item] * form.noise**2 for item, form in each.selection.items()), each.strain)
            for each in trials
        ]
        points = [(total, strain) for total, strain in points if total and 0 < strain < math.inf]
        below = max((point for point in points if point[1] <= 1), default=None)
        above = min((p for p in points if p[1] > 1 and p[0] > (below or (0,))[0]), default=None)
        if below and above:
            along = math.log(AIM / below[1]) / math.log(above[1] / below[1])
            return float(below[0] * (above[0] / below[0]) ** along)
        # Independent errors add in squares.
        error = self._judges.scorecard.terms.limits.get("max_error", _GUESSED_ERROR)
        total, strain = below or above or (error**2, 1)
        return total * (AIM / strain) ** 2

    def _widened_before_jumps(self, steps: Sequence[_Step], selection: Selection) -> list[_Step]:
        """The steps that are left once the items that can change a shape are one form wider.

        A shape that changes on one input in ten shows in no single item's measurement.
        """
        before_jumps = items_before_jumps(self.mode.model, self.mode.items)
        if before_jumps.isdisjoint(selection) or len(before_jumps) == len(self.mode.items):
            return []
        narrowest = max(
            item.forms.index(selection[item]) for item in before_jumps if item in selection
        )
        self._barred |= {(item, form) for item in before_jumps for form in item.forms[narrowest:]}
        return self._unbarred(steps)

    def _try(self, selection: Selection) -> Trial:
        if (key := frozenset(selection.items())) not in self._files:
            with (
                stage_model(self.mode.build(selection), None) as staged,
                self.mode.as_measured(staged.path) as path,
            ):
                self._files[key] = staged.size, self._judges.mark(path)
        size, self._marked = self._files[key]
        everywhere, unseen = self._on(None), self._on(self._split.held_out)
        passed = everywhere.holds and not unseen.shows_a_miss
        strain = (
            min(self._on(self._split.searched).strain, 1) if passed else max(1.1, everywhere.strain)
        )
        self.trials.append(Trial(selection, size, everywhere, passed, strain))
        return self.trials[-1]

    def _on(self, examples: Examples | None) -> Measurement:
        """The last trial, on some of the examples or on all."""
        return Measurement(self._marked, examples, self._scale)

    def _learn(self) -> Examples | None:
        """Held-out examples that show an error which the searched ones do not."""
        if not self._on(self._split.searched).holds:
            return None
        return self._split.learn(lambda own: self._on(own).shows_a_miss)

    def _nothing_saved(self) -> str:
        # The last is held to the user's limits alone, where a program judges.
        trials = self.trials[-1:] if self._judges.budget.by_program else self.trials
        nearest = min(trials, key=lambda each: each.strain)
        found, head = nearest.measured, "nothing can be narrowed within the budget"
        if found.is_broken or found.worst is None:
            flaw = found.flaw
            why = (
                f"{flaw.output} {flaw.problem} on {flaw.case.label}" if flaw else "it does not run"
            )
            return f"{head}: with every choice that was tried, {why}"
        figure = as_figure(found.worst)
        return (
            f"{head}: the nearest result, with {len(nearest.selection)} of {len(self.mode.items)} "
            f"{self.mode.unit}s narrow, {'leaves no margin to' if figure.passed else 'misses'} "
            f"{figure.flag} in {figure.output}, with {figure.wording}, and the worst example is "
            f"{figure.worst}; loosen that budget, or try a wider --precision"
        )


def _coarse_forms(item: Item) -> Sequence[Form]:
    """Those after the first that has half the gain. They add far more error than gain."""
    enough = (n for n, form in enumerate(item.forms, 1) if 2 * form.gain >= item.forms[-1].gain)
    return item.forms[next(enough) :]


def _gain(selection: Selection) -> float:
    return sum(form.gain for form in selection.values())


def _steps(harm: Harm) -> list[_Step]:
    """Every move of one item to its next form, the least error for its gain first.

    Independent errors add in squares, so each prefix is near the best selection of its error.
    """
    steps = []
    for item, squared in harm.items():
        gain = noise = price = 0.0
        for form in item.forms:
            added = squared * max(form.noise**2 - noise**2, 0)
            price = max(price, added / (form.gain - gain))
            steps.append(_Step(item, form, added, price))
            gain, noise = form.gain, form.noise
    return sorted(steps, key=lambda step: step.price)
