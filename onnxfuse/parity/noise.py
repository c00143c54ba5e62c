"""Measures how far the original's outputs move without any change to its mathematics."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.data.stepping import run_cases
from onnxfuse.files import runnable
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.options import Progress
from onnxfuse.parity.baseline import Baseline
from onnxfuse.parity.variants.float64 import widen
from onnxfuse.parity.variants.jitter import add_jitter
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs

JITTERED_RUNS = 3
_LOADS = 24
MOST_WIDENED_BYTES = 1 << 30
FLOAT64 = Variant("Running the original in float64", widen)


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
        self._usual: dict[tuple[str, Part], Spread] = {}
        self._other_runs: dict[Hashable, dict[Case, Outputs | Failure]] = defaultdict(dict)

    def at_a_glance(self, case: Case, name: str, part: Part) -> Spread:
        """From one disturbed run of this case, which is enough to explain most misses."""
        self._disturb([case], 1)
        return self._rounding[case][name, part]

    def from_rounding(self, case: Case, name: str, part: Part) -> Spread:
        expected = self._expected
        if (name, part) not in self._usual:
            self._disturb([*expected.usual, case], JITTERED_RUNS)
            # One case may escape by luck what moves the others. One ill-conditioned case, though,
            # must not loosen the rest: hence the median.
            spreads = [self._rounding[each][name, part] for each in expected.usual]
            self._usual[name, part] = Spread(
                statistics.median_high(spread.peak for spread in spreads),
                statistics.median_high(spread.rms for spread in spreads),
            )
        self._disturb([case], JITTERED_RUNS)
        usual, scale = self._usual[name, part], expected.scale(expected.usual[0], name, part)
        share = min(expected.scale(case, name, part) / scale, 1) if case.probe and scale else 1
        return self._rounding[case][name, part] | Spread(share * usual.peak, share * usual.rms)

    def optimized(self, case: Case, runner: Runner) -> Outputs | None:
        """The original at a runtime's default level, which may be wrong. None if it fails."""
        return self._kept(runner, case, lambda: self._at_default_level(runner))

    def fails_optimized(self, case: Case, like: Failure, runner: Runner) -> bool:
        """Whether the original fails at the default level too.

        Which buffers onnxruntime shares between shapes of one name differs from load to load.
        """
        if like.stage == "load" and runner is self._runner:
            return self._fails_to_load
        loads = _LOADS if like.is_shared_buffer else 0
        results = (next(run_cases(self._at_default_level(runner), [case])) for _ in range(loads))
        return not self.optimized(case, runner) or any(isinstance(r, Failure) for r in results)

    def _at_default_level(self, runner: Runner) -> Session:
        self._progress("Running the original at the default level")
        path, interface = self._original.runnable_path, self._original.interface
        # A budget asks while the candidate is still running there.
        slot = int(runner is not self._runner)
        return Session(runner, path, optimize=True, interface=interface, slot=slot)

    @cached_property
    def _fails_to_load(self) -> bool:
        """The file as it is: a failing run, or a failing copy with our marks, is no excuse."""
        with runnable(self._original.path) as path:
            return Session(self._runner, path, optimize=True).load() is not None

    def exact(self, case: Case) -> Outputs | None:
        """The original in float64. None if it cannot be run so."""
        if self._original.weight_bytes > MOST_WIDENED_BYTES:
            return None
        return self._kept(FLOAT64, case, lambda: self._session_of(FLOAT64))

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
        self, key: Hashable, case: Case, start: Callable[[], Session | None]
    ) -> Outputs | None:
        """One session runs all the cases, since a second would have to load the model again."""
        if case not in (kept := self._other_runs[key]):
            missing = [each for each in self._expected.results if each not in kept]
            kept.update(dict.fromkeys(missing, Failure("load", "error", "it has no such form")))
            if session := start():
                kept.update(self._expected.results_of(session, missing))
                session.runner.release(session.slot)
        return None if isinstance(result := kept[case], Failure) else result

    def _session_of(self, variant: Variant) -> Session | None:
        self._progress(variant.purpose)
        model = self._original.load_seeded(self._original.path)
        return Session(self._runner, model) if variant.original(model) else None

    def _jittered(self, seed: int) -> Session | None:
        """Each of its runs rounds a little differently. None if the model has nothing to round."""
        if seed not in self._sessions:
            purpose = "Measuring the original's own rounding noise"
            self._sessions[seed] = self._session_of(
                Variant(purpose, partial(add_jitter, seed=seed))
            )
        return self._sessions[seed]

    def _disturb(self, cases: list[Case], runs: int) -> None:
        """See that each of the cases has had this many disturbed runs."""
        if all(self._runs[case] >= runs for case in cases):
            return
        expected, is_random = self._expected, bool(self._original.random_ops)
        pieces = [(n, part) for n in expected.outputs for part in (WHOLE, *expected.parts(n))]
        # A random op's numbers depend on every earlier run of its session.
        cases = list(expected.results) if is_random else list(dict.fromkeys(cases))
        for run in range(runs):
            if not (due := [case for case in cases if self._runs[case] == run]):
                continue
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
