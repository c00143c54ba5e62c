"""Finds results that a program accepts, in a few of its runs.

Each model's own search steers by its default budget, times an allowance. The program's verdicts
move the allowances: after a miss, error is taken back where it buys the least time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from onnxfuse.errors import InputError, ParityError
from onnxfuse.files import Guard, load_model
from onnxfuse.graph.interface import list_names, read_interface
from onnxfuse.options import BudgetOptions, Options, StrPath
from onnxfuse.pipeline.job import Attempt
from onnxfuse.pipeline.phases import exact_flags
from onnxfuse.pipeline.work import Work
from onnxfuse.program.judge import Judge, Judgement, open_judge
from onnxfuse.program.terms import DEFAULT_SAME
from onnxfuse.program.view import Subject
from onnxfuse.report.folders import FolderReport
from onnxfuse.report.optimization import Report

# The program judges so many lossy results, and then perhaps the exact one.
MOST_TRIES = 3
_AIM = 0.8  # of the program's budget
# How far one verdict moves the error.
_MOST_CUT, _LEAST_CUT, _LEAST_RISE, _MOST_RISE = 0.25, 0.7, 1.5, 3.0
_CUT_AFTER_LUCK = 0.8
# A model with less of its allowance left stays exact. One with more of its gain has no more use.
_NEXT_TO_NOTHING, _NEARLY_ALL = 0.1, 0.97

Allowances = dict[str, float]


@dataclass(frozen=True)
class _Try:
    allowances: Allowances
    attempts: dict[str, Attempt]
    judgement: Judgement

    @property
    def has_margin(self) -> bool:
        return self.judgement.result.passed and self.judgement.strain <= 1


@contextmanager
def judging(
    subject: Subject,
    output: StrPath | None,
    options: Options,
    flags: Mapping[str, Options],
    guard: Guard,
) -> Iterator[Judge]:
    """`flags` are those of each model."""
    if not options.verify:
        raise InputError("--run asks for a check, which --no-verify switches off")
    written = [] if output is None else [Path(output)]
    with open_judge(subject, options, flags, guard, written, is_lossy=options.is_lossy) as judge:
        yield judge


def flags_for(judge: Judge, name: str, options: Options) -> tuple[Options, list[str]]:
    """One model's flags, with its calls, and what the user should hear of them."""
    is_budgeted = bool(BudgetOptions.given_in(options))
    options = judge.with_calls(name, options)
    if not options.is_lossy or not judge.vouches_for:
        return options, []
    if name not in judge.vouches_for:
        outcome = "only your other budgets hold" if is_budgeted else "it stays exact"
        note = f"What the program prints does not depend on this model, so {outcome}."
        return options if is_budgeted else exact_flags(options), [note]
    use = judge.first.uses.get(name)
    if use is None or use.lost or is_budgeted or options.outputs:
        return options, []
    # The search would spend its care on outputs that the verdict cannot see.
    outputs = read_interface(load_model(judge.subject.models[name]).model).outputs
    unread = [each for each in outputs if each not in use.asked]
    kinds = {**dict.fromkeys(unread, "unused"), **options.output_kinds}
    note = f"The program never asks for {list_names(unread)}, so no budget holds there."
    return replace(options, output_kinds=kinds), [note] if unread else []


def first_allowances(judge: Judge) -> Allowances:
    """For each model that the program vouches for, by its share of the time."""
    names = sorted(judge.vouches_for) if judge.terms.is_lossy else []
    least = judge.terms.least_same or DEFAULT_SAME
    whole = min(max((1 - least) / (1 - DEFAULT_SAME), _MOST_CUT), _MOST_RISE)
    shares = _time_shares(judge, names)
    return {name: whole * math.sqrt(shares[name]) for name in names}


def settle(
    judge: Judge, works: Mapping[str, Work], report: Report | FolderReport
) -> dict[str, Attempt]:
    """Raises ParityError if the program accepts nothing."""
    search, first = _Search(judge, works), first_allowances(judge)
    steered = [name for name in first if works[name].options.is_lossy]
    allowances: Allowances | None = {name: first[name] for name in steered}
    for _ in range(2 * MOST_TRIES):  # A new allowance may lead to an old result, and to no run.
        if allowances is None or len(search.tries) == MOST_TRIES:
            break
        allowances = search.next_after(search.tried(allowances))
    best = search.best
    if best is None and steered and works[steered[0]].options.precision in ("auto", None):
        last = search.tried(dict.fromkeys(steered, 0.0))
        best = last if last.judgement.result.passed else None
    shown = best or search.tries[-1]
    report.program = shown.judgement.result
    for name, work in works.items():
        work.show(shown.attempts[name].report)
    if best is None:
        hint = "; loosen that, or try a wider --precision" if steered else ""
        raise ParityError(f"Parity failed: {report.program.message}{hint}")
    judge.choose(best.judgement)
    return best.attempts


class _Search:
    def __init__(self, judge: Judge, works: Mapping[str, Work]) -> None:
        self._judge, self._works = judge, works
        self.tries: list[_Try] = []

    @property
    def best(self) -> _Try | None:
        """The boldest that has a margin, or else the safest that passed."""
        passed = [each for each in self.tries if each.judgement.result.passed]
        sure = [each for each in passed if each.has_margin]
        return max(sure, key=_spent, default=None) or min(passed, key=_spent, default=None)

    def tried(self, allowances: Allowances) -> _Try:
        attempts = {k: work.attempt(allowances.get(k, 1.0)) for k, work in self._works.items()}
        for earlier in self.tries:
            if all(
                each.spent.choice == attempts[k].spent.choice
                for k, each in earlier.attempts.items()
            ):
                return _Try(allowances, earlier.attempts, earlier.judgement)
        judgement = self._judge.judge(
            {name: each.staged.path for name, each in attempts.items()},
            lambda name, calls: self._works[name].recheck(attempts[name], calls),
            max(each.spent.unseen_excess for each in attempts.values()),
        )
        self.tries.append(_Try(allowances, attempts, judgement))
        return self.tries[-1]

    def next_after(self, last: _Try) -> Allowances | None:
        spent = {name: last.attempts[name].spent for name in last.allowances}
        if not any(each.choice for each in spent.values()):
            return None
        if last.has_margin and not last.judgement.is_sure:
            return None  # A bolder result would pass so few lines by luck.
        others = [each for each in self.tries if each.has_margin != last.has_margin]
        if others:
            # Between the nearest two that the program told apart.
            other = min(others, key=_spent) if last.has_margin else max(others, key=_spent)
            low, high = sorted((last, other), key=_spent)
            return {
                name: own
                if other.attempts[name].spent.choice == spent[name].choice
                else _between(_used(low)[name], _used(high)[name])
                for name, own in last.allowances.items()
            }
        factor = _AIM / max(last.judgement.strain, 1e-9)
        if not last.has_margin:
            is_last = len(self.tries) == MOST_TRIES - 1
            if last.judgement.may_be_luck:  # One line in ten says little of how far to go back.
                little_less = {name: own * _CUT_AFTER_LUCK for name, own in _used(last).items()}
                return self._cut(last, _LEAST_CUT) if is_last else little_less
            most = _LEAST_CUT**2 if is_last else _LEAST_CUT
            return self._cut(last, min(max(factor, _MOST_CUT), most))
        has_room = any(each.reach < _NEARLY_ALL for each in spent.values() if each.choice)
        if not (has_room and factor >= _LEAST_RISE):
            return None
        return {name: own * min(factor, _MOST_RISE) for name, own in last.allowances.items()}

    def _cut(self, last: _Try, factor: float) -> Allowances:
        """Two models' errors are in different units, so only their time says who gives way."""
        used, shares = _used(last), _time_shares(self._judge, list(last.allowances))

        def time_saved(name: str) -> float:
            shrink, saved = last.attempts[name].report.shrink, 1.0
            if shrink and shrink.speedup and shrink.exact_speedup:
                saved = 1 / shrink.exact_speedup - 1 / shrink.speedup
            return shares[name] * saved

        owed, left = (1 - factor**2) * _spent(last), dict(last.allowances)
        for name in sorted(used, key=time_saved):
            if owed > 0:
                rest = math.sqrt(max(used[name] ** 2 - owed, 0))
                left[name] = rest if rest > _NEXT_TO_NOTHING * used[name] else 0.0
                owed -= used[name] ** 2
        return left


def _used(tried: _Try) -> Allowances:
    return {k: min(tried.attempts[k].spent.allowance, own) for k, own in tried.allowances.items()}


def _spent(tried: _Try) -> float:
    return sum(each**2 for each in _used(tried).values())


def _between(low: float, high: float) -> float:
    return math.sqrt(low * high) if low else high / 2


def _time_shares(judge: Judge, names: list[str]) -> dict[str, float]:
    """Where the calls cannot be seen, a model's size stands for its time."""
    uses, models = judge.first.uses, judge.subject.models
    costs = {n: uses[n].seconds if n in uses else models[n].stat().st_size for n in names}
    return {name: max(cost / (sum(costs.values()) or 1), 1e-4) for name, cost in costs.items()}
