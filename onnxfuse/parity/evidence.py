"""All that was seen of one candidate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from onnxfuse.data.case import Case
from onnxfuse.data.information import blind_outputs
from onnxfuse.parity.baseline import Baseline
from onnxfuse.parity.criterion import Assessment, Criterion, Miss
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.report.parity import Figure, Generated
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Outputs


@dataclass(frozen=True, eq=False)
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
    baseline: Baseline | None = None  # None if the original ran on no case
    interface: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    miss: Miss | None = None
    missed_in: Variant | None = None  # whose copies must be traced to locate the miss
    figures: list[Figure] = field(default_factory=list)
    generated: Generated | None = None
    breakdown: Breakdown | None = None
    notes: list[str] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)  # those that it was compared on
    unchecked: str | None = None  # why it is not enough, and what helps
    # The outputs that carry no information, with what they are instead.
    blind: dict[str, str] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)  # those compared with their decisions opened
    unrounded: set[str] = field(default_factory=set)  # and those without activations' rounding
    kept_results: int = 0  # for how many cases `results` holds the candidate's
    results: dict[Case, Outputs] = field(default_factory=dict)

    @classmethod
    def on(cls, baseline: Baseline, cases: Sequence[Case], criterion: Criterion) -> Evidence:
        """Nothing yet, on those of the cases that the original accepts."""
        ran = [case for case in cases if case in baseline.results]
        blind = blind_outputs(baseline.outputs, [baseline.results[case] for case in ran])
        return cls(ran, criterion, baseline, blind=blind)

    @property
    def is_settled(self) -> bool:
        return bool(self.breakdown or self.miss)

    @property
    def failing_case(self) -> Case | None:
        if self.breakdown:
            return self.breakdown.case if self.breakdown.failure.stage == "run" else None
        return self.miss.case if self.miss else None

    def add(self, found: Assessment, runtime: str | None) -> None:
        self.findings += (replace(each, runtime=runtime) for each in found.findings)
        self.figures += found.figures
        self.generated = self.generated or found.generated
        self.notes = list(dict.fromkeys([*self.notes, *found.notes]))
        self.unchecked = self.unchecked or found.unchecked
        if miss := found.miss:
            self.miss = replace(miss, wording=f"{miss.wording} in {runtime}") if runtime else miss

    def note_shared_failures(self, shared: Sequence[Breakdown], runtime: str | None) -> None:
        """Those of one run, on which the original fails too."""
        if runtime is None:
            causes = (each.failure.message for each in shared)
            notes = (f"At the default level, onnxruntime fails on both models: {c}" for c in causes)
            self.notes = list(dict.fromkeys([*self.notes, *notes]))
            return
        usual = sum(not case.probe for case in self.cases)
        refused = [each.failure.message for each in shared if not each.case.probe]
        if refused and len(refused) == usual:
            self.unchecked = (
                f"neither the original nor the candidate runs on {runtime}: {refused[0]}; "
                "say what it accepts with --inputs or --dim"
            )
            return
        self.runtimes.append(runtime)
        if refused:
            self.notes.append(
                f"On {runtime} neither model runs {len(refused)} of the {usual} "
                f"inputs: {refused[0]}"
            )
