"""Times models side by side, in sessions like those that users create."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, runnable
from onnxfuse.graph.interface import read_interface
from onnxfuse.options import CPU, RuntimeOptions
from onnxfuse.report.timing import Benchmark, CaseTiming, OpTime, Timing
from onnxfuse.run.deployments import deployments, require_provider
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Feed

T = TypeVar("T")
# Given the first model and its session, it gives each input with its label.
Feeds = Callable[[Path, Session], Iterable[tuple[str, Feed]]]

WARM_UP_RUNS = 2
FEWEST_ROUNDS = 7
TURN_SECONDS = 0.005  # a fast model runs several times in a turn, to outweigh the switch
PROFILED_RUNS = 3
RESAMPLES = 1000


@dataclass(frozen=True)
class Pace:
    seconds: float  # for each input
    rounds: int = FEWEST_ROUNDS
    threads: int | None = None
    profile: bool = False


def time_models(
    paths: Sequence[Path], options: RuntimeOptions, feeds: Feeds, pace: Pace
) -> Benchmark:
    """Raises InputError if a model cannot be run."""
    with ExitStack() as stack:
        # Deployment environments take the place of our own onnxruntime.
        runners = stack.enter_context(deployments(options))
        require_provider(runners)
        runners = runners or [stack.enter_context(Runner(options))]
        provider = "CPUExecutionProvider"
        usable = [stack.enter_context(runnable(path)) for path in paths]
        results = []
        for runner in runners:
            sessions = []
            for slot, path in enumerate(paths):
                options.progress(f"Loading {path}")
                interface, threads = read_interface(load_model(path).model), pace.threads or 0
                session = Session(
                    runner,
                    usable[slot],
                    optimize=True,
                    interface=interface,
                    slot=slot,
                    threads=threads,
                )
                checked(session.load(), path, runner)
                sessions.append(session)
            if runner.provider != CPU:
                provider = checked(sessions[0].provider(), paths[0], runner)
            timer = _Timer(list(map(str, paths)), sessions, pace)
            for label, feed in feeds(paths[0], sessions[0]):
                options.progress(f"Timing {label}")
                results.append(CaseTiming(label, timer.measure(feed), runner.label))
            runner.close()
        return Benchmark(list(map(str, paths)), provider, pace.threads, runners[0].version, results)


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

    def measure(self, feed: Feed) -> list[Timing]:
        warm = []
        for session in self.sessions:
            self._checked(session, session.keep(feed))
            warm.append(min(self._checked(session, session.time(WARM_UP_RUNS))))
        runs = max(math.floor(TURN_SECONDS / max(*warm, 1e-5)), 1)
        rounds: list[list[list[float]]] = [[] for _ in self.sessions]
        deadline = time.monotonic() + self.pace.seconds
        while (done := len(rounds[0])) < self.pace.rounds or time.monotonic() < deadline:
            # The order alternates, so that no model always finds the caches as another left them.
            for session in self.sessions[:: 1 if done % 2 else -1]:
                rounds[session.slot].append(self._checked(session, session.time(runs)))
        samples = np.array(rounds) * 1000
        return [
            Timing(
                self.labels[session.slot],
                own.size,
                float(np.median(own)),
                float(np.percentile(own, 95)),
                *speedup(np.median(samples[0], axis=1), np.median(own, axis=1)),
                load_ms=session.load_seconds * 1000,
                ops=self._profile(session, feed) if self.pace.profile else [],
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
