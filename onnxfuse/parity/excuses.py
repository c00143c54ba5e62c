"""Every reason for which a candidate may miss a default tolerance, or fail to run, and pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxfuse.data.case import Case
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.parity.baseline import SideBySide
from onnxfuse.parity.criterion import Criterion, Run
from onnxfuse.parity.finding import Allowance, Finding
from onnxfuse.parity.noise import Spread
from onnxfuse.parity.tolerance import Tolerance
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Difference, Outputs, flatten, is_float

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

# From a candidate's results, how each output on each case compares once ties are set aside.
FindTies = Callable[[Run, Mapping[Case, Outputs]], Mapping[tuple[Case, str], Finding]]


@dataclass
class Doubt:
    """One output, or a part of it, that needs an excuse on one case."""

    missed: Finding  # by the default tolerance
    whole: Finding
    outputs: Outputs
    pair: SideBySide
    best: Finding | None = None  # the most that an excuse has made of it
    is_closed: bool = False

    @property
    def finding(self) -> Finding:
        return self.best or self.missed

    @property
    def piece(self) -> tuple[Case, str, Part]:
        return self.missed.case, self.missed.name, self.missed.part


@dataclass
class _Hearing:
    run: Run
    doubts: Sequence[Doubt]
    find_ties: FindTies | None

    def is_decided(self, doubt: Doubt) -> bool:
        return self.run.baseline.outputs[doubt.missed.name].decided

    @cached_property
    def ties(self) -> Mapping[tuple[Case, str], Finding]:
        """One experiment serves all the doubts that are left."""
        left = (each for each in self.doubts if not each.is_closed and self.is_decided(each))
        results = {each.missed.case: each.outputs for each in left}
        return self.find_ties(self.run, results) if self.find_ties else {}


def _like_for_like(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """The runtime does the same to the original, which is what the user has today.

    The later excuses start from whichever of the two runs of the original is nearer.
    """
    run, missed, (case, name, part) = hearing.run, doubt.missed, doubt.piece
    if run.optimized and not _pads_wrongly(doubt, run) and (there := run.beside(case)):
        pair = run.baseline.paired(case, name, doubt.outputs, there)
        alike = replace(missed, difference=measured(pair, part, missed.tolerance))
        if alike.used < missed.used and not pair.other_count:
            doubt.missed, doubt.pair = alike, pair
    # A tolerance that the user has set is never widened.
    doubt.is_closed = not missed.tolerance.adjustable
    return doubt.missed


def _slight_rounding(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """One disturbed run of the original explains most misses."""
    found = _allowing(hearing.run.noise.at_a_glance(*doubt.piece), doubt, hearing, "rounding")
    # A choice that flips in that run would excuse every other choice.
    may_have_flipped = hearing.is_decided(doubt) and (
        not is_float(flatten(doubt.pair.expected).dtype)
        or found.tolerance.atol > SMALL_ERROR * hearing.run.baseline.signal(*doubt.piece)
    )
    return None if found.drowned or may_have_flipped else found


def _tie(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """The scores are equal up to rounding, and given the candidate's, the original chooses alike.

    Where this can be tried, it has the last word: it allows for rounding too.
    """
    if not hearing.is_decided(doubt) or not (found := hearing.ties.get(doubt.piece[:2])):
        return None
    doubt.is_closed = True
    return found if found.passed else None


def _amplified_rounding(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """The original moves as much when its operands are disturbed in their last digits."""
    return _allowing(hearing.run.noise.from_rounding(*doubt.piece), doubt, hearing, "rounding")


def _as_near_to_float64(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    run, missed, (case, name, part) = hearing.run, doubt.missed, doubt.piece
    if not run.baseline.is_own or _pads_wrongly(doubt, run) or not (exact := run.noise.exact(case)):
        return None
    pair = run.baseline.paired(case, name, doubt.outputs, exact)
    if pair.other_count:
        return None
    found = replace(missed, difference=measured(pair, part, missed.tolerance))
    if not found.passed:
        own = run.noise.shown_by(exact, *doubt.piece)
        spread = Spread(EXACT_SHARE * own.peak, EXACT_SHARE * own.rms)
        found = _allowing(spread, replace(doubt, missed=found, pair=pair), hearing, "float64")
    shown = found.difference if missed.difference.problem else missed.difference
    difference = replace(shown, tolerance_used=found.used, problem=found.difference.problem)
    return replace(found, difference=difference, allowance="float64") if found.passed else None


def _moved_by_the_runtime(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """Never with optimisation off: a fault of the runtime must not excuse the same in the file."""
    run = hearing.run
    if doubt.finding.passed or not run.optimized or not (there := run.beside(doubt.missed.case)):
        return None
    spread = run.noise.from_rounding(*doubt.piece) | run.noise.shown_by(there, *doubt.piece)
    return _allowing(spread, doubt, hearing, "rounding" if run.runtime else "runtime")


def _residue(doubt: Doubt, hearing: _Hearing) -> Finding | None:
    """A part is only what rounding leaves of values that cancel, in a quiet model."""
    run, allowed, (case, name, part) = hearing.run, doubt.whole.tolerance, doubt.piece
    if part == WHOLE or not doubt.finding.drowned:
        return None
    is_quiet = run.noise.from_rounding(case, name, WHOLE).rms <= allowed.rms
    if is_quiet and run.baseline.scale(*doubt.piece) <= allowed.atol:
        return replace(doubt.missed, difference=Difference())
    return None


# The cheapest come first, since each costs a session. The first that holds ends the search.
EXCUSES: Sequence[Callable[[Doubt, _Hearing], Finding | None]] = (
    _like_for_like,
    _slight_rounding,
    _tie,
    _amplified_rounding,
    _as_near_to_float64,
    _moved_by_the_runtime,
    _residue,
)


def excuse(doubts: Sequence[Doubt], run: Run, find_ties: FindTies | None) -> None:
    """Leaves each doubt with its final finding. A pass that proves nothing is only a fallback."""
    hearing = _Hearing(run, doubts, find_ties)
    for reason in EXCUSES:
        for doubt in doubts:
            if not doubt.is_closed and (found := reason(doubt, hearing)):
                holds = found.passed and not found.drowned
                doubt.best = found if holds or not doubt.finding.passed else doubt.best
                doubt.is_closed |= holds


def fails_alike(run: Run, criterion: Criterion, case: Case, failure: Failure) -> bool:
    """The one excuse for giving no result: in that runtime the original gives none either."""
    may_excuse = run.runtime or (run.optimized and criterion.is_exact and run.baseline.is_own)
    return bool(may_excuse) and run.noise.fails_optimized(case, failure, run.runner)


def measured(pair: SideBySide, part: Part, tolerance: Tolerance) -> Difference:
    difference = pair.difference(part, rtol=tolerance.rtol, atol=tolerance.atol)
    return replace(difference, tolerance_used=tolerance.used(difference))


def _pads_wrongly(doubt: Doubt, run: Run) -> bool:
    return bool(run.baseline.padding_fault(doubt.missed.case, doubt.missed.name, doubt.outputs))


def _allowing(spread: Spread, doubt: Doubt, hearing: _Hearing, why: Allowance) -> Finding:
    missed, pair, baseline = doubt.missed, doubt.pair, hearing.run.baseline
    if missed.difference.problem:
        excused = replace(missed, difference=Difference(), allowance=why, drowned=True)
        return excused if spread.unstable else missed
    tolerance, values = missed.tolerance, flatten(missed.part.of(pair.actual))
    are_choices = hearing.is_decided(doubt) and not is_float(values.dtype)
    many = values.size >= MANY_ELEMENTS and not are_choices
    rms = (RMS_MARGIN if many else PEAK_MARGIN) * spread.rms
    atol = max(tolerance.atol, PEAK_MARGIN * spread.peak)
    widened = replace(tolerance, atol=atol, rms=max(tolerance.rms, rms))
    if widened == tolerance:
        return missed
    if are_choices:  # One that flips sets the peak, so only the mean tells how many may.
        widened = replace(widened, rms=rms, rel_l2=0)
    difference, signal = measured(pair, missed.part, widened), baseline.signal(*doubt.piece)
    drowned = rms > LARGEST_ALLOWANCE * signal and difference.rms_error > SMALL_ERROR * signal
    return replace(
        missed,
        difference=difference,
        tolerance=widened,
        allowance=why,
        noise_share=rms / (baseline.scale(*doubt.piece) or 1),
        drowned=drowned and difference.passed,
    )
