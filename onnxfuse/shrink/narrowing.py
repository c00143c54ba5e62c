"""`--precision`: opens the mode, runs the search, and times what came of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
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
from onnxfuse.run.race import race, winner
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink import auto
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.precisions import BY_NAME, Precision
from onnxfuse.shrink.search import account
from onnxfuse.shrink.search.judges import Judges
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
    if options.max_error is not None and not 0 < options.max_error < math.inf:
        raise InputError(f"--max-error must be a number above 0, not {options.max_error:g}")
    Budget.given_in(options)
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
    budget = Budget.given_in(options) or Budget(default_error=precision.max_error)
    if reference is not None:
        return _Run(model, options, reference, target, budget).narrowed(precision)
    options.progress(f"Preparing {precision.name}")
    mode = _with_items(precision.open(model, target, None), precision)
    *_, selection = mode.attempts()
    limits = budget.limits or {"max_error": budget.default_error or LIMITS["max_error"].default}
    return _built(mode, selection, options, limits, None)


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
        self._notes = [] if self._split.invented else list(account.too_few(self._judges))

    def narrowed(self, precision: Precision) -> Narrowed:
        if precision.name == AUTO:
            narrowed = self._fastest()
        else:
            result = self._searched(_with_items(self._open(precision), precision))
            # The CPU's speed says nothing of another provider's.
            is_timed = precision.is_for_speed and self._target.on_cpu
            narrowed = self._timed([result]) if is_timed else self._kept([result], 0)
        narrowed.notes += self._notes
        narrowed.suggestions = self._terms.suggestions
        return narrowed

    def _open(self, precision: Precision) -> Mode:
        self._options.progress(f"Preparing {precision.name}")
        reference, cases = self._reference, list(self._judges.calibration.batches())
        signature, generates = reference.original.confirmed, bool(self._split.generated)
        observer = Observer(reference.runner, cases, signature, self._options.progress, generates)
        return precision.open(self._model, self._target, observer)

    def _searched(self, mode: Mode) -> _Result:
        search = Search(mode, self._judges, self._options.progress)
        best = search.run()
        narrowed = _built(mode, best.selection, self._options, self._terms.limits, self._judges)
        narrowed.record = replace(narrowed.record, error=best.measured.error)
        return _Result(narrowed, best, search.trials)

    def _fastest(self) -> Narrowed:
        results = []
        if not self._split.given and any(node.op_type.count("Conv") for node in self._model.graph):
            self._notes.append("Convolutions stay in float, since they need real --inputs.")
        for mode in auto.mixes(
            self._open, calibrates=self._split.given, is_sure=self._judges.are_enough
        ):
            try:
                results += [self._searched(mode)] if mode.items else []
            except (ParityError, DeclinedError) as miss:
                self._notes.append(f"In one mix, {miss}.")
        return self._timed(results)

    def _timed(self, results: list[_Result]) -> Narrowed:
        options, is_auto = self._options, self._options.precision == AUTO
        usual = auto.middle_case([each for each in self._split.cases if not each.cache])
        case = (usual, *self._split.generated)[-1]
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
            record = _record(self._options, self._terms.limits, 0, {})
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
