"""`--precision`: opens the mode, runs the search, and times what came of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.errors import InputError, NothingToNarrowError, ParityError, UnverifiableError
from onnxfuse.files import stage_model
from onnxfuse.ops import DeclinedError
from onnxfuse.options import PRECISIONS, ShrinkOptions
from onnxfuse.parity.budgeting import Budget
from onnxfuse.parity.reference import Reference
from onnxfuse.report.optimization import Shrink
from onnxfuse.run.race import race, winner
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink import auto
from onnxfuse.shrink.budgets import BY_KIND, fitting_budget, given_budget
from onnxfuse.shrink.cases import Cases
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.precisions import BY_NAME, Precision
from onnxfuse.shrink.search import account
from onnxfuse.shrink.search.search import Search, Trial

AUTO, STATIC = "auto", "int8-static"


@dataclass(frozen=True)
class _Result:
    narrowed: Narrowed
    best: Trial
    trials: list[Trial]


def check_request(options: ShrinkOptions) -> Precision:
    """Refuse what can be refused before any work."""
    name = options.precision
    if name not in BY_NAME:
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
    given_budget(options)
    if name in (AUTO, STATIC) and not options.verify:
        raise InputError(f"--precision {name} must run the model, so it cannot take --no-verify")
    if name == STATIC and not (options.inputs or options.expect):
        raise InputError(
            f"--precision {STATIC} fixes the range of each map from real inputs; give some with "
            "--inputs, such as a folder of images"
        )
    return BY_NAME[name]


def narrow(
    model: ir.Model, options: ShrinkOptions, reference: Reference | None, target: Target
) -> Narrowed:
    """Narrow a copy of a finished model as far as the budget allows.

    Without a reference, everything is narrowed that the mode's policy allows.
    """
    try:
        return _narrow(model, options, reference, target)
    except DeclinedError as reason:  # A runtime has the mode's ops, but not in the form it needs.
        raise InputError(
            f"--precision {options.precision} cannot be written, since {reason}"
        ) from reason


def _narrow(
    model: ir.Model, options: ShrinkOptions, reference: Reference | None, target: Target
) -> Narrowed:
    precision = check_request(options)
    budget = given_budget(options) or (precision.max_error and Budget(precision.max_error)) or None
    if reference is not None:
        return _Run(model, options, reference, target, budget).narrowed(precision)
    options.progress(f"Preparing {precision.name}")
    mode = _with_items(precision.open(model, target, None), precision)
    *_, selection = mode.attempts()
    return _built(mode, selection, options, budget or Budget(BY_KIND["max_error"]), None)


class _Run:
    def __init__(
        self,
        model: ir.Model,
        options: ShrinkOptions,
        reference: Reference,
        target: Target,
        budget: Budget | None,
    ) -> None:
        self._model, self._options, self._reference = model, options, reference
        if not reference.cases:
            # Only a check tells why the original does not run.
            with stage_model(model, None) as staged:
                cause = reference.check(staged.path, locate=False).message
            raise UnverifiableError(f"The error could not be measured: {cause}")
        self._cases, self._target = Cases(reference), target
        self._notes: list[str] = []
        if budget is None:
            budget, note = fitting_budget(reference, self._cases)
            self._notes.append(note)
        self._budget = budget

    def narrowed(self, precision: Precision) -> Narrowed:
        if precision.name == AUTO:
            narrowed = self._fastest()
        else:
            result = self._searched(_with_items(self._open(precision), precision))
            # The CPU's speed says nothing of another provider's.
            is_timed = precision.is_for_speed and self._target.on_cpu
            narrowed = self._timed([result]) if is_timed else self._kept([result], 0)
        narrowed.notes[:0] = self._notes
        return narrowed

    def _open(self, precision: Precision) -> Mode:
        self._options.progress(f"Preparing {precision.name}")
        reference, progress = self._reference, self._options.progress
        searched, generates = self._cases.searched, bool(self._cases.generated)
        observer = Observer(reference.runner, searched, reference.masks, progress, generates)
        return precision.open(self._model, self._target, observer)

    def _searched(self, mode: Mode) -> _Result:
        search = Search(mode, self._reference, self._cases, self._budget, self._options.progress)
        best = search.run()
        judges = self._reference, self._cases
        narrowed = _built(mode, best.selection, self._options, self._budget, judges)
        narrowed.record = replace(narrowed.record, error=best.measured.error)
        narrowed.notes += account.held_out_labels(best, self._budget)
        return _Result(narrowed, best, search.trials)

    def _fastest(self) -> Narrowed:
        results = []
        if not self._cases.given and any(node.op_type.count("Conv") for node in self._model.graph):
            self._notes.append("Convolutions stay in float, since they need real --inputs.")
        for mode in auto.mixes(self._open, calibrates=self._cases.given):
            try:
                results += [self._searched(mode)] if mode.items else []
            except (ParityError, DeclinedError) as miss:
                self._notes.append(f"In one mix, {miss}.")
        return self._timed(results)

    def _timed(self, results: list[_Result]) -> Narrowed:
        options, is_auto = self._options, self._options.precision == AUTO
        cases = self._cases
        own = cases.all if cases.invented else self._reference.cases
        usual = auto.middle_case([each for each in own if not each.cache])
        case = cases.generated[-1] if cases.generated else usual
        self._reference.runner.close()  # Its session would stay in memory beside the timed ones.
        models = [self._model, *(each.narrowed.model for each in results)]
        # Only a choice depends on the user's own runtime, which the final check runs anyway.
        options = options if is_auto else replace(options, runtime_pythons=())
        options.progress(f"Timing the result on {case.label}")
        feeds = [(each.label, each.feed) for each in dict.fromkeys([case, usual])]
        laps = race([self._reference.path, *models], options, lambda *_: feeds, auto.PACE)
        # The original only sets the scale. What speeds up a step must not slow down a prompt.
        lap, prompt = laps[0][1:], laps[len(feeds) - 1][1:]
        kept = winner([lap], least_gain=auto.LEAST_GAIN, not_slower_in=[prompt]) if is_auto else 1
        if case is not usual:
            speed = prompt[kept].speedup
            self._notes.append(f"On {usual.label}, the speed is {speed:.2f}x the original's.")
        exact, speedup = lap[0], lap[kept].speedup
        speeds = [(exact.speedup, each.speedup) for each in lap[1:]]
        narrowed = self._kept(results, kept - 1 if kept else None, speeds)
        narrowed.record = replace(
            narrowed.record, speedup=speedup, exact_speedup=exact.speedup, timed_on=case.label
        )
        return narrowed

    def _kept(
        self,
        results: list[_Result],
        kept: int | None,
        speeds: list[tuple[float, float]] | None = None,
    ) -> Narrowed:
        if kept is None:
            note = "Nothing within the budget was clearly faster, so the exact output was kept."
            record = _record(self._options, self._budget, 0, {})
            narrowed = Narrowed(self._model, record, [note], None, (self._reference, self._cases))
        else:
            narrowed = results[kept].narrowed
        steps = [
            step
            for number, each in enumerate(results)
            for step in account.search_steps(
                each.trials, each.best, speeds[number] if speeds else None, kept=number == kept
            )
        ]
        narrowed.record = replace(narrowed.record, steps=steps)
        return narrowed


def _with_items(mode: Mode, precision: Precision) -> Mode:
    if not mode.items:
        raise NothingToNarrowError(
            f"--precision {precision.name} can save nothing: {mode.why_nothing}"
        )
    return mode


def _record(
    options: ShrinkOptions, budget: Budget, count: int, kept_wide: dict[str, str]
) -> Shrink:
    name, limits = options.precision or "", (budget.min_top1, budget.min_cosine)
    return Shrink(name, budget.max_error, math.nan, count, kept_wide, *limits)


def _built(
    mode: Mode,
    selection: Selection,
    options: ShrinkOptions,
    budget: Budget,
    judges: tuple[Reference, Cases] | None,
) -> Narrowed:
    model, cases = mode.build(selection), judges[1] if judges else None
    record = _record(options, budget, len(selection), account.kept_wide(mode, selection))
    notes = [*mode.wide.journal.notes, *mode.notes(selection, model)]
    notes += account.caveats(mode, selection, cases)
    return Narrowed(model, record, notes, budget, judges, mode.as_measured)
