"""What the one comparison asks of a way to judge it: the tolerances, or a budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.parity.baseline import Baseline
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.noise import Noise
from onnxfuse.report.parity import Figure, Generated, Parity
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs


@dataclass(frozen=True)
class Run:
    """One pass of a candidate over the cases, in one runtime and at one optimisation level."""

    original: Original
    baseline: Baseline
    noise: Noise
    names: Sequence[str]  # the outputs to judge
    optimized: bool
    runtime: str | None  # the deployment environment, if it is one
    # What this runtime makes of the original at its default level, which costs a session. None
    # if it fails there, or if the baseline comes from another framework.
    beside: Callable[[Case], Outputs | None]
    runner: Runner
    candidate: Session | None = None  # for further runs; None if its results were made elsewhere


@dataclass(frozen=True)
class Miss:
    """Why a candidate fails. The verdict reads "output NAME WORDING", and names the runtime."""

    case: Case
    name: str
    wording: str
    finding: Finding | None = None  # where tracing both models can locate it


@dataclass
class Assessment:
    """What one run came to."""

    findings: list[Finding] = field(default_factory=list)  # `Parity.outputs` sums them up
    figures: list[Figure] = field(default_factory=list)
    generated: Generated | None = None
    notes: list[str] = field(default_factory=list)
    miss: Miss | None = None
    unchecked: str | None = None  # why the run could not have failed, and what helps


class Tally(Protocol):
    """Sees each result of one run once, in the order of the cases."""

    has_seen_enough: bool  # The other cases need not run.

    def add(self, case: Case, outputs: Outputs) -> None: ...

    def finish(self) -> Assessment: ...


class Criterion(Protocol):
    @property
    def is_exact(self) -> bool:
        """If not, only the default level is run, and only on usual inputs."""

    def tally(self, run: Run) -> Tally: ...

    def behind_decisions(self) -> Criterion | None:
        """What holds for the values before thresholds and choices, if anything does."""

    def describe_pass(self, parity: Parity, findings: Sequence[Finding]) -> str: ...
