"""Puts the outcome of a comparison into the words and records that the user sees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfuse.report.parity import Divergence, Parity
from onnxfuse.verify.failure import Failure, explain_unrunnable
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.interface import list_names
from onnxfuse.verify.judge import Finding, summarize, worst

AT_DEFAULT_LEVEL = " with onnxruntime's own optimisations on"


@dataclass(frozen=True)
class Breakdown:
    """The candidate gave no result for a case that the original accepts."""

    case: Case
    optimized: bool
    failure: Failure
    runtime: str | None = None  # the deployment environment that it ran in, if any


@dataclass
class Evidence:
    """All that was seen of one candidate."""

    cases: Sequence[Case]
    interface: list[str]
    max_error: float | None
    findings: list[Finding] = field(default_factory=list)
    breakdown: Breakdown | None = None
    notes: list[str] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)  # those that it was compared on
    unchecked: str | None = None  # why a deployment environment gave no evidence

    @property
    def mismatch(self) -> Finding | None:
        """A failing output, on the first input that shows the fault clearly."""
        failed = [finding for finding in self.findings if not finding.passed]
        if not failed:
            return None
        clear = min(worst(failed).difference.tolerance_used / 10, 100)
        return next(finding for finding in failed if finding.difference.tolerance_used >= clear)

    @property
    def failing_case(self) -> Case | None:
        if self.breakdown:
            return self.breakdown.case if self.breakdown.failure.stage == "run" else None
        return mismatch.case if (mismatch := self.mismatch) else None


def conclude(evidence: Evidence, runtime_version: str) -> Parity:
    case = evidence.failing_case
    parity = Parity(
        "failed",
        "",
        cases=[each.label for each in evidence.cases],
        interface=evidence.interface,
        outputs=summarize(evidence.findings),
        failing_case=case.label if case else None,
        notes=[*evidence.notes, *_noise_notes(evidence.findings)],
        runtimes=evidence.runtimes,
    )
    broken = evidence.breakdown
    if broken and (node := broken.failure.node):
        parity.divergence = Divergence(node[1], node[0], "", node[1], broken.failure.message)
    if evidence.interface:
        more = len(evidence.interface) - 1
        parity.message = f"the interfaces differ: {evidence.interface[0]}"
        parity.message += f" (and {more} more)" if more else ""
    elif broken and not broken.runtime and broken.failure.too_new(runtime_version):
        parity.status = "unchecked"
        parity.message = explain_unrunnable("the candidate", broken.failure, runtime_version)
    elif broken:
        parity.message = _describe_breakdown(broken)
    elif mismatch := evidence.mismatch:
        parity.message = _describe_mismatch(mismatch, evidence.max_error)
    elif evidence.unchecked:
        parity.status, parity.message = "unchecked", evidence.unchecked
    elif blind := _uninformative_outputs(evidence.findings):
        parity.status = "unchecked"
        parity.message = (
            f"rounding alone changes the original's {list_names(blind)} beyond recognition; "
            "give realistic inputs with --inputs, set --atol, or skip the check with --no-verify"
        )
    else:
        parity.status = "passed"
        parity.message = _describe_pass(evidence)
    return parity


def _describe_breakdown(broken: Breakdown) -> str:
    level = AT_DEFAULT_LEVEL if broken.optimized else ""
    level = f" in {broken.runtime}" if broken.runtime else level
    if broken.failure.stage == "run":
        return f"the candidate fails{level} on {broken.case.label}: {broken.failure.message}"
    hint = "; give its library with --custom-op-library" if broken.failure.unknown_op else ""
    return f"the candidate does not load{level}: {broken.failure.message}{hint}"


def _describe_mismatch(finding: Finding, max_error: float | None) -> str:
    difference = finding.difference
    if difference.problem:
        what = difference.problem
    elif max_error is not None:
        what = f"has a relative L2 error of {difference.rel_l2_error:.3g}, above {max_error:g},"
    else:
        what = f"differs by up to {difference.max_abs_error:.3g}"
        if difference.tolerance_used < 1e15:
            what += f", {difference.tolerance_used:,.1f} times its tolerance,"
    level = AT_DEFAULT_LEVEL if finding.optimized and max_error is None else ""
    level = f" in {finding.runtime}" if finding.runtime else level
    return f"output {finding.name} {what} on {finding.case.label}{level}"


def _describe_pass(evidence: Evidence) -> str:
    count = len(evidence.cases)
    inputs = f"{count} input{'' if count == 1 else 's'}"
    if not any(finding.difference.max_abs_error for finding in evidence.findings):
        return f"outputs are identical on {inputs}"
    closest = worst([each for each in evidence.findings if not each.blames_runtime]).difference
    if evidence.max_error is not None:
        error = f"{closest.rel_l2_error:.3g}"
        return f"the relative L2 error is {error} on {inputs}, within {evidence.max_error:g}"
    share = math.ceil(100 * closest.tolerance_used)
    return f"outputs match on {inputs}, within {max(share, 1)}% of the tolerance"


def _uninformative_outputs(findings: Sequence[Finding]) -> list[str]:
    informed = {(each.name, each.runtime) for each in findings if not each.uninformative}
    blind = (each for each in findings if (each.name, each.runtime) not in informed)
    return list(dict.fromkeys(f"{f.name} in {f.runtime}" if f.runtime else f.name for f in blind))


def _noise_notes(findings: Sequence[Finding]) -> list[str]:
    notes = []
    if moved := [each for each in findings if each.blames_runtime and each.passed]:
        names = list_names(list(dict.fromkeys(each.name for each in moved)))
        notes.append(
            f"onnxruntime's own optimisations change the original's {names} too, which was "
            "allowed for at the default level."
        )
    findings = [each for each in findings if not each.blames_runtime]
    if widened := [each for each in findings if each.passed and 0 < each.noise_share < 1]:
        names = list_names(list(dict.fromkeys(each.name for each in widened)))
        notes.append(
            f"The original amplifies rounding by itself, so the tolerance of {names} was widened "
            f"to the measured noise: atol up to {max(each.tolerance.atol for each in widened):.2g}."
        )
    if skipped := [each for each in findings if each.uninformative and each.passed]:
        pairs = list(dict.fromkeys(f"{each.name} on {each.case.label}" for each in skipped))
        notes.append(f"Rounding alone changes these too much to compare: {list_names(pairs)}.")
    return notes
