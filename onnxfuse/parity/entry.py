"""`onnxfuse.verify`: a model against another, or against the outputs that it should give."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx

from onnxfuse.data.files.arrays import with_guarded_saving
from onnxfuse.errors import InputError
from onnxfuse.files import Guard, load_model, runnable
from onnxfuse.metrics.budget import Budget, flag_of
from onnxfuse.options import StrPath, VerifyOptions
from onnxfuse.parity.last_token import at_last_token, position_axes
from onnxfuse.parity.reference import Reference
from onnxfuse.report.parity import Parity

Model = StrPath | onnx.ModelProto


def verify(original: Model, candidate: Model | None = None, **run_options: Any) -> Parity:
    """Compare two models, or one with `expect`. The keywords are the fields of `VerifyOptions`.

    A mismatch is a result, not an exception. A bad file or option raises InputError.
    """
    options = VerifyOptions(**run_options)
    if candidate is None and not options.expect:
        raise InputError("there is nothing to compare with; give a second model, or --expect")
    budget = Budget.given_in(options)
    if budget and (options.rtol, options.atol) != (None, None):
        raise InputError(f"budgets such as {flag_of(min(budget.limits))} replace --rtol and --atol")
    models = [original] if candidate is None else [original, candidate]
    options = with_guarded_saving(options, Guard(models, vars(options)))
    with ExitStack() as stack:

        def on_disk(model: Model) -> Path:
            is_held = isinstance(model, onnx.ModelProto)
            return stack.enter_context(runnable(model)) if is_held else Path(model)

        first = on_disk(original)
        if options.last_token:
            axes = position_axes(first, options, home_of(original))
            first = stack.enter_context(at_last_token(first, axes))
        reference = Reference(first, options, home=home_of(original))
        stack.enter_context(reference)
        if candidate is None:
            return reference.check_expected(budget=budget)
        second = on_disk(candidate)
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


def home_of(model: Model) -> Path | None:
    """The folder that a model is kept in. A link is not followed, as in the hub's cache."""
    return None if isinstance(model, onnx.ModelProto) else Path(model).absolute().parent
