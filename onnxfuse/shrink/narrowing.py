"""`--precision` and `--prune`: opens the modes, runs the searches, and keeps the best result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import onnx_ir as ir

from onnxfuse.errors import (
    InputError,
    NothingToNarrowError,
    ParityError,
    TooFewToPruneError,
    UnverifiableError,
)
from onnxfuse.files import stage_model
from onnxfuse.metrics.budget import LIMITS, Budget
from onnxfuse.ops import DeclinedError
from onnxfuse.options import PRECISIONS, ShrinkOptions
from onnxfuse.parity.reference import Reference
from onnxfuse.report.optimization import SearchStep
from onnxfuse.runtimes.integers import IntegerForm
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink import auto
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.precisions import BY_NAME, Precision
from onnxfuse.shrink.pruning.pruner import Pruner, Rewriter, require_examples
from onnxfuse.shrink.results import Result, blank_record, described
from onnxfuse.shrink.search import account
from onnxfuse.shrink.search.judges import Judges
from onnxfuse.shrink.search.search import Search
from onnxfuse.shrink.speed import Speeds, why_untimed

AUTO, STATIC = "auto", "int8-static"


def check_request(options: ShrinkOptions) -> Precision | None:
    """Refuse what can be refused before any work."""
    name = options.precision
    if name is not None and name not in BY_NAME:
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
    if options.max_error is not None and not 0 < options.max_error < math.inf:
        raise InputError(f"--max-error must be a number above 0, not {options.max_error:g}")
    Budget.given_in(options)
    if (name in (AUTO, STATIC) or options.prune) and not options.verify:
        flag = "--prune" if options.prune else f"--precision {name}"
        raise InputError(f"{flag} must run the model, so it cannot take --no-verify")
    has_examples = options.inputs or options.expect or options.run or options.evaluate
    if name == STATIC and not has_examples:
        raise InputError(
            f"--precision {STATIC} fixes the range of each map from real inputs; give some with "
            "--inputs, such as a folder of images, or with --run"
        )
    if options.prune and not has_examples:
        raise TooFewToPruneError(
            "--prune keeps only what real examples need; give some hundreds with --inputs or --run"
        )
    return None if name is None else BY_NAME[name]


class Narrower:
    """Narrows copies of a finished model as far as the budget allows.

    Without a reference, everything is narrowed that the mode's policy allows. With a `rewriter`,
    it prunes too.
    """

    def __init__(
        self,
        model: ir.Model,
        options: ShrinkOptions,
        reference: Reference | None,
        target: Target,
        *,
        by_program: bool = False,
        rewriter: Rewriter | None = None,
    ) -> None:
        self._model, self._options, self._target = model, options, target
        self._precision = precision = check_request(options)
        # Pruning adds far more error than a mode's own default is meant for.
        error = precision.max_error if precision and not rewriter else None
        budget = Budget.given_in(options) or Budget(default_error=error)
        self._budget = replace(budget, defaults="none") if by_program else budget
        self._run = reference and _Run(model, options, reference, target, self._budget, rewriter)

    def narrowed(self, allowance: float = 1.0) -> Narrowed:
        """`allowance` scales the error that a program is offered. With 0 the model stays exact."""
        try:
            return (
                self._run.narrowed(self._precision, allowance) if self._run else self._unmeasured()
            )
        except DeclinedError as reason:  # A runtime has the mode's ops, but not in that form.
            raise InputError(
                f"--precision {self._options.precision} cannot be written, since {reason}"
            ) from reason

    def _unmeasured(self) -> Narrowed:
        precision, budget = self._precision, self._budget
        assert precision is not None
        self._options.progress(f"Preparing {precision.name}")
        mode = _with_items(precision.open(self._model, self._target, None), precision)
        *_, selection = mode.attempts()
        limits = budget.limits or {"max_error": budget.default_error or LIMITS["max_error"].default}
        blank = blank_record(self._options, limits)
        return described(mode.build(selection), mode, selection, blank, None)


class _Run:
    def __init__(
        self,
        model: ir.Model,
        options: ShrinkOptions,
        reference: Reference,
        target: Target,
        budget: Budget,
        rewriter: Rewriter | None,
    ) -> None:
        self._model, self._options, self._reference = model, options, reference
        if not reference.cases:
            # Only a check tells why the original does not run.
            with stage_model(model, None) as staged:
                cause = reference.check(staged.path, locate=False).message
            raise UnverifiableError(f"The error could not be measured: {cause}")
        self._judges, self._target = Judges(reference, budget, needs_unseen=bool(rewriter)), target
        self._split, self._terms = self._judges.split, self._judges.scorecard.terms
        limits = budget.limits if budget.by_program else self._terms.limits
        self._blank = blank_record(options, limits)
        self._notes: list[str] = []
        # They are kept for a program, which may ask for another allowance.
        self._searches: list[Search] = []
        self._precisions = WeakKeyDictionary[Mode, Precision]()
        self._pruner: Pruner | None = None
        if rewriter:
            require_examples(self._judges)
            self._pruner = Pruner(rewriter, self._reopen, self._judges, self._observer, self._blank)

    def narrowed(self, precision: Precision | None, allowance: float) -> Narrowed:
        by_program = self._judges.budget.by_program
        self._notes = [] if self._split.invented or by_program else [*account.too_few(self._judges)]
        if allowance:
            narrowed = self._best(precision, allowance)
        else:
            narrowed = self._kept([], None)
            narrowed.notes = ["It stays exact, so that the program's budget holds."]
        narrowed.notes += self._notes
        narrowed.suggestions = [] if by_program else self._terms.suggestions
        return narrowed

    def _best(self, precision: Precision | None, allowance: float) -> Narrowed:
        results = self._results(precision, allowance) if precision else []
        is_auto = precision is not None and precision.name == AUTO
        is_for_speed = precision is None or precision.is_for_speed
        why_not = why_untimed(self._options) if is_for_speed and not is_auto else None
        self._notes += [why_not] if why_not else []
        is_timed = is_for_speed and not why_not
        speeds = self._timed(results) if is_auto else None
        kept = speeds.fastest() if speeds else len(results)
        base = results[kept - 1] if kept else None
        if self._pruner and (pruned := self._pruner.result(base, allowance)):
            # The precision alone may have narrowed more, and be the faster.
            results.append(pruned)
            speeds, kept = self._timed(results) if is_timed else None, len(results)
            if speeds and precision:
                kept = speeds.fastest() if is_auto else speeds.faster_of(kept, kept - 1)
        speeds = speeds or (self._timed(results) if is_timed else None)
        narrowed = self._kept(results, kept - 1 if kept else None, speeds)
        if speeds:
            self._notes += speeds.notes(kept)
            narrowed.record = speeds.recorded(narrowed.record, kept)
        if self._pruner and not narrowed.is_fitted:
            steps = narrowed.record.steps + self._pruner.misses
            narrowed.record = replace(narrowed.record, pruning=self._pruner.unpruned, steps=steps)
            self._notes.append(f"Nothing was pruned, since {self._pruner.why_not}.")
        return narrowed

    def _results(self, precision: Precision, allowance: float) -> list[Result]:
        if precision.name == AUTO:
            return self._mixes(allowance)
        modes = (_with_items(self._open(each), each) for each in [precision])
        return [self._searched(each, allowance) for each in self._each_search(modes)]

    def _each_search(self, modes: Iterable[Mode]) -> Iterator[Search]:
        if self._searches:
            yield from self._searches
            return
        for mode in (each for each in modes if each.items):
            search = Search(mode, self._judges, self._options.progress)
            self._searches += [search] if self._judges.budget.by_program else []
            yield search

    @property
    def _observer(self) -> Observer:
        reference, cases = self._reference, list(self._judges.calibration.batches())
        signature, generates = reference.original.confirmed, bool(self._split.generated)
        return Observer(reference.runner, cases, signature, self._options.progress, generates)

    def _open(self, precision: Precision) -> Mode:
        self._options.progress(f"Preparing {precision.name}")
        mode = precision.open(self._model, self._target, self._observer)
        self._precisions[mode] = precision
        return mode

    def _reopen(self, like: Mode, model: ir.Model, observer: Observer) -> Mode:
        return self._precisions[like].open(model, self._target, observer)

    def _searched(self, search: Search, allowance: float) -> Result:
        best = search.run(allowance)
        model = search.built(best.selection)
        narrowed = described(model, search.mode, best.selection, self._blank, self._judges)
        return Result.of(narrowed, search, best, allowance)

    def _mixes(self, allowance: float) -> list[Result]:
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
        return results

    def _timed(self, results: list[Result]) -> Speeds:
        self._reference.runner.close()  # Its session would stay in memory beside the timed ones.
        models = [self._model, *(each.narrowed.model for each in results)]
        return Speeds(self._reference.path, models, self._split, self._options)

    def _kept(
        self, results: list[Result], kept: int | None, speeds: Speeds | None = None
    ) -> Narrowed:
        if kept is None:
            note = "Nothing within the budget was clearly faster, so the exact output was kept."
            notes = [note] if self._options.precision else []
            narrowed = Narrowed(self._model, self._blank, notes, self._judges, is_exact=True)
        else:
            narrowed = results[kept].narrowed
        steps, found = list[SearchStep](), speeds.over_original if speeds else None
        for number, each in enumerate(results):
            # Pruning starts from the fastest of the others.
            start = found and (max(found[:-1]) if each.narrowed.is_fitted else found[0])
            span = (start, found[number + 1]) if found and start else None
            steps += account.search_steps(
                each.search.mode, each.trials, each.best, span, kept=number == kept
            )
        narrowed.record = replace(narrowed.record, steps=steps)
        return narrowed


def _with_items(mode: Mode, precision: Precision) -> Mode:
    if not mode.items:
        raise NothingToNarrowError(
            f"--precision {precision.name} can save nothing: {mode.why_nothing}"
        )
    return mode
