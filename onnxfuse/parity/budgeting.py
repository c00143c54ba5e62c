"""Measures outputs in the user's terms, and judges a lossy candidate by a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.errors import InputError
from onnxfuse.metrics.agreement import (
    Agreement,
    least_cosine,
    likely_flips,
    pooled,
    shows_embeddings,
    shows_labels,
    top1,
)
from onnxfuse.metrics.parts import WHOLE, Part, budgeted_parts
from onnxfuse.parity.expectation import Expectation, SideBySide
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.tolerance import Budget, Tolerance
from onnxfuse.run.values import Outputs, has_rows, incomparable, layout_problem


class Measurer:
    def __init__(self, expected: Expectation, masks: Sequence[str], budget: Budget | None) -> None:
        """`masks` are the inputs that are 0 at padded tokens, which nobody reads."""
        self._expected, self._masks, self._budget = expected, masks, budget or Budget()
        self._parts: dict[str, list[Part]] = {}
        outputs, sample = expected.outputs, expected.results[expected.usual[0]]
        self._labels = {name for name in outputs if shows_labels(outputs[name], sample[name])}
        self._embeddings = {n for n in outputs if shows_embeddings(outputs[n], sample[n])}
        # Where no output's kind shows, a budget for it says what the user takes them for.
        rows = {name for name in outputs if has_rows(sample[name]) and outputs[name].follows_data}
        detects = {n for n in outputs if expected.paired(expected.usual[0], n, sample).matched}
        # For each output that follows the inputs, the limit that speaks of its kind, if any does.
        self.fitting_limits = {
            name: "min_top1"
            if name in self._labels
            else "min_cosine"
            if name in self._embeddings
            else "max_error"
            for name in outputs
            if outputs[name].follows_data
        }
        if self._budget.min_top1 and not (self._labels or detects):
            self._labels = rows
        if self._budget.min_cosine and not self._embeddings:
            self._embeddings = (rows & self._labels) or rows
        if self._budget.min_top1 and not (self._labels or detects):
            raise InputError("--min-top1: no output holds scores, labels or detections")
        if self._budget.min_cosine and not self._embeddings:
            raise InputError("--min-cosine: no output holds rows of floats")

    def agreement(self, case: Case, name: str, outputs: Outputs) -> Agreement:
        is_measured = (
            name in self._labels | self._embeddings or self._expected.outputs[name].selected
        )
        if case.probe or not is_measured:
            return Agreement()
        return self._agreement(case, name, self._expected.paired(case, name, outputs))

    def finding(
        self, case: Case, name: str, outputs: Outputs, against: Outputs | None = None
    ) -> Finding:
        """Judged by the limits that hold for each case. `with_shares` adds the others."""
        budget, pair = self._budget, self._expected.paired(case, name, outputs, against)
        problem = self._expected.padding_fault(case, name, outputs)
        difference, part = incomparable(problem) if problem else pair.difference(), WHOLE
        for each in self._budgeted_parts(name) if 0 < difference.rel_l2_error < math.inf else ():
            if (error := pair.difference(each).rel_l2_error) > difference.rel_l2_error:
                difference, part = replace(difference, rel_l2_error=error), each
        used = math.inf if difference.problem else 0.0
        tolerance = Tolerance(budget.max_error or 0.0, 0.0)
        found = Finding(case, name, True, replace(difference, tolerance_used=used), tolerance)
        found = replace(found, agreement=self._agreement(case, name, pair))
        if budget.max_error is not None:
            error, where = difference.rel_l2_error, f" at {part}" if part != WHOLE else ""
            what = f"has a relative L2 error of {error:.3g}{where}, above {budget.max_error:g}"
            found = _held_to(found, error, budget.max_error, what)
        if budget.min_cosine and (cosine := found.agreement.least_cosine) is not None:
            what = f"has a row with a cosine of {cosine:.6g}, below {budget.min_cosine:g}"
            found = _held_to(found, 1 - cosine, 1 - budget.min_cosine, what)
        return found

    def with_shares(self, findings: list[Finding]) -> list[Finding]:
        """A share holds over all cases. A miss is laid on the case that agrees least."""
        if not (least := self._budget.min_top1):
            return findings
        findings = list(findings)
        for name in self._expected.outputs:
            counts = {
                index: count
                for index, each in enumerate(findings)
                if each.name == name and (count := each.agreement.matched or each.agreement.top1)
                if count[1]
            }
            if (share := pooled(counts.values())) is not None:
                index = min(counts, key=lambda each: counts[each][0] / counts[each][1])
                what = (
                    "of its detections matched"
                    if findings[index].agreement.matched
                    else "top-1 agreement"
                )
                shortfall = f"has {100 * share:.4g}% {what}, below {100 * least:g}%"
                findings[index] = _held_to(
                    findings[index], round(1 - share, 12), round(1 - least, 12), shortfall
                )
        return findings

    def _agreement(self, case: Case, name: str, pair: SideBySide) -> Agreement:
        want, got = pair.expected, pair.actual
        if pair.matched or layout_problem(want, got):
            return Agreement(matched=pair.matched)
        for mask in (np.asarray(case.feed[each]) for each in self._masks if each in case.feed):
            rank = np.ndim(want) - has_rows(want)
            if mask.ndim == rank == 2 and len(mask) == len(want) and mask.shape[1] >= want.shape[1]:
                real = mask[:, mask.shape[1] - want.shape[1] :] != 0  # It may cover a cache too.
                is_own = mask.shape[1] == want.shape[1] or len(self._masks) == 1
                want, got = (want[real], got[real]) if is_own else (want, got)
        has_scores = self._budget.min_top1 and name in self._labels and has_rows(want)
        return Agreement(
            top1(want, got) if name in self._labels else None,
            least_cosine(want, got) if name in self._embeddings else None,
            likely_flips=likely_flips(want, got) if has_scores else None,
        )

    def _budgeted_parts(self, name: str) -> list[Part]:
        if name not in self._parts:
            values = [self._expected.value(case, name) for case in self._expected.usual]
            self._parts[name] = budgeted_parts(self._expected.parts(name), values)
        return self._parts[name]


def _held_to(finding: Finding, loss: float, allowed: float, shortfall: str) -> Finding:
    used = loss / allowed if allowed else math.inf if loss > 0 else 0.0
    if used <= finding.used:
        return finding
    return replace(
        finding, difference=replace(finding.difference, tolerance_used=used), shortfall=shortfall
    )
