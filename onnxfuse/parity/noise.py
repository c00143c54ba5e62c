"""Measures how far the original's outputs move without any change to its mathematics."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.data.stepping import run_cases
from onnxfuse.files import runnable
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.options import Progress
from onnxfuse.parity.baseline import Baseline
from onnxfuse.parity.variants.jitter import add_jitter
from onnxfuse.parity.variants.widening import widen
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs

JITTERED_RUNS = 3
_LOADS = 24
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
        self, original: Original, expected: Baseline, runner: Runner, progress: Progress
    ) -> None:
        self._original, self._expected = original, expected
        self._runner, self._progress = runner, progress
        self._rounding: dict[Case, dict[tuple[str, Part], Spread]] = {}
        self._sessions: dict[int, Session | None] = {}
        self._runs: Counter[Case] = Counter()
        self._optimized: dict[Case, Outputs | Failure] = {}
        self._exact: dict[Case, Outputs | Failure] = {}

    def at_a_glance(self, case: Case, name: str, part: Part) -> Spread:
        """From one disturbed run of this case, which is enough to explain most misses."""
        self._disturb([case], 1)
        return self._rounding[case][name, part]

    def from_rounding(self, case: Case, name: str, part: Part) -> Spread:
        self._disturb([*self._expected.usual, case], JITTERED_RUNS)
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

        def run(cases: list[Case]) -> Results:
            self._progress("Running the original at the default level")
            return self._at_default_level(cases)

        return self._kept(self._optimized, case, run)

    def fails_optimized(self, case: Case, like: Failure) -> bool:
        """Whether the original fails at the default level too.

        Which buffers onnxruntime shares between shapes of one name differs from load to load.
        """
        if like.stage == "load":
            return self._fails_to_load
        loads = _LOADS if like.is_shared_buffer else 0
        results = (self._at_default_level([case])[0] for _ in range(loads))
        return self.optimized(case) is None or any(isinstance(each, Failure) for each in results)

    def _at_default_level(self, cases: list[Case]) -> Results:
        session = Session(self._runner, self._original.runnable_path, optimize=True)
        return list(run_cases(session, cases))

    @cached_property
    def _fails_to_load(self) -> bool:
        """The file as it is: a failing run, or a failing copy with our marks, is no excuse."""
        with runnable(self._original.path) as path:
            return Session(self._runner, path, optimize=True).load() is not None

    def exact(self, case: Case) -> Outputs | None:
        """The original in float64. None if it cannot be run so."""

        def run(cases: list[Case]) -> Results:
            self._progress("Running the original in float64")
            if self._original.weight_bytes <= MOST_WIDENED_BYTES:
                model = self._original.load_seeded(self._original.path)
                if widen(model):
                    return list(run_cases(Session(self._runner, model), cases))
            return [Failure("load", "error", "it has no float64 form")] * len(cases)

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
        self, kept: dict[Case, Outputs | Failure], case: Case, run: Callable[[list[Case]], Results]
    ) -> Outputs | None:
        if case not in kept:
            missing = [each for each in self._expected.results if each not in kept]
            kept.update(zip(missing, run(missing), strict=True))
        return None if isinstance(result := kept[case], Failure) else result

    def _jittered(self, seed: int) -> Session | None:
        """Each of its runs rounds a little differently. None if the model has nothing to round."""
        if seed not in self._sessions:
            model = self._original.load_seeded(self._original.path)
            self._sessions[seed] = Session(self._runner, model) if add_jitter(model, seed) else None
        return self._sessions[seed]

    def _disturb(self, cases: list[Case], runs: int) -> None:
        """See that each of the cases has had this many disturbed runs."""
        expected, is_random = self._expected, bool(self._original.random_ops)
        pieces = [(n, part) for n in expected.outputs for part in (WHOLE, *expected.parts(n))]
        # A random op's numbers depend on every earlier run of its session.
        cases = list(expected.results) if is_random else list(dict.fromkeys(cases))
        for run in range(runs):
            if not (due := [case for case in cases if self._runs[case] == run]):
                continue
            self._progress("Measuring the original's own rounding noise")
            # Expected outputs from elsewhere differ from the model's own by more than noise.
            own, session = self._original.results(due), self._jittered(run * is_random)
            session = replace(session) if session and is_random else session
            moved = run_cases(session, due) if session else own
            for case, plain, result in zip(due, own, moved, strict=True):
                self._runs[case] += 1
                spreads = self._rounding.setdefault(case, dict.fromkeys(pieces, Spread()))
                if not (isinstance(result, Failure) or isinstance(plain, Failure)):
                    for piece in pieces:
                        spreads[piece] |= self.shown_by(result, case, *piece, plain)
