"""How two models' results compare."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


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

    metric: str  # "error", "top1", "matched" or "least_cosine"
    output: str
    value: float
    limit: float | None = None  # None where no budget names it
    runtime: str | None = None  # the deployment environment that it ran in, if any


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
