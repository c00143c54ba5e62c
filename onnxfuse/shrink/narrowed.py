"""The result of `--precision` or `--prune`, and the check of its final file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.metrics.budget import Budget
from onnxfuse.report.optimization import Shrink
from onnxfuse.report.parity import Parity
from onnxfuse.shrink.search.judges import Judges


class Spent(NamedTuple):
    """What a search chose, for the one that shares a program's budget among models."""

    choice: frozenset[object] = frozenset()
    allowance: float = 0.0  # that it uses
    reach: float = 0.0  # its share of the largest gain that was tried
    unseen_excess: float = 1.0  # the mean error on examples that no fit saw, over that on all


@dataclass
class Narrowed:
    model: ir.Model
    record: Shrink  # its error is NaN if it was not measured
    notes: list[str]
    judges: Judges | None = None
    is_exact: bool = False  # Nothing was narrowed, so the tolerances hold.
    as_measured: Callable[[Path], AbstractContextManager[Path]] = nullcontext
    suggestions: list[str] = field(default_factory=list)
    spent: Spent = field(default_factory=Spent)
    is_fitted: bool = False  # It was pruned, so its figures are those of the held-out examples.

    @property
    def budget(self) -> Budget | None:
        return self.judges.budget if self.judges and not self.is_exact else None

    def check(self, path: Path) -> Parity:
        """Judge the final file as `verify` would, on all the examples."""
        if self.judges is None:
            return Parity("unchecked", "there is no original to compare with (--no-verify)")
        reference, split = self.judges.reference, self.judges.split
        if self.is_exact:
            return self._recorded(reference.check(path))
        parity = self._judged(path, split.cases)
        unseen, count = len(split.held_out), len(split.searched | split.held_out)
        note = f"{unseen:,} of the {count:,} examples were held out, to judge by."
        if self.is_fitted and parity.status == "passed":
            parity = self._judged(path, list(split.held_out.batches()))
            note = f"The figures are those of the {unseen:,} of {count:,} examples that no fit saw."
        parity.notes.append(note)
        return self._recorded(parity)

    def _judged(self, path: Path, cases: Sequence[Case]) -> Parity:
        assert self.judges
        judge = partial(self.judges.reference.check, locate=False, budget=self.budget, cases=cases)
        parity = judge(path)
        if parity.status == "passed":
            with self.as_measured(path) as measured:
                if measured != path:
                    parity = max(judge(measured), parity, key=_severity)
        return parity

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
