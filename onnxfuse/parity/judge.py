"""Decides whether a candidate's outputs differ from the original's by more than rounding."""

from __future__ import annotations

import math
from dataclasses import replace

from onnxfuse.data.case import Case
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.options import RunOptions
from onnxfuse.parity.baseline import Baseline, SideBySide
from onnxfuse.parity.finding import Allowance, Finding
from onnxfuse.parity.noise import Noise, Spread
from onnxfuse.parity.tolerance import Tolerance, choose_tolerance
from onnxfuse.run.values import Difference, Outputs, flatten, incomparable

# How many times the measured noise is allowed. The mean over many elements varies little from
# one run to the next, so it is held closer than the largest error.
PEAK_MARGIN = 5.0
RMS_MARGIN = 2.5
MANY_ELEMENTS = 1000
# The same margins, as a share, where both models are measured against a float64 run.
EXACT_SHARE = 0.6
# As shares of the signal: an allowance above the first proves nothing, unless the error is below
# the second.
LARGEST_ALLOWANCE, SMALL_ERROR = 0.7, 0.02


class Judge:
    """Noise is only allowed for, and so only measured, when a default tolerance is missed."""

    def __init__(self, expected: Baseline, options: RunOptions, noise: Noise) -> None:
        self.expected, self.noise = expected, noise
        self._options = options

    def findings(
        self,
        case: Case,
        name: str,
        outputs: Outputs,
        optimized: bool,
        against: Outputs | None = None,
        *,
        strictly: bool = False,
    ) -> list[Finding]:
        """For the whole output, and for each part that has a scale of its own.

        `strictly` allows for no noise, and so measures none.
        """
        pair = self.expected.paired(case, name, outputs, against)
        whole = self._by_default(case, name, WHOLE, pair, optimized)
        if problem := pair.other_count or self.expected.padding_fault(case, name, outputs):
            whole = replace(whole, difference=incomparable(problem))
        found = [whole if strictly else self._excused(whole, pair, outputs)]
        if (
            found[0].passed
            and whole.tolerance.adjustable
            and 0 < whole.difference.max_abs_error < math.inf
        ):
            for part in self.expected.parts(name):
                if part.fits(pair.expected):
                    missed = self._by_default(case, name, part, pair, optimized)
                    finding = missed if strictly else self._excused(missed, pair, outputs)
                    found += (
                        [] if finding.drowned and self._is_residue(finding, whole) else [finding]
                    )
        return found

    def allowing_for(self, original: Outputs, finding: Finding, outputs: Outputs) -> Finding:
        """Allow as much as another runtime moves the original's own outputs."""
        if finding.passed or not finding.tolerance.adjustable:
            return finding
        spread = self.noise.shown_by(original, finding.case, finding.name, finding.part)
        pair = self.expected.paired(finding.case, finding.name, outputs)
        return self._allowing(spread, finding, pair, "rounding")

    def _by_default(
        self, case: Case, name: str, part: Part, pair: SideBySide, optimized: bool
    ) -> Finding:
        dtype, scale = flatten(pair.expected).dtype, self.expected.scale(case, name, part)
        narrowest = part.narrowest or self.expected.outputs[name].precision.narrowest
        is_delicate = case.probe or (part != WHOLE and not part.narrowest)
        tolerance = choose_tolerance(self._options, name, dtype, scale, narrowest, is_delicate)
        return Finding(case, name, optimized, _measured(pair, part, tolerance), tolerance, part)

    def _excused(self, missed: Finding, pair: SideBySide, outputs: Outputs) -> Finding:
        if missed.passed or not missed.tolerance.adjustable:
            return missed
        case, name, part = missed.case, missed.name, missed.part
        glance = self._allowing(self.noise.at_a_glance(case, name, part), missed, pair, "rounding")
        if glance.passed and not glance.drowned:
            return glance
        spread = self.noise.from_rounding(case, name, part)
        found = self._allowing(spread, missed, pair, "rounding")
        if (found.passed and not found.drowned) or not self.expected.is_own:
            return found
        exact = self._beside_exact(missed, outputs)
        if exact and exact.passed and not (exact.drowned and found.passed):
            return exact
        # Only here: a fault in onnxruntime's optimiser must not excuse the same one in the file.
        if missed.optimized and not found.passed and (moved := self.noise.optimized(case)):
            spread |= self.noise.shown_by(moved, case, name, part)
            return self._allowing(spread, missed, pair, "runtime")
        return found

    def _beside_exact(self, missed: Finding, outputs: Outputs) -> Finding | None:
        """A result that is as near to a float64 run as the original is has not failed."""
        case, name, part = missed.case, missed.name, missed.part
        if self.expected.padding_fault(case, name, outputs) or not (
            exact := self.noise.exact(case)
        ):
            return None
        own = self.noise.shown_by(exact, case, name, part)
        pair = self.expected.paired(case, name, outputs, exact)
        if pair.other_count:
            return None
        found = replace(missed, difference=_measured(pair, part, missed.tolerance))
        if not found.passed:
            spread = Spread(EXACT_SHARE * own.peak, EXACT_SHARE * own.rms)
            found = self._allowing(spread, found, pair, "float64")
        shown = found.difference if missed.difference.problem else missed.difference
        difference = replace(shown, tolerance_used=found.used, problem=found.difference.problem)
        return replace(found, difference=difference, allowance="float64")

    def _allowing(
        self, spread: Spread, missed: Finding, pair: SideBySide, why: Allowance
    ) -> Finding:
        case, name, part, tolerance = missed.case, missed.name, missed.part, missed.tolerance
        if missed.difference.problem:
            excused = replace(missed, difference=Difference(), allowance=why, drowned=True)
            return excused if spread.unstable else missed
        many = flatten(part.of(pair.actual)).size >= MANY_ELEMENTS
        rms = (RMS_MARGIN if many else PEAK_MARGIN) * spread.rms
        atol = max(tolerance.atol, PEAK_MARGIN * spread.peak)
        widened = replace(tolerance, atol=atol, rms=max(tolerance.rms, rms))
        if widened == tolerance:
            return missed
        difference, signal = _measured(pair, part, widened), self.expected.signal(case, name, part)
        drowned = rms > LARGEST_ALLOWANCE * signal and difference.rms_error > SMALL_ERROR * signal
        return replace(
            missed,
            difference=difference,
            tolerance=widened,
            allowance=why,
            noise_share=rms / (self.expected.scale(case, name, part) or 1),
            drowned=drowned and difference.passed,
        )

    def _is_residue(self, part: Finding, whole: Finding) -> bool:
        """Whether a part is only what rounding leaves of values that cancel, in a quiet model."""
        case, name, allowed = whole.case, whole.name, whole.tolerance.rms
        is_quiet = self.noise.from_rounding(case, name, WHOLE).rms <= allowed
        return is_quiet and self.expected.scale(case, name, part.part) <= whole.tolerance.atol


def _measured(pair: SideBySide, part: Part, tolerance: Tolerance) -> Difference:
    difference = pair.difference(part, rtol=tolerance.rtol, atol=tolerance.atol)
    return replace(difference, tolerance_used=tolerance.used(difference))
