"""Times models side by side, in sessions like those that users create."""

from __future__ import annotations

import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, runnable
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import CPU, Progress, RuntimeOptions
from onnxfuse.report.timing import Benchmark, CaseTiming, OpTime, Timing
from onnxfuse.run.deployments import deployments, installed_runtimes, require_provider
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Feed

T = TypeVar("T")
# Given the first model and its session, it gives each input with its label.
Feeds = Callable[[Path, Session], Iterable[tuple[str, Feed]]]

WARM_UP_RUNS = 2
FEWEST_ROUNDS = 7
TURN_SECONDS = 0.005  # a fast model runs several times in a turn, to outweigh the switch
PROFILED_RUNS = 3
RESAMPLES = 1000
# While the outcome is undecided, timing goes on for so many spells, or seconds.
_MOST_SPELLS, _PATIENCE = 3, 10.0
_MUCH = 1.15
_IN_CPU_TIME = "The machine was busy, so the speeds are in CPU time on one thread."
_DISTURBED = "The machine was busy, so the speeds may be far off."


@dataclass(frozen=True)
class Pace:
    seconds: float  # for each input
    rounds: int = FEWEST_ROUNDS
    threads: int | None = None
    profile: bool = False


def time_models(
    paths: Sequence[Path], options: RuntimeOptions, feeds: Feeds, pace: Pace
) -> Benchmark:
    """In each deployment environment, or else in each named runtime that is installed, or else in
    our own onnxruntime. Raises InputError if a model cannot be run.
    """
    with ExitStack() as stack:
        deployed = stack.enter_context(deployments(options))
        require_provider(deployed)
        usable = {path: stack.enter_context(runnable(path)) for path in paths}
        stopwatch = _Stopwatch(paths, usable, options.progress, feeds, pace)
        for runner in deployed:
            stopwatch.time_in(runner)
        for name in () if deployed else installed_runtimes(options):
            try:
                stopwatch.time_in(stack.enter_context(Runner(options, runtime=name)))
            except InputError as error:  # Nobody asked that it should run the original.
                stopwatch.notes.append(f"Nothing was timed in {name}, since {error}.")
        if not stopwatch.versions:
            stopwatch.time_in(stack.enter_context(Runner(options)))
    found, notes = stopwatch.cases, list(dict.fromkeys(stopwatch.notes))
    threads = 1 if found and all(each.in_cpu_time for each in found) else pace.threads
    labels = list(map(str, paths))
    return Benchmark(labels, stopwatch.provider, threads, stopwatch.versions[0], found, notes)


@dataclass
class _Stopwatch:
    """The clock counts the time that a run waits for a core, and long runs wait more often than
    short ones. So a busy machine is timed in CPU time, which takes one thread: others would spin.
    """

    paths: Sequence[Path]
    usable: Mapping[Path, Path]
    progress: Progress
    feeds: Feeds
    pace: Pace
    provider: str = "CPUExecutionProvider"
    cases: list[CaseTiming] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)

    def time_in(self, runner: Runner) -> None:
        threads = self.pace.threads
        has_a_way_out = runner.provider == CPU and threads in (None, 1)
        is_busy = runner.is_busy(threads)
        found = [] if is_busy and has_a_way_out else self._timed(runner, on_cpu=False)
        if is_busy or runner.is_busy(threads):
            found = self._timed(runner, on_cpu=True) if has_a_way_out else found
            self.notes.append(_IN_CPU_TIME if has_a_way_out else _DISTURBED)
        self.cases += found
        self.versions.append(runner.version)
        runner.close()

    def _timed(self, runner: Runner, *, on_cpu: bool) -> list[CaseTiming]:
        sessions, threads = [], 1 if on_cpu else self.pace.threads or 0
        for slot, path in enumerate(self.paths):
            self.progress(f"Loading {path}")
            interface, model = read_interface(load_model(path).model), self.usable[path]
            sessions.append(
                Session(
                    runner, model, optimize=True, interface=interface, slot=slot, threads=threads
                )
            )
            checked(sessions[-1].load(), path, runner)
        if runner.provider != CPU:
            self.provider = checked(sessions[0].provider(), self.paths[0], runner)
        timer, found = _Timer(list(map(str, self.paths)), sessions, self.pace, on_cpu), []
        for label, feed in self.feeds(self.paths[0], sessions[0]):
            self.progress(f"Timing {label}")
            found.append(CaseTiming(label, timer.measure(feed), runner.label, on_cpu))
        return found


def checked(result: T | Failure, label: object, runner: Runner) -> T:
    if not isinstance(result, Failure):
        return result
    if versions := result.too_new(runner.version):
        raise InputError(f"{label} {versions}; upgrade onnxruntime")
    hint = "; give its library with --custom-op-library" if result.unknown_op else ""
    raise InputError(f"{label} does not {result.stage} in {runner.label}: {result.message}{hint}")


@dataclass(frozen=True)
class _Timer:
    labels: list[str]
    sessions: list[Session]
    pace: Pace
    on_cpu: bool

    def measure(self, feed: Feed) -> list[Timing]:
        warm = []
        for session in self.sessions:
            self._checked(session, session.keep(feed))
            warm.append(min(self._checked(session, session.time(WARM_UP_RUNS))))
        runs = max(math.floor(TURN_SECONDS / max(*warm, 1e-5)), 1)
        rounds: list[list[list[float]]] = [[] for _ in self.sessions]
        patience = monotonic() + _PATIENCE
        for _ in range(_MOST_SPELLS):
            wanted, deadline = len(rounds[0]) + self.pace.rounds, monotonic() + self.pace.seconds
            while (done := len(rounds[0])) < wanted or monotonic() < deadline:
                # In alternating order, no model always finds the caches as another left them.
                for session in self.sessions[:: 1 if done % 2 else -1]:
                    seconds = session.time(runs, on_cpu=self.on_cpu)
                    rounds[session.slot].append(self._checked(session, seconds))
            timings = self._timings(np.array(rounds) * 1000)
            pairs = combinations(timings, 2)
            if monotonic() > patience or not any(is_undecided(*pair) for pair in pairs):
                break
        return [
            replace(own, ops=self._profile(session, feed)) if self.pace.profile else own
            for session, own in zip(self.sessions, timings, strict=True)
        ]

    def _timings(self, samples: Array) -> list[Timing]:
        return [
            Timing(
                self.labels[session.slot],
                own.size,
                float(np.median(own)),
                float(np.percentile(own, 95)),
                *speedup(np.median(samples[0], axis=1), np.median(own, axis=1)),
                load_ms=session.load_seconds * 1000,
            )
            for session, own in zip(self.sessions, samples, strict=True)
        ]

    def _checked(self, session: Session, result: T | Failure) -> T:
        return checked(result, self.labels[session.slot], session.runner)

    def _profile(self, timed: Session, feed: Feed) -> list[OpTime]:
        """In a session of its own, since profiling slows every run."""
        with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
            session = replace(timed, slot=len(self.sessions), profile=Path(folder, "ops"))
            self._checked(timed, session.keep(feed))
            self._checked(timed, session.time(1 + PROFILED_RUNS))
            events = Path(self._checked(timed, session.end_profile())).read_text("utf-8", "replace")
        return _time_by_op(json.loads(events))


def speedup(first: Any, other: Any) -> tuple[float, float, float]:
    """The median ratio of two times taken in the same round, with its 95% bootstrap interval.

    Pairing by round cancels what slows the whole machine for a while.
    """
    ratios = np.asarray(first) / np.asarray(other)
    resampled = np.random.default_rng(0).choice(ratios, (RESAMPLES, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return float(np.median(ratios)), float(low), float(high)


def is_undecided(one: Timing, other: Timing) -> bool:
    """Whether they may be as fast as each other, and may also differ by much."""
    least, most = other.speedup_low / one.speedup_high, other.speedup_high / one.speedup_low
    return least <= 1 <= most and max(most, 1 / least) > _MUCH


def _time_by_op(events: list[dict[str, Any]]) -> list[OpTime]:
    warm_up = next(event for event in events if event["name"] == "model_run")
    micros: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= warm_up["ts"] + warm_up["dur"]:
            op_type = event["args"]["op_name"]
            if op_type not in ("If", "Loop", "Scan"):  # their bodies' ops are listed themselves
                micros[op_type] += event["dur"]
                calls[op_type] += 1
    total = micros.total() or 1
    return [
        OpTime(op, round(calls[op] / PROFILED_RUNS), spent / PROFILED_RUNS / 1000, spent / total)
        for op, spent in micros.most_common()
    ]
