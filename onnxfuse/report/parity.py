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


@dataclass(frozen=True)
class Divergence:
    """The first place where the candidate departs from the original."""

    node: str
    op_type: str
    value: str
    candidate_node: str | None
    detail: str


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
