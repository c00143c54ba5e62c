"""`verify` with a program: parity on its calls, and then its own verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxfuse.data.case import Case
from onnxfuse.files import Guard
from onnxfuse.options import BudgetOptions, ProgramBudget, VerifyOptions
from onnxfuse.program.judge import open_judge
from onnxfuse.program.record import Flags
from onnxfuse.program.view import Subject
from onnxfuse.report.parity import Parity
from onnxfuse.report.program import ProgramResult

# Given a model's name, its flags, and whether the program vouches for it.
Compare = Callable[[str, VerifyOptions, bool], Parity]


def judged_pairs(
    original: Subject,
    candidate: Subject,
    options: VerifyOptions,
    flags: Mapping[str, VerifyOptions],
    guard: Guard,
    compare: Compare,
) -> tuple[dict[str, Parity], ProgramResult | None]:
    """The program sees the candidates only if none has failed already."""
    is_lossy = bool(BudgetOptions.given_in(options) or ProgramBudget.given_in(options))
    with open_judge(original, options, flags, guard, [candidate.path], is_lossy=is_lossy) as judge:
        own = {name: judge.with_calls(name, each) for name, each in flags.items()}
        found = {k: compare(k, v, is_lossy and k in judge.vouches_for) for k, v in own.items()}
        if any(each.status != "passed" for each in found.values()):
            return found, None
        judgement = judge.judge(
            {name: candidate.models[name] for name in found},
            lambda name, calls: compare(name, within_rounding(own[name], calls), False),
        )
        if judgement.result.passed:
            judge.choose(judgement)
            judge.keep()
    return found, judgement.result


def within_rounding(options: Flags, calls: Sequence[Case]) -> Flags:
    """For the check of whether changed lines are ties, which no wider tolerance may explain."""
    inputs: Sequence[Any] = calls
    return replace(options, inputs=inputs, expect=(), rtol=None, atol=None)


def with_program(parity: Parity, result: ProgramResult | None) -> Parity:
    if result is None:
        return parity
    status = parity.status if result.passed else "failed"
    is_news = (result.judged and parity.is_lossy) or not result.passed
    return replace(
        parity, status=status, message=result.message if is_news else parity.message, program=result
    )
