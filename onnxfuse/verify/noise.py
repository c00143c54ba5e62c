"""Measures how far the original's outputs move without any change to its mathematics."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxfuse.files import stage_model
from onnxfuse.options import Progress
from onnxfuse.verify.comparison import compare
from onnxfuse.verify.expectation import Expectation
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.jitter import add_jitter
from onnxfuse.verify.original import Original
from onnxfuse.verify.runner import Outputs, Runner

JITTERED_RUNS = 3
Results = Sequence[Outputs | Failure]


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
        self._feeds = [case.feed for case in expected.cases]

    def from_rounding(self, case: Case, name: str) -> Spread:
        return self._rounding[case, name]

    def from_runtime(self, case: Case, name: str) -> Spread:
        """What onnxruntime's own optimisations do to the original. They are not always right."""
        return self._spread(case, name, [self._optimized])

    def shown_by(self, outputs: Outputs, case: Case, name: str) -> Spread:
        """How far another run of the original is from the expected one."""
        wanted = self._expected.value(case, name)
        move = compare(wanted, self._expected.view(case, name, outputs), rtol=0, atol=0)
        return Spread(unstable=True) if move.problem else Spread(move.max_abs_error, move.rms_error)

    def fails_when_optimized(self, case: Case) -> bool:
        return isinstance(self._optimized[self._expected.cases.index(case)], Failure)

    @cached_property
    def _optimized(self) -> Results:
        self._progress("Running the original at the default level")
        return self._runner.run(self._original.runnable_path, self._feeds, optimize=True)

    @cached_property
    def _rounding(self) -> dict[tuple[Case, str], Spread]:
        self._progress("Measuring the original's own rounding noise")
        runs = self._jittered_runs()
        spreads: dict[tuple[Case, str], Spread] = {}
        for name in self._expected.names:
            own = {case: self._spread(case, name, runs) for case in self._expected.cases}
            # One case may escape by luck what moves the others. One ill-conditioned case,
            # though, must not loosen the rest: hence the median.
            usual = Spread(
                statistics.median_high(spread.peak for spread in own.values()),
                statistics.median_high(spread.rms for spread in own.values()),
            )
            spreads |= {(case, name): spread | usual for case, spread in own.items()}
        return spreads

    def _jittered_runs(self) -> list[Results]:
        # A second pass in one session would also advance the model's own random ops.
        sessions = JITTERED_RUNS if self._original.random_ops else 1
        feeds, count = self._feeds * (JITTERED_RUNS // sessions), len(self._feeds)
        results: list[Outputs | Failure] = []
        for seed in range(sessions):
            model = self._original.load_seeded(self._original.path)
            if add_jitter(model, seed):
                with stage_model(model, None) as staged:
                    results += self._runner.run(staged.path, feeds)
        return [results[start : start + count] for start in range(0, len(results), count)]

    def _spread(self, case: Case, name: str, runs: list[Results]) -> Spread:
        spread = Spread()
        for run in runs:
            if not isinstance(result := run[self._expected.cases.index(case)], Failure):
                spread |= self.shown_by(result, case, name)
        return spread
