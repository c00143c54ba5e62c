"""Decides whether a candidate's outputs are close enough to the original's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxfuse.options import RunOptions
from onnxfuse.report.parity import OutputParity
from onnxfuse.verify.comparison import Difference, flatten
from onnxfuse.verify.expectation import Expectation
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.noise import Noise, Spread
from onnxfuse.verify.runner import Outputs
from onnxfuse.verify.tolerance import Tolerance, choose_tolerance

# How many times the measured noise is allowed. The mean over many elements varies little from
# one run to the next, so it is held closer than the largest error.
PEAK_MARGIN = 5.0
RMS_MARGIN = 2.5
MANY_ELEMENTS = 1000


@dataclass(frozen=True)
class Finding:
    """One output on one case, at one optimisation level."""

    case: Case
    name: str
    optimized: bool
    difference: Difference
    tolerance: Tolerance
    noise_share: float = 0.0  # the allowance that was made for rounding, over the output's scale
    blames_runtime: bool = False  # the allowance is for what onnxruntime's optimiser does
    runtime: str | None = None  # the deployment environment that it ran in, if any

    @property
    def passed(self) -> bool:
        return self.difference.passed

    @property
    def uninformative(self) -> bool:
        """The allowance is as large as the output itself, so passing means nothing."""
        return self.noise_share >= 1


class Judge:
    """Noise is only allowed for, and so only measured, when a default tolerance is missed."""

    def __init__(
        self, expected: Expectation, options: RunOptions, narrowest: str, noise: Noise
    ) -> None:
        self.expected, self.noise = expected, noise
        self._options, self._narrowest = options, narrowest

    def by_tolerance(self, case: Case, name: str, outputs: Outputs, optimized: bool) -> Finding:
        dtype = flatten(self.expected.value(case, name)).dtype
        scale = self.expected.scale(case, name)
        tolerance = choose_tolerance(self._options, name, dtype, scale, self._narrowest)
        finding = self._find(case, name, outputs, optimized, tolerance)
        if finding.passed or not tolerance.adjustable:
            return finding
        spread = self.noise.from_rounding(case, name)
        widened = self._allowing(spread, finding, outputs)
        if widened.passed or not optimized:
            return widened
        # Only here: a fault in onnxruntime's optimiser must not excuse the same one in the file.
        spread |= self.noise.from_runtime(case, name)
        return replace(self._allowing(spread, finding, outputs), blames_runtime=True)

    def against(self, case: Case, outputs: Outputs) -> Judge:
        """A judge that expects these outputs for the case."""
        expected = self.expected.with_result(case, outputs)
        return Judge(expected, self._options, self._narrowest, self.noise)

    def allowing_for(self, original: Outputs, missed: Finding, outputs: Outputs) -> Finding:
        """Allow as much as another runtime moves the original's own outputs."""
        if not missed.tolerance.adjustable:
            return missed
        return self._allowing(
            self.noise.shown_by(original, missed.case, missed.name), missed, outputs
        )

    def _allowing(self, spread: Spread, missed: Finding, outputs: Outputs) -> Finding:
        case, name, tolerance = missed.case, missed.name, missed.tolerance
        if spread.unstable and missed.difference.problem:
            return replace(missed, difference=Difference(), noise_share=math.inf)
        many = flatten(outputs[name]).size >= MANY_ELEMENTS
        rms = (RMS_MARGIN if many else PEAK_MARGIN) * spread.rms
        widened = replace(
            tolerance,
            atol=max(tolerance.atol, PEAK_MARGIN * spread.peak),
            rms=max(tolerance.rms, rms),
        )
        if widened == tolerance:
            return missed
        finding = self._find(case, name, outputs, missed.optimized, widened)
        return replace(finding, noise_share=rms / (self.expected.scale(case, name) or 1))

    def by_budget(self, case: Case, name: str, outputs: Outputs, max_error: float) -> Finding:
        """Passes if the relative L2 error is at most `max_error`."""
        finding = self._find(case, name, outputs, True, Tolerance(0.0, 0.0))
        error = finding.difference.rel_l2_error
        used = error / max_error if max_error else math.inf if error else 0.0
        difference = replace(finding.difference, tolerance_used=used)
        return replace(finding, difference=difference, tolerance=Tolerance(max_error, 0.0))

    def _find(
        self, case: Case, name: str, outputs: Outputs, optimized: bool, tolerance: Tolerance
    ) -> Finding:
        rtol, atol = tolerance.rtol, tolerance.atol
        difference = self.expected.difference(case, name, outputs, rtol=rtol, atol=atol)
        difference = replace(difference, tolerance_used=tolerance.used(difference))
        return Finding(case, name, optimized, difference, tolerance)


def worst(findings: Sequence[Finding]) -> Finding:
    return max(findings, key=lambda finding: finding.difference.tolerance_used)


def summarize(findings: Sequence[Finding]) -> list[OutputParity]:
    """Each output's worst figures."""
    by_name: dict[str, list[Finding]] = {}
    for finding in findings:
        by_name.setdefault(finding.name, []).append(finding)
    return [_summary(name, group) for name, group in by_name.items()]


def _summary(name: str, findings: list[Finding]) -> OutputParity:
    differences = [finding.difference for finding in findings]
    closest_call = worst(findings)
    # Each case has its own tolerance. Show the one that goes with the error that is shown.
    largest = max(findings, key=lambda finding: finding.difference.max_abs_error)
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
        smallest_atol=max(each.smallest_atol for each in differences),
        tolerance_used=closest_call.difference.tolerance_used,
        problem=next((each.problem for each in differences if each.problem), None),
    )
