"""The result of `--precision`, and the check of its final file."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfuse.parity.budgeting import Budget
from onnxfuse.parity.reference import Reference
from onnxfuse.report.optimization import Shrink
from onnxfuse.report.parity import Parity
from onnxfuse.shrink.cases import Cases


@dataclass
class Narrowed:
    model: ir.Model
    record: Shrink  # its error is NaN if it was not measured
    notes: list[str]
    budget: Budget | None  # None where the exact output was kept
    judges: tuple[Reference, Cases] | None = None
    as_measured: Callable[[Path], AbstractContextManager[Path]] = nullcontext

    def check(self, path: Path) -> Parity:
        """Judge the final file by the budget, on the search's inputs and on the held-out ones."""
        if self.judges is None:
            return Parity("unchecked", "there is no original to compare with (--no-verify)")
        reference, cases = self.judges
        if self.budget is None:
            return self._recorded(reference.check(path))
        judge = partial(reference.check, locate=False, budget=self.budget, cases=cases.all)
        parity = judge(path)
        if parity.status == "passed":
            with self.as_measured(path) as measured:
                if measured != path:
                    parity = max(judge(measured), parity, key=_severity)
        held_out, count = len(cases.held_out), len(cases.all)
        parity.notes.append(f"The search did not use {held_out} of these {count} inputs.")
        return self._recorded(parity)

    def _recorded(self, parity: Parity) -> Parity:
        if outputs := parity.outputs:
            shares = (each.top1 if each.matched is None else each.matched for each in outputs)
            cosines = (each.least_cosine for each in outputs)
            self.record = replace(
                self.record,
                error=_severity(parity)[1],
                top1=min((each for each in shares if each is not None), default=None),
                least_cosine=min((each for each in cosines if each is not None), default=None),
            )
        return parity


def _severity(parity: Parity) -> tuple[bool, float]:
    error = max((output.rel_l2_error for output in parity.outputs), default=math.inf)
    return parity.status != "passed", error
