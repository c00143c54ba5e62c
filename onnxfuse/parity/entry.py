"""`onnxfuse.verify`: a model against another, or against the outputs that it should give."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import InputError
from onnxfuse.files import Guard, load_model, runnable
from onnxfuse.metrics.budget import Budget, flag_of
from onnxfuse.options import BudgetOptions, ProgramBudget, StrPath, VerifyOptions
from onnxfuse.parity.last_token import at_last_token, position_axes
from onnxfuse.parity.reference import Reference
from onnxfuse.parity.with_program import judged_pairs, with_program
from onnxfuse.program.record import has_program
from onnxfuse.program.view import Subject
from onnxfuse.report.parity import Parity

Model = StrPath | onnx.ModelProto


def verify(original: Model, candidate: Model | None = None, **run_options: Any) -> Parity:
    """Compare two models, or one with `expect`. The keywords are the fields of `VerifyOptions`.

    A mismatch is a result, not an exception. A bad file or option raises InputError.
    """
    options = VerifyOptions(**run_options)
    if candidate is None and not options.expect:
        raise InputError("there is nothing to compare with; give a second model, or --expect")
    models = [original] if candidate is None else [original, candidate]
    check_limits(options)
    options = with_guarded_saving(options, guard := Guard(models, vars(options)))
    if not has_program(options):
        return compared(original, candidate, options)
    if candidate is None:
        raise InputError("--run compares two models, so it needs a second one")
    with on_disk(original) as first, on_disk(candidate) as second:
        for path in (first, second):
            load_model(path)  # A broken file is refused before the program runs.

        def compare(_name: str, own: VerifyOptions, by_program: bool) -> Parity:
            return compared(original, candidate, own, by_program=by_program)

        pair = Subject.of(first), Subject.of(second)
        found, result = judged_pairs(*pair, options, {"": options}, guard, compare)
    return with_program(found[""], result)


def check_limits(options: VerifyOptions) -> None:
    given = [*BudgetOptions.given_in(options), *ProgramBudget.given_in(options)]
    if given and (options.rtol, options.atol) != (None, None):
        raise InputError(f"budgets such as {flag_of(min(given))} replace --rtol and --atol")
    Budget.given_in(options)


def compared(
    original: Model, candidate: Model | None, options: VerifyOptions, *, by_program: bool = False
) -> Parity:
    """With `by_program`, no tolerance and no default budget holds."""
    budget = Budget.given_in(options)
    if by_program:
        budget = replace(budget or Budget(), defaults="none")
    with ExitStack() as stack:
        first = stack.enter_context(on_disk(original))
        if options.last_token:
            axes = position_axes(first, options, home_of(original))
            first = stack.enter_context(at_last_token(first, axes))
        reference = Reference(first, options, home=home_of(original))
        stack.enter_context(reference)
        if candidate is None:
            return reference.check_expected(budget=budget)
        second = stack.enter_context(on_disk(candidate))
        load_model(second)  # here a broken file is the user's input, and not a faulty rewrite
        parity = reference.check(second, budget=budget)
        if parity.status != "passed" or not options.expect:
            return parity
        beside = reference.check_expected(second, budget)
        if beside.status != "passed":
            beside.message = f"the models agree, but not with --expect: {beside.message}"
            return beside
        parity.notes.append(f"Against --expect, {beside.message}.")
        return parity


def on_disk(model: Model) -> AbstractContextManager[Path]:
    return runnable(model) if isinstance(model, onnx.ModelProto) else nullcontext(Path(model))


def home_of(model: Model) -> Path | None:
    """The folder that a model is kept in. A link is not followed, as in the hub's cache."""
    return None if isinstance(model, onnx.ModelProto) else Path(model).absolute().parent
