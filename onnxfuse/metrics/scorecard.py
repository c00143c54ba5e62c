"""Marks a candidate's results example by example, and reads each metric off the marks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.metrics.budget import Budget
from onnxfuse.metrics.choices import choices
from onnxfuse.metrics.metric import Reading
from onnxfuse.metrics.pairing import pair_rows
from onnxfuse.metrics.results import Output, Results
from onnxfuse.metrics.terms import Term, Terms
from onnxfuse.run.values import Array, Outputs, as_tensor, has_nan, is_float, layout_problem
from onnxfuse.signature.kinds import Meaning
from onnxfuse.signature.known import Known
from onnxfuse.signature.signature import Signature


@dataclass(frozen=True)
class Flaw:
    """A difference that no budget covers."""

    output: str
    problem: str
    case: Case
    row: int | None = None


@dataclass(frozen=True)
class Score:
    term: Term
    reading: Reading
    case: Case  # of the worst example
    origin: str


@dataclass
class Marks:
    """All that is kept of one run of a candidate."""

    by_term: dict[Term, dict[Case, Array]] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    # For each step of a generation: how many tokens it has, and how many agree.
    steps: list[tuple[int, int]] = field(default_factory=list)


class Scorecard:
    """Made once from the original's results. Without a budget its figures only inform."""

    def __init__(
        self,
        signature: Signature,
        examples: Examples,
        expected: Mapping[Case, Outputs],
        names: Sequence[str],
        budget: Budget | None,
    ) -> None:
        self.examples, self._is_by_program = examples, bool(budget and budget.by_program)
        first = expected[examples.cases[0]]
        pairing = pair_rows(signature.outputs, first, first)
        paired = pairing.expected.keys() if pairing else ()
        stated = (
            each.value
            for n, each in signature.kinds.items()
            if n in paired and each.source == "user"
        )
        threshold = next((each.thresholds[:1] for each in stated if each.kind == "thresholds"), ())
        self.outputs: dict[str, Output] = {}
        for name in names:
            known = signature.kinds.get(name, Known(Meaning(), "guess"))
            if name in paired and known.value.kind != "unused":
                known = Known(Meaning("detections", thresholds=threshold), "graph")
            is_guess = known.shown is None
            self.outputs[name] = Output(name, known.value, signature, examples, expected, is_guess)
        scores = (name for name in names if name in signature.token_scores)
        self._tokens = next(scores, None)
        self.terms = Terms(list(self.outputs.values()), budget)

    def results(
        self, case: Case, actual: Outputs, against: Outputs | None = None
    ) -> dict[str, Results]:
        return {name: each.results(case, actual, against) for name, each in self.outputs.items()}

    def mark(self, marks: Marks, case: Case, results: Mapping[str, Results]) -> None:
        flaws = {name: flaw for name, own in results.items() if (flaw := _flaw(name, case, own))}
        marks.flaws += (
            f for f in flaws.values() if self.outputs[f.output].meaning.kind != "unused"
        )
        for term in self.terms:
            if (name := term.metric.output.name) not in flaws:
                marks.by_term.setdefault(term, {})[case] = term.metric.marks(results[name])
        if case.after and self._tokens and self._tokens not in flaws:
            scores = results[self._tokens]
            found = choices(scores, np.ndim(scores.expected) - 1)
            agree = found.real & (found.expected == found.actual)
            marks.steps.append((int(found.real.sum()), int(agree.sum())))

    def passes(self, marks: Marks) -> bool:
        return not marks.flaws and all(each.reading.used <= 1 for each in self.scores(marks))

    def why_unproven(self) -> str | None:
        """Why a pass would mean nothing."""
        if not (self._is_by_program or any(each.budget for each in self.terms)):
            return "no output is held to a budget; --output-kind says what they hold"
        if 2 * (void := len(self.with_nan(throughout=True))) > (count := len(self.examples)):
            return f"the original gives only NaN for {void:,} of the {count:,} examples"
        return None

    def scores(self, marks: Marks, among: Examples | None = None) -> Iterator[Score]:
        """An output without a batch has one mark for a case, which goes with its first row."""
        among = self.examples if among is None else among
        for term, by_case in marks.by_term.items():
            rows = {c: own[own < len(by_case[c])] for c, own in among.rows.items() if c in by_case}
            ends = np.cumsum([len(own) for own in rows.values()])
            if not ends.any():
                continue
            reading = term.metric.read(np.concatenate([by_case[c][own] for c, own in rows.items()]))
            if reading is not None:
                number = int(np.searchsorted(ends, reading.worst, side="right"))
                case = list(rows)[number]
                row = int(rows[case][reading.worst - ends[number]])
                is_whole = len(by_case[case]) < len(self.examples.rows[case])
                yield Score(
                    term, reading, case, case.label if is_whole else among.origin(case, row)
                )

    def with_nan(self, *, throughout: bool = False) -> Examples:
        """The examples for which the original gives NaN, or in some output nothing else."""

        def is_spoilt(case: Case, rows: Array) -> Array:
            found = np.zeros(len(rows), bool)
            for output in self.outputs.values():
                if output.meaning.kind != "unused" and has_nan(output.expected[case][output.name]):
                    table = output.results(case, output.expected[case]).table()
                    is_nan, real = np.isnan(table.expected), table.real[..., None]
                    found |= (
                        (is_nan | ~real).all((1, 2)) if throughout else (is_nan & real).any((1, 2))
                    )
            return found

        return self.examples.where(is_spoilt)

    def nan_notes(self) -> Iterator[str]:
        for case, rows in islice((spoilt := self.with_nan()).rows.items(), 1):
            more = f" and {len(spoilt) - 1:,} more" if len(spoilt) > 1 else ""
            first = spoilt.origin(case, rows[0])
            yield f"The original gives NaN for {first}{more}, which counts for nothing."


def _flaw(name: str, case: Case, results: Results) -> Flaw | None:
    """NaN never agrees. Where the original gives it, any result will do, and counts for nothing."""
    if problem := layout_problem(results.expected, results.actual):
        return Flaw(name, problem, case)
    want, got = as_tensor(results.expected), as_tensor(results.actual)
    if not is_float(want.dtype) or (np.isfinite(want).all() and np.isfinite(got).all()):
        return None
    table = results.table()
    want, got = table.expected, table.actual
    is_sound = ~np.isnan(want).any(axis=(1, 2), keepdims=True)
    for problem, wrong in (
        ("has NaN where the original has a number", np.isnan(got) & np.isfinite(want)),
        ("has infinity where the original has a number", np.isinf(got) & np.isfinite(want)),
        ("lacks an infinity that the original has", np.isinf(want) & (got != want) & is_sound),
    ):
        if (rows := wrong.any(axis=(1, 2))).any():
            return Flaw(name, problem, case, int(rows.argmax()) if results.batch else None)
    return None
