"""Measures how far the original's outputs move without any change to its mathematics."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from onnxfuse.files import stage_model
from onnxfuse.options import Progress
from onnxfuse.verify.expectation import Expectation
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.jitter import add_jitter
from onnxfuse.verify.original import Original
from onnxfuse.verify.outputs.parts import WHOLE, Part
from onnxfuse.verify.runner import Feed, Outputs, Runner
from onnxfuse.verify.widening import widen

JITTERED_RUNS = 3
MOST_WIDENED_BYTES = 1 << 30
Results = list[Outputs | Failure]


@dataclass(frozen=True)
class Spread:
    """How far one output moved on one case."""

    peak: float = 0.0
    rms: float = 0.0
    unstable: bool = False  # its shape, its NaN positions or its strings changed

    def __or__(self, other: Spread) -> Spread:
        unstable = self.unstable or other.unstable
        return Spread(max(self.peak, other.peak), max(self.rms, other.rms), unstable)


class Noise:
    """Each measurement costs a session, so it is only made when it is asked for."""

    def __init__(
        self, original: Original, expected: Expectation, runner: Runner, progress: Progress
    ) -> None:
        self._original, self._expected = original, expected
        self._runner, self._progress = runner, progress
        self._rounding: dict[Case, dict[tuple[str, Part], Spread]] = {}
        self._optimized: dict[Case, Outputs | Failure] = {}
        self._exact: dict[Case, Outputs | Failure] = {}

    def from_rounding(self, case: Case, name: str, part: Part) -> Spread:
        if case not in self._rounding:
            self._measure_rounding([c for c in self._expected.results if c not in self._rounding])
        # One case may escape by luck what moves the others. One ill-conditioned case, though,
        # must not loosen the rest: hence the median.
        expected = self._expected
        usual = [self._rounding[each][name, part] for each in expected.usual]
        scale = expected.scale(expected.usual[0], name, part)
        share = min(expected.scale(case, name, part) / scale, 1) if case.probe and scale else 1
        return self._rounding[case][name, part] | Spread(
            share * statistics.median_high(spread.peak for spread in usual),
            share * statistics.median_high(spread.rms for spread in usual),
        )

    def optimized(self, case: Case) -> Outputs | None:
        """The original at the default level, which is not always right. None if it fails."""

        def run(feeds: list[Feed]) -> Results:
            self._progress("Running the original at the default level")
            return self._runner.run(self._original.runnable_path, feeds, optimize=True)

        return self._kept(self._optimized, case, run)

    def exact(self, case: Case) -> Outputs | None:
        """The original in float64. None if it cannot be run so."""

        def run(feeds: list[Feed]) -> Results:
            self._progress("Running the original in float64")
            if self._original.weight_bytes <= MOST_WIDENED_BYTES:
                model = self._original.load_seeded(self._original.path)
                if widen(model):
                    with stage_model(model, None) as staged:
                        return self._runner.run(staged.path, feeds)
            return [Failure("load", "error", "it has no float64 form")] * len(feeds)

        return self._kept(self._exact, case, run)

    def shown_by(
        self, outputs: Outputs, case: Case, name: str, part: Part, against: Outputs | None = None
    ) -> Spread:
        """How far another run of the original is from the expected one."""
        pair = self._expected.paired(case, name, outputs, against)
        move = pair.difference(part)
        if move.problem or pair.other_count:
            return Spread(unstable=True)
        return Spread(move.max_abs_error, move.rms_error)

    def _kept(
        self, kept: dict[Case, Outputs | Failure], case: Case, run: Callable[[list[Feed]], Results]
    ) -> Outputs | None:
        if case not in kept:
            missing = [each for each in self._expected.results if each not in kept]
            kept.update(zip(missing, run([each.feed for each in missing]), strict=True))
        return None if isinstance(result := kept[case], Failure) else result

    def _measure_rounding(self, cases: list[Case]) -> None:
        self._progress("Measuring the original's own rounding noise")
        expected = self._expected
        pieces = [
            (name, part) for name in expected.outputs for part in (WHOLE, *expected.parts(name))
        ]
        self._rounding |= {case: dict.fromkeys(pieces, Spread()) for case in cases}
        # Expected outputs that came from elsewhere differ from the model's own by more than noise.
        own = dict(zip(cases, self._original.results(cases), strict=True))
        # A second pass in one session would also advance the model's own random ops.
        sessions = JITTERED_RUNS if self._original.random_ops else 1
        for seed in range(sessions):
            model = self._original.load_seeded(self._original.path)
            if not add_jitter(model, seed):
                return
            with stage_model(model, None) as staged:
                failure = self._runner.load(staged.path)
                for case in cases * (JITTERED_RUNS // sessions):
                    result, plain = failure or self._runner.execute(case.feed), own[case]
                    if not (isinstance(result, Failure) or isinstance(plain, Failure)):
                        for piece in pieces:
                            self._rounding[case][piece] |= self.shown_by(
                                result, case, *piece, plain
                            )
