"""What was seen of one output on one case, and the summary over all cases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxfuse.data.case import Case
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.parity.tolerance import Tolerance
from onnxfuse.report.parity import OutputParity
from onnxfuse.run.values import Difference

# Why more than the default tolerance was allowed: the original's own rounding, its distance from a
# float64 run, what the runtime does to it, or scores so close that rounding decides between them.
Allowance = Literal["rounding", "float64", "runtime", "tie"]


@dataclass(frozen=True)
class Finding:
    """One output, or a part of it, on one case and at one optimisation level."""

    case: Case
    name: str
    optimized: bool
    difference: Difference
    tolerance: Tolerance
    part: Part = WHOLE
    allowance: Allowance | None = None
    noise_share: float = 0.0  # the allowance, over the output's scale
    drowned: bool = False  # the allowance nears the size of the signal, so passing means nothing
    runtime: str | None = None  # the deployment environment that it ran in, if any

    @property
    def passed(self) -> bool:
        return self.difference.passed

    @property
    def used(self) -> float:
        return self.difference.tolerance_used


def worst(findings: Sequence[Finding]) -> Finding:
    return max(findings, key=lambda finding: finding.used)


def summarize(findings: Sequence[Finding]) -> list[OutputParity]:
    """Each output's worst figures."""
    by_name: dict[str, list[Finding]] = {}
    for finding in findings:
        by_name.setdefault(finding.name, []).append(finding)
    return [_summary(name, group) for name, group in by_name.items()]


def _summary(name: str, findings: list[Finding]) -> OutputParity:
    # An error on values 10,000 times the usual would say nothing about the usual ones.
    shown = [each for each in findings if not (each.case.probe and each.passed)] or findings
    differences = [each.difference for each in shown if each.part == WHOLE or not each.passed]
    closest_call = worst(findings)
    # Each case has its own tolerance. Show the one that goes with the error that is shown.
    largest = max(shown, key=lambda finding: finding.difference.max_abs_error)
    tolerance = (largest if closest_call.passed else closest_call).tolerance
    return OutputParity(
        name=name,
        passed=all(finding.passed for finding in findings),
        max_abs_error=max(each.max_abs_error for each in differences),
        max_rel_error=max(each.max_rel_error for each in differences),
        rel_l2_error=max(each.rel_l2_error for each in differences),
        cosine=min(each.cosine for each in differences),
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        smallest_atol=max(each.difference.smallest_atol for each in findings),
        tolerance_used=closest_call.used,
        problem=next((each.problem for each in differences if each.problem), None),
    )
