"""What a program's output is held to, and how one run meets that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxfuse.errors import InputError, plural
from onnxfuse.metrics.budget import LIMITS, flag_of
from onnxfuse.metrics.shares import SURE, count_needed, percent, share_reading, wilson_bound
from onnxfuse.options import BudgetOptions, ProgramBudget, VerifyOptions
from onnxfuse.program.lines import ROUNDING, Results
from onnxfuse.program.program import Run
from onnxfuse.program.score import ScoreLimit, last_number
from onnxfuse.report.program import Change

DEFAULT_SAME = 0.95
# A score that did not move may by luck hide this share of the budget.
_LEAST_SEEN = 0.5


@dataclass(frozen=True)
class Finding:
    flag: str | None
    wording: str
    is_miss: bool
    used: float  # the share of the budget
    strain: float
    is_sure: bool
    fields: dict[str, Any]  # of `ProgramResult`
    changes: Sequence[Change] = ()
    may_be_luck: bool = False  # A result within the budget could well have changed as many lines.

    def on_unseen_inputs(self, excess: float) -> Finding:
        """The program also ran on examples that a pruned model was fitted to, and those flatter it.

        `excess` is the mean error of the held-out ones, over that of all.
        """
        used = max(self.used, _LEAST_SEEN) * excess
        if excess == 1 or self.is_miss or used <= 1:
            return replace(self, strain=self.strain * excess)
        wording = f"{self.wording}, but examples that no fit saw have {excess:.2g} times the error"
        strain = max(self.strain * excess, used)
        return replace(self, wording=wording, is_miss=True, strain=strain, may_be_luck=False)

    @property
    def message(self) -> str:
        if self.flag is None:
            return self.wording + ", and an exact result must keep all" * self.is_miss
        return f"{self.wording}, {'which misses' if self.is_miss else 'within'} {self.flag}"


@dataclass(frozen=True)
class ProgramTerms:
    is_lossy: bool
    is_stated: bool  # whether the user gave a budget for the program
    must_judge: bool  # since the user asks for that, or since nothing else would
    least_same: float | None
    decimal_error: float
    score: ScoreLimit | None

    @classmethod
    def of(cls, options: VerifyOptions, *, is_lossy: bool) -> ProgramTerms:
        least, drop, rise = options.min_same, options.max_drop, options.max_rise
        if least is not None and not 0 < least <= 1:
            raise InputError(f"--min-same must be above 0 and at most 1, not {least:g}")
        for name, limit in (("max_drop", drop), ("max_rise", rise)):
            if limit is not None and not 0 <= limit < math.inf:
                raise InputError(f"{flag_of(name)} must be a number from 0 up, not {limit:g}")
        is_stated = bool(ProgramBudget.given_in(options))
        if not is_stated:
            least = DEFAULT_SAME if is_lossy else 1.0
        error = LIMITS["max_error"].default if options.max_error is None else options.max_error
        return cls(
            is_lossy,
            is_stated,
            is_stated or (is_lossy and not BudgetOptions.given_in(options)),
            least,
            error if is_lossy else ROUNDING,
            None if drop is None and rise is None else ScoreLimit(drop, rise),
        )

    @property
    def lines_flag(self) -> str | None:
        if self.is_stated or self.is_lossy:
            return f"--min-same {self.least_same:g}{'' if self.is_stated else ' (default)'}"
        return None

    def of_lines(self, results: Results, run: Run) -> Finding:
        least, tally = self.least_same or 1.0, results.tally(run, self.decimal_error)
        fields = {"lines": tally.count, "same_lines": tally.same}
        wording = f"{tally.same:,} of {plural(tally.count, 'line')} stay the same"
        if not tally.count:
            return Finding(self.lines_flag, wording, False, 0.0, 0.0, False, fields)
        reading = share_reading(tally.same, tally.count, len(tally.changes), least, "", 0)
        is_miss, strain = reading.used > 1, reading.strain
        wording += f" ({percent(reading.value)})" if tally.changes else ""
        if not is_miss and not tally.keeps_rare_answers(least):
            is_miss, strain = True, max(strain, tally.rare / max(tally.rare_kept, 1))
            wording += (
                f", but only {tally.rare_kept:,} of the {tally.rare:,} that are not the commonest"
            )
        is_sure = tally.count >= count_needed(least)
        may_be_luck = wilson_bound(tally.same, tally.count, SURE) >= least
        verdict = is_miss, reading.used, strain, is_sure
        return Finding(self.lines_flag, wording, *verdict, fields, tally.changes, may_be_luck)

    def of_score(self, first: Run, second: Run, run: Run) -> Finding:
        """Of two scores of the original, the one counts that is harder to keep."""
        assert self.score
        limit, after = self.score, last_number(run.lines, first.lines)
        own = (score for each in (first, second) if (score := last_number(each.lines)) is not None)
        before = max(own, key=lambda each: limit.used(each, after))
        used = limit.used(before, after)
        wording = (
            f"the score goes from {before:g} to {'nothing' if after is None else f'{after:g}'}"
        )
        fields = {"score_before": before, "score_after": after}
        return Finding(limit.flag, wording, used > 1, used, used, True, fields)
