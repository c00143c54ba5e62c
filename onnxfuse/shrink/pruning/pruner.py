"""Goes on from what `--precision` found, and spends the rest of the budget on pruning.

Integers buy more time for their error, so their steps come first. Each file that is tried is
pruned and then narrowed in the same forms, so the two share one measurement.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import ParityError, TooFewToPruneError
from onnxfuse.files.scratch import scratch_folder
from onnxfuse.ops import DeclinedError
from onnxfuse.report.optimization import Pruning, SearchStep, Shrink
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.pruning.layers import stem_of
from onnxfuse.shrink.pruning.mode import Pruned
from onnxfuse.shrink.results import Result, described
from onnxfuse.shrink.search.account import search_steps
from onnxfuse.shrink.search.judges import Judges
from onnxfuse.shrink.search.search import Search

# The most of the budget that the precision keeps. Errors add in squares, so 0.8 is left.
_PRECISIONS_SHARE = 0.6
# In multiplications, since each file that is tried is calibrated anew.
_MOST_CALIBRATING = 3e11
# A smaller gain is not worth the risk to other kinds of input.
_MOST_KEPT = 0.95
_DESCRIPTION = "onnxfuse.narrowed"
_SPECIALISED = "Pruning kept what these examples need, so other kinds of input may suffer more."

# Opens on another model the mode that a search of `--precision` had.
Reopen = Callable[[Mode, ir.Model, Observer], Mode]
Forms = Mapping[str, str | None]  # by the name of the user's weight; None if it stays wide


@dataclass(frozen=True)
class Rewriter:
    """The exact rewrites, which pruning stands in the middle of."""

    recognised: Callable[[], Workspace]
    optimized: Callable[[ir.Model], ir.Model]


def require_examples(judges: Judges) -> None:
    if needed := judges.examples_for_a_verdict():
        raise _too_few(judges, needed, "so that the third which no fit sees can judge the result")


def _too_few(judges: Judges, needed: float, why: str) -> TooFewToPruneError:
    split = judges.split
    count = len((split.searched | split.held_out).where(lambda case, _rows: case.is_given))
    which = "real examples that differ" if split.has_repeats else "real examples"
    return TooFewToPruneError(
        f"--prune needs about {math.ceil(needed):,} {which}, {why}, and got {count:,}"
    )


class Pruner:
    def __init__(
        self, rewriter: Rewriter, reopen: Reopen, judges: Judges, observer: Observer, blank: Shrink
    ) -> None:
        self._rewriter, self._reopen, self._judges, self._blank = rewriter, reopen, judges, blank
        self._progress = observer.progress
        self._searches: dict[frozenset[object], Search] = {}
        # What to tell if the result is not pruned.
        self.why_not = "the model has no heads or channels that can go; --explain says why"
        self.unpruned = Pruning([], 1.0, {})
        self.misses: list[SearchStep] = []  # where no file passed
        self._mode: Pruned | None = None
        folder = judges.reference.cleanup.enter_context(scratch_folder(None))
        try:
            self._mode = mode = Pruned(rewriter.recognised(), observer, folder)
        except DeclinedError as reason:
            self.why_not = str(reason)
            return
        if mode.examples_needed:
            share = len(judges.calibration) / len(judges.split.searched | judges.split.held_out)
            raise _too_few(judges, mode.examples_needed / share, "to fit its narrowest layer")
        self.unpruned = mode.record({})
        self._calibration = observer.on_at_most(_MOST_CALIBRATING / (mode.work_per_example or 1))

    def result(self, base: Result | None, allowance: float) -> Result | None:
        """`base` is the result of the precision, if there is one."""
        if not (mode := self._mode) or not mode.items:
            return None
        own, selection, mode.own_strain = self._narrowing(base, allowance)
        forms = {
            stem_of(item.name): selection[item].name if item in selection else None
            for item in (own.items if own else ())
        }
        mode.complete, mode.narrowing = partial(self._completed, own, forms), own
        key = frozenset(forms.items())
        search = self._searches.setdefault(key, Search(mode, self._judges, self._progress))
        self.why_not, self.misses = "no pruned file was clearly faster", []
        try:
            best = search.run(allowance)
        except (ParityError, DeclinedError) as reason:
            is_miss = isinstance(reason, ParityError)
            self.why_not = "each pruned file missed the budget" if is_miss else str(reason)
            self.misses = list(search_steps(mode, search.trials, None, None, kept=False))
            return None
        if mode.work_kept(best.selection) > _MOST_KEPT and not mode.is_free(best.selection):
            self.why_not = f"the budget lets less than {1 - _MOST_KEPT:.0%} of the work go"
            self.misses = list(search_steps(mode, search.trials, None, None, kept=False))
            return None
        model = search.built(best.selection)
        narrowed: Narrowed = model.meta.pop(_DESCRIPTION)
        narrowed.record = replace(narrowed.record, pruning=mode.record(best.selection))
        narrowed.notes.insert(0, _SPECIALISED)
        narrowed.is_fitted = True
        return Result.of(narrowed, search, best, allowance)

    def _narrowing(
        self, base: Result | None, allowance: float
    ) -> tuple[Mode | None, Selection, float]:
        """The precision's mode, what it narrows, and how much of the budget that takes."""
        if base is None:
            return None, {}, 0.0
        if base.best.measured.strain <= _PRECISIONS_SHARE:
            return base.search.mode, base.best.selection, base.best.measured.strain
        try:
            best = base.search.run(allowance * _PRECISIONS_SHARE)
        except ParityError:
            return None, {}, 0.0
        return base.search.mode, best.selection, min(best.measured.strain, 1) * _PRECISIONS_SHARE

    def _completed(self, like: Mode | None, forms: Forms, pruned: ir.Model) -> ir.Model:
        model = self._rewriter.optimized(pruned)
        narrowed = Narrowed(model, self._blank, [], self._judges)
        if like is not None and (mode := self._reopen(like, model, self._calibration)).items:
            selection = _alike(mode, forms)
            narrowed = described(mode.build(selection), mode, selection, self._blank, self._judges)
        narrowed.model.meta[_DESCRIPTION] = narrowed
        return narrowed.model


def _alike(mode: Mode, forms: Forms) -> Selection:
    """A form that a narrower layer no longer has gives way to the next one that it has."""
    selection, order = {}, list(dict.fromkeys(filter(None, forms.values())))
    for item in mode.items:
        if wanted := forms.get(stem_of(item.name)):
            named = {form.name: form for form in item.forms}
            others = [form for form in item.forms if form.name in order]
            selection[item] = named.get(wanted) or (others or item.forms)[-1]
    return selection
