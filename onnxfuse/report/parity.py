"""How two models' results compare."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from onnxfuse.report.program import ProgramResult


@dataclass(frozen=True)
class OutputParity:
    """One output's worst figures over all inputs and both optimisation levels."""

    name: str
    passed: bool
    max_abs_error: float
    max_rel_error: float
    rel_l2_error: float
    cosine: float
    rtol: float
    atol: float
    smallest_atol: float  # that would pass, with `rtol` as it is
    tolerance_used: float  # the largest error as a share of its tolerance; above 1 fails
    problem: str | None = None  # a difference in shape, type or NaN positions
    # These are set where the output's kind shows, and leave out padded tokens.
    top1: float | None = None  # the share of rows whose best class or token is the same
    least_cosine: float | None = None  # of any row of embeddings
    matched: float | None = None  # the share of detections that have a partner
    shortfall: str | None = None  # how it misses a budget


@dataclass(frozen=True)
class Coverage:
    """How much of the original the inputs reached."""

    branches: int  # of its If nodes
    branches_taken: int
    longest_length: int | None  # of any dynamic axis of an input
    outputs: int
    informative_outputs: int  # those that are not empty, all NaN, or the same for every input


@dataclass(frozen=True)
class Divergence:
    """The first place where the candidate departs from the original."""

    node: str
    op_type: str
    value: str
    candidate_node: str | None
    detail: str


@dataclass(frozen=True)
class Generated:
    """A decoder's steps after a prompt, in which each model was fed its own cache."""

    steps: int
    tokens: int  # one for each step and each row of the batch
    agreeing: int


@dataclass(frozen=True)
class Figure:
    """One measure of one output, over all inputs in one runtime."""

    metric: str  # such as "error", "top1", "matched", "least_cosine" or "order"
    output: str
    value: float
    wording: str
    worst: str  # the example that does most harm, by its file and its line or row
    flag: str | None = None  # the budget that it is held to, such as "--min-top1 0.95"
    is_default: bool = False  # The user did not give that flag.
    is_guard: bool = False  # It closes a way past that budget, and has a scale of its own.
    budget_used: float = 0.0  # above 1 fails
    passed: bool = True
    count: float | None = None  # what a share is taken of
    lower_bound: float | None = None  # of a share, at 95% confidence
    runtime: str | None = None  # the deployment environment that it ran in, if any


def headline(figures: Iterable[Figure]) -> list[Figure]:
    """For each budget the figure nearest to its limit, or a guard that alone fails."""
    shown = (each for each in figures if each.flag and not (each.is_guard and each.passed))
    ordered = sorted(shown, key=lambda f: (not f.passed, not f.is_guard, f.budget_used))
    return sorted(
        {f.flag: f for f in ordered}.values(), key=lambda f: (f.passed, f.is_default, f.flag)
    )


@dataclass
class Parity:
    """The comparison of a candidate with its original."""

    status: Literal["passed", "failed", "unchecked"]
    message: str  # one line: the verdict, or the cause and the flag that helps
    cases: list[str] = field(default_factory=list)  # a label for each input that ran
    interface: list[str] = field(default_factory=list)
    outputs: list[OutputParity] = field(default_factory=list)
    failing_case: str | None = None
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)  # where it ran, as "onnxruntime 1.32.0"
    coverage: Coverage | None = None
    generated: Generated | None = None
    figures: list[Figure] = field(default_factory=list)
    is_lossy: bool = False  # It was held to a budget, and not to tolerances.
    program: ProgramResult | None = None  # from `verify` with a program
