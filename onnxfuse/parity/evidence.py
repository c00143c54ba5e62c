"""All that was seen of one candidate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfuse.data.case import Case
from onnxfuse.parity.criterion import Criterion, Miss
from onnxfuse.parity.finding import Finding, worst
from onnxfuse.report.parity import Figure, Generated
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Outputs


@dataclass(frozen=True)
class Breakdown:
    """The candidate gave no result for a case that the original accepts."""

    case: Case
    optimized: bool
    failure: Failure
    runtime: str | None = None  # the deployment environment that it ran in, if any


@dataclass
class Evidence:
    cases: Sequence[Case]
    criterion: Criterion
    interface: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    miss: Miss | None = None
    figures: list[Figure] = field(default_factory=list)
    generated: Generated | None = None
    breakdown: Breakdown | None = None
    notes: list[str] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)  # those that it was compared on
    unchecked: str | None = None  # why a run gave no evidence
    # The outputs that carry no information, with what they are instead.
    blind: dict[str, str] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)  # those compared with their decisions opened
    smoothed: set[str] = field(default_factory=set)  # those compared without activations' rounding
    # A miss in these may yet prove to be a tie, so it does not end the check.
    may_tie: set[str] = field(default_factory=set)
    keeps_results: bool = False
    results: dict[Case, Outputs] = field(default_factory=dict)

    @property
    def is_settled(self) -> bool:
        missed = (each for each in self.findings if not each.passed)
        return bool(self.breakdown or self.miss) or any(
            each.name not in self.may_tie for each in missed
        )

    @property
    def mismatch(self) -> Finding | None:
        """A failing output, on the first input that shows the fault clearly."""
        failed = [finding for finding in self.findings if not finding.passed]
        # A fault that usual inputs show is best told by them.
        if not (failed := [each for each in failed if not each.case.probe] or failed):
            return None
        clear = min(worst(failed).used / 10, 100)
        return next(finding for finding in failed if finding.used >= clear)

    @property
    def failing_case(self) -> Case | None:
        if self.breakdown:
            return self.breakdown.case if self.breakdown.failure.stage == "run" else None
        return missed.case if (missed := self.miss or self.mismatch) else None
