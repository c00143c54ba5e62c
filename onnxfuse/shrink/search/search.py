"""Finds how much can be narrowed within the budget."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import onnx_ir as ir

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
from onnxfuse.shrink.search.probe import MOST_PROBED_WORK, Probe
from onnxfuse.shrink.search.steps import (
    Step,
    bearable,
    cheapest_part,
    coarse_forms,
    gain_of,
    harm_of,
    steps_by_price,
    taken,
)

# After this many files, the estimates are given up and each round narrows half.
GUIDED_ROUNDS = 5
# Once a file is within the budget, another is tried only for this share of all the gain.
_WORTH_A_FILE = 0.03
# The relative error that a budget of another kind is taken for, until a file shows better.
_GUESSED_ERROR = 0.05
_NO_LIMIT = 1e12
_FURTHER_FILES = 3  # while none has passed
# The cheapest steps are also those whose error was most underrated, so a first choice takes half.
# Later ones keep some caution, since creeping up from above costs too many files.
_FIRST_CAUTION, _CAUTION = 0.5, 0.7
# A wary search takes this share of the gain, unless all of it strains the budget very little.
_WARY_GAIN, _WARY_STRAIN = 0.8, 0.25

_Key = frozenset[tuple[Item, Form]]


@dataclass(frozen=True)
class Trial:
    """A real file, and what it gave on all inputs, or on the held-out ones if it was fitted."""

    selection: Selection
    size: int
    measured: Measurement
    passed: bool
    strain: float  # what the next choice is made by; above 1 if it failed
    # If it was fitted: the mean error on the held-out examples, over that on all.
    unseen_excess: float = 1.0

    @property
    def gain(self) -> float:
        return gain_of(self.selection)


class Search:
    """It can run again with another allowance, and measures nothing twice.

    It is wary where a program judges on few examples. The measures that steer are then a poor
    guess, and one changed line is a miss. So it leaves out the steps that add the most error, and
    a later allowance only says how many more.
    """

    def __init__(self, mode: Mode, judges: Judges, progress: Progress) -> None:
        self.mode, self._judges, self._progress = mode, judges, progress
        self._split = judges.split
        self.trials: list[Trial] = []
        self._marked: Marked = []  # of the last trial
        self.is_wary = judges.budget.by_program and mode.may_be_wary and not judges.are_enough
        coarse = ((item, form) for item in mode.items for form in coarse_forms(item))
        self._barred = set(coarse if self.is_wary else ())
        self._first_allowance: float | None = None
        self._scale = judges.scale(1.0)
        self._files: dict[_Key, tuple[int, Marked]] = {}
        self._last_passed: dict[_Key, ir.Model] = {}
        self._probe: Probe | None = None
        self._harm: dict[Item, float] = {}

    def run(self, allowance: float = 1.0) -> Trial:
        first = self._first_allowance = self._first_allowance or allowance
        self.trials = []
        self._scale = self._judges.scale(max(first, allowance) if self.is_wary else allowance)
        for selection in self.mode.attempts():
            self._progress(self.mode.trying(selection))
            trial = self._try(self._allowed(selection))
            is_bold = self.is_wary and (trial.strain > _WARY_STRAIN or allowance < first)
            if trial.passed and not (is_bold or self.mode.is_fitted):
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
        share = _WARY_GAIN * math.sqrt(allowance / first) if self.is_wary else math.inf
        return self._search(self._probe, share) or self._nearest()

    def built(self, selection: Selection) -> ir.Model:
        kept = self._last_passed.pop(frozenset(selection.items()), None)
        return kept or self.mode.build(selection)

    @property
    def room(self) -> float:
        """How many times the budget bears the squared error of all items in their probed forms."""
        total = sum(self._harm.values())
        return self._bearable(self.trials) / total if total else math.inf

    def _search(self, probe: Probe, share: float) -> Trial | None:
        """`share` is the most that it takes of the gain."""
        mode, steps = self.mode, self._steps(share)
        guides, enough = self.trials[-1:], _WORTH_A_FILE * self.trials[-1].gain
        best = guides[0] if guides[0].passed and mode.is_fitted else None
        rounds = 0
        while steps and rounds < mode.most_files + (0 if best else _FURTHER_FILES):
            rounds, guided = rounds + 1, rounds < GUIDED_ROUNDS
            count = self._affordable(steps, guides) if guided else len(steps) // 2
            count = max(count, 1)  # even if it misses, it is the nearest result
            selection = taken(steps[:count])
            if best and (not guided or gain_of(selection) < best.gain + enough):
                break
            self._progress(mode.trying(selection))
            guides.append(trial := self._try(selection))
            if trial.passed:
                best = trial
            elif math.isinf(trial.strain):
                steps = self._widened_before_jumps(steps, selection) or steps[: count // 2]
            elif guided and not best and (learnt := self._learn()):
                further = probe.harm([self._worst_rows(learnt)], self._progress)
                self._harm = {item: max(own, further[item]) for item, own in self._harm.items()}
                steps = self._steps(share)
            else:
                steps = steps[: count - 1]
        return best

    def _affordable(self, steps: Sequence[Step], guides: Sequence[Trial]) -> int:
        """How many of the steps the files so far let expect to pass."""
        totals, limit = list(accumulate(step.harm for step in steps)), self._bearable(guides)
        verdicts = {each.passed for each in guides}
        if self.mode.is_fitted and len(verdicts) > 1:
            # A refit repairs more than the estimates know, and the gain is the steadier guide.
            totals = [gain_of(taken(steps[: count + 1])) for count in range(len(steps))]
            limit = bearable([(each.gain, each.strain) for each in guides], 0, self.mode.own_strain)
        elif self.mode.is_fitted and verdicts == {False}:
            limit *= _CAUTION ** (len(guides) - 1) if guides[1:] else _FIRST_CAUTION
        return bisect_right(totals, limit)

    def _steps(self, share: float) -> Sequence[Step]:
        steps = self._unbarred(steps_by_price(self._harm))
        return cheapest_part(steps, share) if share < 1 else steps

    def _worst_rows(self, examples: Examples) -> Examples:
        """Of one case, as many as can be run some twenty times."""
        ((case, rows),) = examples.rows.items()
        affordable = math.ceil(MOST_PROBED_WORK / (self.mode.work_per_example or 1))
        if affordable >= len(rows):
            return examples
        alone = (replace(examples, rows={case: rows[n : n + 1]}) for n in range(len(rows)))
        order = np.argsort([-self._on(each).strain for each in alone], kind="stable")
        return replace(examples, rows={case: np.sort(rows[order[:affordable]])})

    def _nearest(self) -> Trial:
        """Where only a default is missed, a program may still take the nearest result."""
        if self._judges.budget.by_program and not self.mode.is_fitted:
            selection = min(self.trials, key=lambda each: each.strain).selection
            scale, self._scale = self._scale, lambda term: 1 if term.is_given else _NO_LIMIT
            if (trial := self._try(selection)).passed:
                return replace(trial, measured=Measurement(self._marked, None, scale))
        raise ParityError(self._nothing_saved())

    def _allowed(self, selection: Selection) -> Selection:
        """With each barred form replaced by the narrowest that is not."""

        def options(item: Item) -> list[Form]:
            forms = (*item.forms, selection[item])
            return [each for each in forms if (item, each) not in self._barred]

        return {item: own[-1] for item in selection if (own := options(item))}

    def _unbarred(self, steps: Sequence[Step]) -> list[Step]:
        return [step for step in steps if (step.item, step.form) not in self._barred]

    def _bearable(self, trials: Sequence[Trial]) -> float:
        points = ((harm_of(each.selection, self._harm), each.strain) for each in trials)
        error = self._judges.scorecard.terms.limits.get("max_error", _GUESSED_ERROR)
        return bearable(points, error**2, self.mode.own_strain)

    def _widened_before_jumps(self, steps: Sequence[Step], selection: Selection) -> list[Step]:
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
        model = None
        if (key := frozenset(selection.items())) not in self._files:
            with (
                stage_model(model := self.mode.build(selection), None) as staged,
                self.mode.as_measured(staged.path) as path,
            ):
                self._files[key] = staged.size, self._judges.mark(path)
        size, self._marked = self._files[key]
        everywhere, unseen = self._on(None), self._on(self._split.held_out)
        if self.mode.is_fitted:  # The examples that it was fitted to flatter it.
            passed = everywhere.holds and unseen.holds
            measured = (
                unseen if everywhere.holds else max(unseen, everywhere, key=lambda m: m.strain)
            )
            guide, excess = max(unseen.strain, everywhere.strain), unseen.excess_over(everywhere)
        else:
            passed, measured, excess = everywhere.holds and not unseen.shows_a_miss, everywhere, 1.0
            guide = self._on(self._split.searched).strain if passed else everywhere.strain
        strain = min(guide, 1) if passed else max(guide, 1.1)
        if passed and model:
            self._last_passed = {key: model}
        self.trials.append(Trial(selection, size, measured, passed, strain, excess))
        return self.trials[-1]

    def _on(self, examples: Examples | None) -> Measurement:
        """The last trial, on some of the examples or on all."""
        return Measurement(self._marked, examples, self._scale, is_fitted=self.mode.is_fitted)

    def _learn(self) -> Examples | None:
        """Held-out examples that show an error which the searched ones do not."""
        if self._judges.needs_unseen or not self._on(self._split.searched).holds:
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
