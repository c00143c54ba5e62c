"""What one search came to: its file, and the record of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfuse.metrics.budget import LIMITS
from onnxfuse.options import ShrinkOptions
from onnxfuse.report.optimization import Shrink
from onnxfuse.shrink.items import Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.narrowed import Narrowed, Spent
from onnxfuse.shrink.search import account
from onnxfuse.shrink.search.judges import Judges
from onnxfuse.shrink.search.search import Search, Trial


@dataclass(frozen=True)
class Result:
    narrowed: Narrowed
    search: Search
    best: Trial
    trials: list[Trial]

    @classmethod
    def of(cls, narrowed: Narrowed, search: Search, best: Trial, allowance: float) -> Result:
        narrowed.record = replace(narrowed.record, error=best.measured.error)
        narrowed.spent = Spent(
            frozenset(best.selection.items()),
            allowance * (1 if search.is_wary else best.measured.strain),
            best.gain / max(each.gain for each in search.trials),
            best.unseen_excess,
        )
        return cls(narrowed, search, best, search.trials)


def blank_record(options: ShrinkOptions, limits: Mapping[str, float]) -> Shrink:
    own: dict[str, Any] = {name: limits.get(name) for name in LIMITS}
    return Shrink(options.precision or "none", error=math.nan, narrowed=0, kept_wide={}, **own)


def described(
    model: ir.Model, mode: Mode, selection: Selection, blank: Shrink, judges: Judges | None
) -> Narrowed:
    record = replace(blank, narrowed=len(selection), kept_wide=account.kept_wide(mode, selection))
    notes = [*mode.wide.journal.notes, *mode.notes(selection, model)]
    notes += account.caveats(mode, selection, judges)
    return Narrowed(model, record, notes, judges, as_measured=mode.as_measured)
