"""`--precision`: picks the mode, runs the search, and reports what came of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError, ParityError, UnverifiableError
from onnxfuse.files import stage_model
from onnxfuse.ops.definition import KNOWN_OPSETS
from onnxfuse.options import PRECISIONS, Options
from onnxfuse.report.optimization import Shrink
from onnxfuse.report.parity import Parity
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.cases import Cases
from onnxfuse.shrink.discontinuities import items_before_jumps
from onnxfuse.shrink.integer import IntegerProducts
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mixed import MixedHalf
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.search import Search
from onnxfuse.shrink.storage import Storage
from onnxfuse.targets import opset
from onnxfuse.targets.finish import reopen
from onnxfuse.verify import Budget, Reference

DEFAULT_BUDGETS = {"fp16": 0.005, "int8": 0.05, "int8-dynamic": 0.05, "mixed-fp16": 0.01}
# Broadcasting came with opset 7, and DynamicQuantizeLinear with 11.
_FIRST_OPSETS = {"fp16": 7, "int8": 7, "int8-dynamic": 11, "mixed-fp16": 9}


@dataclass
class Narrowed:
    model: ir.Model
    record: Shrink  # its error is NaN if it was not measured
    notes: list[str]
    _mode: Mode
    _judges: tuple[Reference, Cases] | None

    def check(self, path: Path) -> Parity:
        """Judge the final file by the budget, on the search's inputs and on the held-out ones."""
        if self._judges is None:
            return Parity("unchecked", "there is no original to compare with (--no-verify)")
        reference, cases = self._judges
        judge = partial(
            reference.check, locate=False, budget=Budget(self.record.max_error), cases=cases.all
        )
        parity = judge(path)
        if parity.status == "passed":
            with self._mode.as_measured(path) as measured:
                if measured != path:
                    parity = max(judge(measured), parity, key=_severity)
        if parity.outputs:
            self.record = replace(self.record, error=_severity(parity)[1])
        held_out, count = len(cases.held_out), len(cases.all)
        parity.notes.append(f"The search did not use {held_out} of these {count} inputs.")
        return parity


def _severity(parity: Parity) -> tuple[bool, float]:
    error = max((output.rel_l2_error for output in parity.outputs), default=math.inf)
    return parity.status != "passed", error


def narrow(
    model: ir.Model, options: Options, reference: Reference | None, target: Target
) -> Narrowed:
    """Narrow a copy of a finished model as far as the budget allows.

    Without a reference, everything is narrowed that the mode's policy allows.
    """
    precision, budget = _settings(options)
    wide = reopen(model.clone(), target)
    _make_room(precision, wide)
    cases = None if reference is None else _cases(model, reference, options)
    observer = Observer(reference.runner, cases.searched) if reference and cases else None
    options.progress(f"Preparing {precision}")
    mode = _mode(precision, wide, observer)
    if not mode.items:
        raise ParityError(f"--precision {precision} can save nothing: {mode.why_nothing}")
    if reference is None or cases is None:
        *_, selection = mode.attempts()
        error, judges = math.nan, None
    else:
        outcome = Search(mode, reference, cases, budget, options.progress).run()
        selection, error, judges = outcome.selection, outcome.error, (reference, cases)
    result = mode.build(selection)
    kept_wide = _kept_wide(mode, selection)
    notes = (
        wide.journal.notes
        + mode.notes(selection, result)
        + _caveats(mode, selection, cases, given=bool(options.inputs))
    )
    return Narrowed(
        result, Shrink(precision, budget, error, len(selection), kept_wide), notes, mode, judges
    )


def _settings(options: Options) -> tuple[str, float]:
    precision = options.precision
    if precision not in PRECISIONS:
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    budget = DEFAULT_BUDGETS[precision] if options.max_error is None else options.max_error
    if not 0 < budget < math.inf:
        raise InputError(f"--max-error must be a number above 0, not {budget:g}")
    return precision, budget


def _make_room(precision: str, wide: Workspace) -> None:
    """Refuse a precision that the target cannot run, and raise the opset as far as it needs."""
    target, first = wide.target, _FIRST_OPSETS[precision]
    if precision == "int8-dynamic" and not target.on_cpu:
        raise InputError("--precision int8-dynamic is for the CPU; on a GPU use mixed-fp16")
    for profile in target.profiles:
        ops = ("DynamicQuantizeLinear", "MatMulInteger") if precision == "int8-dynamic" else ()
        lacking = [op for op in ops if not profile.runs(op, first, None)]
        if not profile.has(Feature.COMPUTED_WEIGHTS):
            lacking.append(Feature.COMPUTED_WEIGHTS.value)
        if lacking:
            raise InputError(f"--precision {precision} needs {lacking[0]}, which {profile} lacks")
    if (own := wide.model.opset_imports.get("", first)) < first:
        if own not in KNOWN_OPSETS or target.ceiling < first:
            cause = (
                f"{target.ceiling_cause} holds it at" if own in KNOWN_OPSETS else "the model has"
            )
            raise InputError(f"--precision {precision} needs opset {first}, and {cause} {own}")
        opset.raise_to(wide, first, f"--precision {precision}")


def _cases(model: ir.Model, reference: Reference, options: Options) -> Cases:
    if not reference.cases:
        # Only a check tells why the original does not run.
        with stage_model(model, None) as staged:
            cause = reference.check(staged.path, locate=False).message
        raise UnverifiableError(f"The error could not be measured: {cause}")
    return Cases(reference, given=bool(options.inputs))


def _mode(precision: str, wide: Workspace, observer: Observer | None) -> Mode:
    if precision == "int8-dynamic":
        return IntegerProducts(wide, observer)
    if precision == "mixed-fp16":
        return MixedHalf(wide, observer)
    return Storage(wide, int8=precision == "int8")


def _kept_wide(mode: Mode, selection: Selection) -> dict[str, str]:
    """What the budget kept from its narrowest form, the largest first; then what the policy did."""
    wider = [
        item for item in mode.items if item not in selection or selection[item] in item.forms[:-1]
    ]
    wider.sort(key=lambda item: -item.forms[-1].gain)
    return {
        item.name: selection[item].name if item in selection else item.wide for item in wider
    } | mode.excluded


def _caveats(mode: Mode, selection: Selection, cases: Cases | None, *, given: bool) -> list[str]:
    notes = []
    if cases is None:
        notes.append("The error was not measured (--no-verify), so no budget was applied.")
    elif cases.invented:
        notes.append(
            "Too few --inputs were left to hold some back, so invented inputs count too."
            if given
            else "The error was measured on invented inputs; --inputs gives real ones."
        )
    if not items_before_jumps(mode.model, mode.items).isdisjoint(selection):
        notes.append(
            f"Narrowed {mode.unit}s feed an op that rounds or picks, such as Ceil or ArgMax, "
            "so on some inputs a result can jump by more than the budget."
        )
    return notes
