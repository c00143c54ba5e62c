"""The criterion of a lossy candidate: a scorecard of metrics in place of the tolerances."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.data.original import Original
from onnxfuse.metrics.budget import LIMITS, Budget
from onnxfuse.metrics.results import Results
from onnxfuse.metrics.scorecard import Flaw, Marks, Score, Scorecard
from onnxfuse.parity.baseline import Baseline
from onnxfuse.parity.criterion import Assessment, Miss, Run, Tally
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.tolerance import Tolerance
from onnxfuse.report.parity import Figure, Generated, OutputParity, Parity, headline
from onnxfuse.run.values import Difference, Outputs, compare, incomparable
from onnxfuse.signature.batch import rows_interact
from onnxfuse.signature.known import Known


@dataclass(frozen=True)
class WithinBudget:
    budget: Budget
    # A search is cautious, and reads the marks of each run itself.
    is_searching: bool = False
    is_hopeless: Callable[[Scorecard, Marks], bool] = lambda _card, _marks: False
    is_opened: bool = False
    marked: list[tuple[Scorecard, Marks]] = field(default_factory=list)
    _cards: dict[tuple[object, ...], Scorecard] = field(default_factory=dict)
    is_exact = False

    def scorecard(self, original: Original, baseline: Baseline, names: Sequence[str]) -> Scorecard:
        if (key := (baseline, self.is_opened, *sorted(names))) not in self._cards:
            card = _scorecard(original, baseline, names, self.budget, is_opened=self.is_opened)
            self._cards[key] = card
            if self.is_searching:
                card.terms.be_cautious()
        return self._cards[key]

    def tally(self, run: Run) -> Tally:
        return _Judging(run, self.scorecard(run.original, run.baseline, run.names), self)

    def behind_decisions(self) -> WithinBudget | None:
        """Opened labels follow a pattern, and would always agree."""
        error = self.budget.limits.get("max_error", self.budget.default_error)
        if self.budget.by_program and not self.budget.limits:
            return None
        budget = Budget(default_error=error or LIMITS["max_error"].default)
        return replace(self, budget=budget, is_opened=True)

    def describe_pass(self, parity: Parity, findings: Sequence[Finding]) -> str:
        said = (f"{each.wording}, within {each.flag}" for each in headline(parity.figures))
        return "; ".join(said) or "it runs on the program's inputs"


def informative_tally(run: Run) -> Tally:
    """The figures that an exact run shows. They never decide its verdict."""
    return _Informing(run)


def with_figures(output: OutputParity, figures: Sequence[Figure]) -> OutputParity:
    """Each field holds the worst of its figures over all runtimes."""
    own = [each for each in figures if each.output == output.name]

    def values(metric: str) -> list[float]:
        return [each.value for each in own if each.metric == metric]

    return replace(
        output,
        rel_l2_error=output.rel_l2_error
        if output.problem
        else max(values("error"), default=output.rel_l2_error),
        top1=min(values("top1"), default=None),
        least_cosine=min(values("least_cosine"), default=None),
        matched=min(values("matched"), default=None),
        shortfall=next((_shortfall(each) for each in own if not each.passed), None),
    )


def as_figure(score: Score, runtime: str | None = None) -> Figure:
    term, reading, metric = score.term, score.reading, score.term.metric
    return Figure(
        metric.name,
        metric.output.name,
        float(reading.value),
        reading.wording,
        score.origin,
        flag=term.flag,
        is_default=bool(term.budget) and not term.is_given,
        is_guard=metric.is_guard,
        budget_used=float(reading.used),
        passed=bool(reading.used <= 1),
        count=reading.count,
        lower_bound=reading.lower_bound,
        runtime=runtime,
    )


def _shortfall(figure: Figure) -> str:
    return f"misses {'the default ' * figure.is_default}{figure.flag}: {figure.wording}"


def _scorecard(
    original: Original,
    baseline: Baseline,
    names: Sequence[str],
    budget: Budget | None,
    *,
    is_opened: bool = False,
) -> Scorecard:
    # An opened copy's outputs mean nothing to a user, so no experiment is spent on them.
    signature = replace(original.signature, kinds={}) if is_opened else original.confirmed
    if padding := baseline.padding:
        signature = replace(
            signature, masks=[Known(padding.as_mask, "experiment"), *signature.masks]
        )
    examples = Examples.of(baseline.usual, signature.batch)
    signature = replace(signature, outputs={**signature.outputs, **baseline.outputs})
    return Scorecard(signature, examples, baseline.results, names, budget)


def _generated(marks: Marks) -> Generated | None:
    tokens, agreeing = map(sum, zip((0, 0), *marks.steps, strict=True))
    return Generated(len(marks.steps), tokens, agreeing) if marks.steps else None


class _Informing:
    has_seen_enough = False

    def __init__(self, run: Run) -> None:
        traits = [run.baseline.outputs[name] for name in run.names]
        # Learning what outputs hold costs runs, so it takes a sign that they hold something.
        has_sign = any(each.has_a_kind for each in traits) or bool(run.original.signature.kinds)
        is_usual = not any(case.probe for case in run.baseline.usual)
        self._card = (
            _scorecard(run.original, run.baseline, run.names, None)
            if has_sign and is_usual
            else None
        )
        self._marks, self._runtime = Marks(), run.runtime

    def add(self, case: Case, outputs: Outputs) -> None:
        if self._card and case in self._card.examples.rows:
            self._card.mark(self._marks, case, self._card.results(case, outputs))

    def finish(self) -> Assessment:
        if self._card is None:
            return Assessment()
        figures = [as_figure(each, self._runtime) for each in self._card.scores(self._marks)]
        return Assessment(figures=figures, generated=_generated(self._marks))


class _Judging:
    def __init__(self, run: Run, card: Scorecard, criterion: WithinBudget) -> None:
        self._run, self._card, self._criterion = run, card, criterion
        self._marks, self._count, self.has_seen_enough = Marks(), 0, False
        # In another runtime, what it makes of the original is what the user has today.
        self._held: list[tuple[Case, Outputs]] = []
        self._differences: list[tuple[Case, str, Difference]] = []

    def add(self, case: Case, outputs: Outputs) -> None:
        if case not in self._card.examples.rows:
            return
        results = self._card.results(case, outputs)
        self._card.mark(self._marks, case, results)
        self._held += [(case, outputs)] if self._run.runtime else []
        for name, own in results.items():
            if problem := self._run.baseline.padding_fault(case, name, outputs):
                self._marks.flaws.append(Flaw(name, problem, case))
            if not self._criterion.is_searching:
                self._differences.append((case, name, _difference(own)))
        self._count += 1
        if self._count in (len(self._card.examples.rows) // part for part in (8, 4, 2)):
            self.has_seen_enough = self._criterion.is_hopeless(self._card, self._marks)

    def finish(self) -> Assessment:
        card, marks = self._card, self._marks
        self._criterion.marked.append((card, marks))
        if self._criterion.is_searching:
            return Assessment()
        if self._held and not card.passes(marks) and card.passes(beside := self._beside()):
            marks = beside
        scores = list(card.scores(marks))
        figures = [as_figure(each, self._run.runtime) for each in scores]
        found = Assessment(list(self._findings(marks, figures)), figures, _generated(marks))
        found.notes = [*card.terms.notes, *card.nan_notes()]
        worst = max(
            scores,
            key=lambda each: (
                not each.term.metric.is_guard and each.reading.used > 1,
                each.reading.used,
            ),
            default=None,
        )
        if marks.flaws:
            flaw = marks.flaws[0]
            where = (
                card.examples.origin(flaw.case, flaw.row)
                if flaw.row is not None
                else flaw.case.label
            )
            found.miss = Miss(flaw.case, flaw.output, f"{flaw.problem} on {where}")
        elif worst and worst.reading.used > 1:
            wording = f"{_shortfall(as_figure(worst))}; the worst example is {worst.origin}"
            found.miss = Miss(worst.case, worst.term.metric.output.name, wording)
        elif self._differences and not self._criterion.is_opened:
            found.notes += self._interaction()
            found.unchecked = card.why_unproven()
        return found

    def _beside(self) -> Marks:
        marks = Marks()
        for case, outputs in self._held:
            self._card.mark(marks, case, self._card.results(case, outputs, self._run.beside(case)))
        return marks

    def _findings(self, marks: Marks, figures: Sequence[Figure]) -> Iterator[Finding]:
        flaws = {(each.case, each.output): each.problem for each in marks.flaws}
        used = {f.output: f.budget_used for f in sorted(figures, key=lambda f: f.budget_used)}
        tolerance = Tolerance(self._criterion.budget.limits.get("max_error", 0.0), 0.0)
        for case, name, difference in self._differences:
            difference = replace(difference, tolerance_used=used.get(name, 0.0), problem=None)
            problem = flaws.get((case, name))
            yield Finding(
                case, name, True, incomparable(problem) if problem else difference, tolerance
            )

    def _interaction(self) -> Iterator[str]:
        examples, batch = self._card.examples, self._card.examples.batch
        case = next((c for c, rows in examples.rows.items() if len(rows) > 1 and not c.cache), None)
        run = self._run
        session = None if run.runtime or run.original.random_ops else run.candidate
        if batch and case and session and rows_interact(batch, case.feed, session.run):
            yield "A row's result depends on the other rows of its batch."


def _difference(results: Results) -> Difference:
    """Of the numbers that count."""
    whole = compare(results.expected, results.actual, rtol=0, atol=0)
    if results.tokens is None and not math.isinf(whole.max_abs_error):
        return whole
    if np.shape(results.expected) != np.shape(results.actual) or not np.size(results.expected):
        return whole
    table = results.table()
    want, got = table.expected[table.real], table.actual[table.real]
    kept = want == want
    return compare(want[kept], got[kept], rtol=0, atol=0)
