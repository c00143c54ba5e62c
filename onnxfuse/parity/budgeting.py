"""Measures outputs in the user's terms, and judges a lossy candidate by a budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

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
from onnxfuse.parity.baseline import Baseline, SideBySide
from onnxfuse.parity.criterion import Assessment, Miss, Run, Tally
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.parity.tolerance import Tolerance
from onnxfuse.report.parity import Figure, Generated, OutputParity, Parity
from onnxfuse.run.values import Outputs, has_rows, incomparable, layout_problem


@dataclass(frozen=True)
class Budget:
    """What a lossy candidate may lose. It stands in place of the tolerances."""

    max_error: float | None = None
    min_top1: float | None = None
    min_cosine: float | None = None

    def __post_init__(self) -> None:
        if self.max_error is not None and not 0 <= self.max_error < math.inf:
            raise InputError(f"--max-error must be a number from 0 up, not {self.max_error:g}")
        for flag, least in (("--min-top1", self.min_top1), ("--min-cosine", self.min_cosine)):
            if least is not None and not 0 < least <= 1:
                raise InputError(f"{flag} must be above 0 and at most 1, not {least:g}")


@dataclass(frozen=True)
class WithinBudget:
    """The criterion of a lossy candidate."""

    budget: Budget
    is_exact = False

    def tally(self, run: Run) -> Tally:
        return _Tally(run, self.budget)

    def behind_decisions(self) -> WithinBudget | None:
        """Opened labels follow a pattern, and would always agree."""
        error = self.budget.max_error
        return None if error is None else WithinBudget(Budget(error))

    def describe_pass(self, parity: Parity, findings: Sequence[Finding]) -> str:
        budget, outputs, said = self.budget, parity.outputs, []
        inputs = f"{len(parity.cases)} input{'' if len(parity.cases) == 1 else 's'}"
        if budget.max_error is not None:
            error = max(output.rel_l2_error for output in outputs)
            said.append(
                f"the relative L2 error is {error:.3g} on {inputs}, within {budget.max_error:g}"
            )
        shares = [n for each in outputs for n in (each.top1, each.matched) if n is not None]
        if budget.min_top1 and shares:
            said.append(f"{100 * min(shares):.4g}% agree, of the {100 * budget.min_top1:g}% wanted")
        cosines = [each.least_cosine for each in outputs if each.least_cosine is not None]
        if budget.min_cosine and cosines:
            said.append(
                f"the least cosine is {min(cosines):.6g}, of the {budget.min_cosine:g} wanted"
            )
        return "; ".join(said) + ("" if budget.max_error is not None else f", on {inputs}")


def informative_tally(run: Run) -> Tally:
    """The figures that an exact run shows. They never decide its verdict."""
    return _Tally(run, None)


def with_figures(output: OutputParity, figures: Sequence[Figure]) -> OutputParity:
    """Each field holds the least of its figures over all runtimes."""

    def least(metric: str) -> float | None:
        own = (f.value for f in figures if (f.metric, f.output) == (metric, output.name))
        return min(own, default=None)

    return replace(
        output, top1=least("top1"), least_cosine=least("least_cosine"), matched=least("matched")
    )


class _Tally:
    def __init__(self, run: Run, budget: Budget | None) -> None:
        self._run, self._budget = run, budget
        self._measurer = Measurer(run.baseline, run.original.masks, budget)
        self._findings: list[Finding] = []
        self._agreements: list[tuple[Case, str, Agreement]] = []

    def add(self, case: Case, outputs: Outputs) -> None:
        for name in self._run.names:
            if self._budget is None:
                agreement = self._measurer.agreement(case, name, outputs)
            else:
                self._findings.append(self._finding(case, name, outputs))
                agreement = self._findings[-1].agreement
            self._agreements.append((case, name, agreement))

    def finish(self) -> Assessment:
        found = Assessment(self._measurer.with_shares(self._findings), [*self._figures()])
        found.generated = self._generated()
        if found.findings and not (missed := worst(found.findings)).passed:
            what = missed.difference.problem or f"{missed.shortfall}, and is worst"
            found.miss = Miss(missed.case, missed.name, f"{what} on {missed.case.label}")
        return found

    def _finding(self, case: Case, name: str, outputs: Outputs) -> Finding:
        found = self._measurer.finding(case, name, outputs)
        if found.passed or not self._run.runtime or not (there := self._run.beside(case)):
            return found
        # What this runtime makes of the original is what the user has today.
        alike = self._measurer.finding(case, name, outputs, there)
        return alike if alike.passed else found

    def _figures(self) -> Iterator[Figure]:
        budget = self._budget or Budget()
        for name in self._run.names:
            own = [each for _, output, each in self._agreements if output == name]
            errors = (f.difference.rel_l2_error for f in self._findings if f.name == name)
            cosines = (each.least_cosine for each in own if each.least_cosine is not None)
            for metric, value, limit in (
                ("error", max(errors, default=None), budget.max_error),
                ("top1", pooled(each.top1 for each in own), budget.min_top1),
                ("matched", pooled(each.matched for each in own), budget.min_top1),
                ("least_cosine", min(cosines, default=None), budget.min_cosine),
            ):
                if value is not None:
                    yield Figure(metric, name, value, limit, self._run.runtime)

    def _generated(self) -> Generated | None:
        counts: dict[Case, tuple[int, int]] = {}
        for case, _, agreement in self._agreements:
            if case.after and (count := agreement.top1):
                counts[case] = min(count, counts.get(case, count))
        agreeing, tokens = map(sum, zip((0, 0), *counts.values(), strict=True))
        return Generated(len(counts), tokens, agreeing) if counts else None


class Measurer:
    def __init__(self, expected: Baseline, masks: Sequence[str], budget: Budget | None) -> None:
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
