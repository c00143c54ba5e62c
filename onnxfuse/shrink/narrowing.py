"""`--precision`: opens the mode, runs the search, and times what came of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfuse.errors import InputError, NothingToNarrowError, ParityError, UnverifiableError
from onnxfuse.files import stage_model
from onnxfuse.metrics.budget import LIMITS, Budget
from onnxfuse.ops import DeclinedError
from onnxfuse.options import PRECISIONS, ShrinkOptions
from onnxfuse.parity.reference import Reference
from onnxfuse.report.optimization import Shrink
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink import auto
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed, Spent
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.precisions import BY_NAME, Precision
from onnxfuse.shrink.search import account
from onnxfuse.shrink.search.judges import Judges
from onnxfuse.shrink.search.search import Search, Trial
from onnxfuse.shrink.speed import Speeds, why_untimed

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
    if options.max_error is not None and not 0 < options.max_error < math.inf:
        raise InputError(f"--max-error must be a number above 0, not {options.max_error:g}")
    Budget.given_in(options)
    if name in (AUTO, STATIC) and not options.verify:
        raise InputError(f"--precision {name} must run the model, so it cannot take --no-verify")
    if name == STATIC and not (options.inputs or options.expect or options.run or options.evaluate):
        raise InputError(
            f"--precision {STATIC} fixes the range of each map from real inputs; give some with "
            "--inputs, such as a folder of images, or with --run"
        )
    return BY_NAME[name]


class Narrower:
    """Narrows copies of a finished model as far as the budget allows.

    Without a reference, everything is narrowed that the mode's policy allows.
    """

    def __init__(
        self,
        model: ir.Model,
        options: ShrinkOptions,
        reference: Reference | None,
        target: Target,
        *,
        by_program: bool = False,
    ) -> None:
        self._model, self._options, self._target = model, options, target
        self._precision = precision = check_request(options)
        budget = Budget.given_in(options) or Budget(default_error=precision.max_error)
        self._budget = replace(budget, defaults="none") if by_program else budget
        self._run = reference and _Run(model, options, reference, target, self._budget)

    def narrowed(self, allowance: float = 1.0) -> Narrowed:
        """`allowance` scales the error that a program is offered. With 0 the model stays exact."""
        try:
            return (
                self._run.narrowed(self._precision, allowance) if self._run else self._unmeasured()
            )
        except DeclinedError as reason:  # A runtime has the mode's ops, but not in that form.
            raise InputError(
                f"--precision {self._precision.name} cannot be written, since {reason}"
            ) from reason

    def _unmeasured(self) -> Narrowed:
        precision, budget = self._precision, self._budget
        self._options.progress(f"Preparing {precision.name}")
        mode = _with_items(precision.open(self._model, self._target, None), precision)
        *_, selection = mode.attempts()
        limits = budget.limits or {"max_error": budget.default_error or LIMITS["max_error"].default}
        return _built(mode, selection, self._options, limits, None)


class _Run:
    def __init__(
        self,
        model: ir.Model,
        options: ShrinkOptions,
        reference: Reference,
        target: Target,
        budget: Budget,
    ) -> None:
        self._model, self._options, self._reference = model, options, reference
        if not reference.cases:
            # Only a check tells why the original does not run.
            with stage_model(model, None) as staged:
                cause = reference.check(staged.path, locate=False).message
            raise UnverifiableError(f"The error could not be measured: {cause}")
        self._judges, self._target = Judges(reference, budget), target
        self._split, self._terms = self._judges.split, self._judges.scorecard.terms
        self._limits = budget.limits if budget.by_program else self._terms.limits
        self._notes: list[str] = []
        # They are kept for a program, which may ask for another allowance.
        self._searches: list[Search] = []

    def narrowed(self, precision: Precision, allowance: float) -> Narrowed:
        by_program = self._judges.budget.by_program
        self._notes = [] if self._split.invented or by_program else [*account.too_few(self._judges)]
        if not allowance:
            narrowed = self._kept([], None)
            narrowed.notes = ["It stays exact, so that the program's budget holds."]
        elif precision.name == AUTO:
            narrowed = self._fastest(allowance)
        else:
            modes = (_with_items(self._open(each), each) for each in [precision])
            results = [self._searched(each, allowance) for each in self._each_search(modes)]
            why_not = why_untimed(self._options) if precision.is_for_speed else None
            is_timed = precision.is_for_speed and not why_not
            self._notes += [why_not] if why_not else []
            narrowed = self._timed(results) if is_timed else self._kept(results, 0)
        narrowed.notes += self._notes
        narrowed.suggestions = [] if by_program else self._terms.suggestions
        return narrowed

    def _each_search(self, modes: Iterable[Mode]) -> Iterator[Search]:
        if self._searches:
            yield from self._searches
            return
        for mode in (each for each in modes if each.items):
            search = Search(mode, self._judges, self._options.progress)
            self._searches += [search] if self._judges.budget.by_program else []
            yield search

    def _open(self, precision: Precision) -> Mode:
        self._options.progress(f"Preparing {precision.name}")
        reference, cases = self._reference, list(self._judges.calibration.batches())
        signature, generates = reference.original.confirmed, bool(self._split.generated)
        observer = Observer(reference.runner, cases, signature, self._options.progress, generates)
        return precision.open(self._model, self._target, observer)

    def _searched(self, search: Search, allowance: float) -> _Result:
        best = search.run(allowance)
        narrowed = _built(search.mode, best.selection, self._options, self._limits, self._judges)
        narrowed.record = replace(narrowed.record, error=best.measured.error)
        narrowed.spent = Spent(
            frozenset(best.selection.items()),
            best.measured.strain * allowance,
            best.gain / max(each.gain for each in search.trials),
        )
        return _Result(narrowed, best, search.trials)

    def _fastest(self, allowance: float) -> Narrowed:
        results = []
        if not self._split.given and any(node.op_type.count("Conv") for node in self._model.graph):
            self._notes.append("Convolutions stay in float, since they need real --inputs.")
        if not self._split.given and (slow := self._target.slow_at(IntegerForm.RUN_TIME_SCALES)):
            self._notes.append(
                f"The integers that are fast on {slow.runtime.title} need real --inputs."
            )
        search: Search | None = None
        modes = auto.mixes(
            self._open,
            lambda: search.room if search else math.inf,
            calibrates=self._split.given,
            is_sure=self._judges.are_enough,
        )
        for search in self._each_search(modes):
            try:
                results.append(self._searched(search, allowance))
            except (ParityError, DeclinedError) as miss:
                self._notes.append(f"In one mix, {miss}.")
        return self._timed(results)

    def _timed(self, results: list[_Result]) -> Narrowed:
        self._reference.runner.close()  # Its session would stay in memory beside the timed ones.
        models = [self._model, *(each.narrowed.model for each in results)]
        speeds = Speeds(self._reference.path, models, self._split, self._options)
        kept = speeds.fastest if self._options.precision == AUTO else 1
        self._notes += speeds.notes(kept)
        exact, *others = speeds.over_original
        narrowed = self._kept(results, kept - 1 if kept else None, [(exact, s) for s in others])
        narrowed.record = speeds.recorded(narrowed.record, kept)
        return narrowed

    def _kept(
        self,
        results: list[_Result],
        kept: int | None,
        speeds: list[tuple[float, float]] | None = None,
    ) -> Narrowed:
        if kept is None:
            note = "Nothing within the budget was clearly faster, so the exact output was kept."
            record = _record(self._options, self._limits, 0, {})
            narrowed = Narrowed(self._model, record, [note], self._judges, is_exact=True)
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
    options: ShrinkOptions, limits: Mapping[str, float], count: int, kept_wide: dict[str, str]
) -> Shrink:
    own: dict[str, Any] = {name: limits.get(name) for name in LIMITS}
    return Shrink(
        options.precision or "", error=math.nan, narrowed=count, kept_wide=kept_wide, **own
    )


def _built(
    mode: Mode,
    selection: Selection,
    options: ShrinkOptions,
    limits: Mapping[str, float],
    judges: Judges | None,
) -> Narrowed:
    model = mode.build(selection)
    record = _record(options, limits, len(selection), account.kept_wide(mode, selection))
    notes = [*mode.wide.journal.notes, *mode.notes(selection, model)]
    notes += account.caveats(mode, selection, judges)
    return Narrowed(model, record, notes, judges, as_measured=mode.as_measured)
