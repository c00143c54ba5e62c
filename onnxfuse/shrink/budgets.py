"""The budget of a run: the user's, or else one that fits the precision and the outputs."""

from __future__ import annotations

import math

from onnxfuse.errors import InputError
from onnxfuse.options import BudgetOptions
from onnxfuse.parity.budgeting import Budget
from onnxfuse.parity.reference import Reference
from onnxfuse.shrink.cases import Cases

BY_KIND = {"max_error": 0.05, "min_top1": 0.95, "min_cosine": 0.99}
_KINDS = {"min_top1": "scores or labels", "min_cosine": "embeddings", "max_error": "plain numbers"}


def given_budget(options: BudgetOptions) -> Budget | None:
    if options.max_error is not None and not 0 < options.max_error < math.inf:
        raise InputError(f"--max-error must be a number above 0, not {options.max_error:g}")
    limits = options.max_error, options.min_top1, options.min_cosine
    return None if limits == (None, None, None) else Budget(*limits)


def fitting_budget(reference: Reference, cases: Cases) -> tuple[Budget, str]:
    """With the note that says which it is."""
    limits = {*reference.fitting_limits(cases.all).values()} or {"max_error"}
    cause = f"the outputs hold {' and '.join(_KINDS[each] for each in _KINDS if each in limits)}"
    if cases.invented:
        # A classifier gives noise one label, which would agree however large the error.
        limits, cause = {"max_error"}, "the inputs are invented"
    budget = Budget(**{limit: BY_KIND[limit] for limit in limits})
    return budget, f"No budget was given, and {cause}, so it is {_as_flags(budget)}."


def _as_flags(budget: Budget) -> str:
    given = ((name.replace("_", "-"), getattr(budget, name)) for name in BY_KIND)
    return " ".join(f"--{flag} {limit:g}" for flag, limit in given if limit is not None)


def in_words(budget: Budget, digits: int = 6) -> str:
    parts = {
        f"an error of {{:.{digits}g}}": budget.max_error,
        f"a top-1 agreement of {{:.{digits}g}}": budget.min_top1,
        "a cosine of {:.8g}": budget.min_cosine,
    }
    return " and ".join(text.format(limit) for text, limit in parts.items() if limit is not None)
