"""Times models side by side, in sessions like those that users create."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, runnable
from onnxfuse.options import CPU, RunOptions
from onnxfuse.report.timing import Benchmark, CaseTiming, OpTime, Timing
from onnxfuse.verify.environments import deployments, require_provider
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.graphs import inline_functions
from onnxfuse.verify.inputs.beside import read_settings
from onnxfuse.verify.inputs.case import BENCH_RECIPE, PARITY_RECIPES, Case
from onnxfuse.verify.inputs.given import given_cases, is_complete
from onnxfuse.verify.inputs.invent import Inventor
from onnxfuse.verify.inputs.survey import survey_inputs
from onnxfuse.verify.interface import Interface, read_interface
from onnxfuse.verify.runner import Feed, Outputs, Runner, encode

WARM_UP_RUNS = 2
FEWEST_ROUNDS = 7
TURN_SECONDS = 0.005  # a fast model runs several times in a turn, to outweigh the switch
PROFILED_RUNS = 3
RESAMPLES = 1000


@dataclass(frozen=True)
class _Model:
    slot: int
    label: str
    path: Path
    interface: Interface
    load_seconds: float


def bench(
    paths: Sequence[Path],
    options: RunOptions,
    *,
    threads: int | None = None,
    profile: bool = False,
    seconds: float = 3.0,
    rounds: int = FEWEST_ROUNDS,
) -> Benchmark:
    """Time each model on each input. The models take turns for `seconds` on every input.

    Raises InputError if a model cannot be run.
    """
    if not paths:
        raise InputError("there is no model to time")
    if threads is not None and threads < 1:
        raise InputError(f"--threads must be at least 1, not {threads}")
    with ExitStack() as stack:
        # Deployment environments take the place of our own onnxruntime.
        runners = stack.enter_context(deployments(options))
        require_provider(runners)
        runners = runners or [stack.enter_context(Runner(options))]
        provider = "CPUExecutionProvider"
        usable = [stack.enter_context(runnable(path)) for path in paths]
        results = []
        for runner in runners:
            models = []
            for slot, path in enumerate(paths):
                options.progress(f"Loading {path}")
                interface = read_interface(load_model(path).model)
                runner.outputs = list(interface.outputs)
                loaded = runner.open(slot, usable[slot], optimize=True, threads=threads or 0)
                seconds_to_load = _checked(loaded, path, runner)
                models.append(_Model(slot, str(path), usable[slot], interface, seconds_to_load))
            if runner.provider != CPU:
                provider = _checked(runner.call("load", "provider", 0), paths[0], runner)
            timer = _Timer(runner, models, threads or 0, rounds)
            for case in _cases(models[0], options, runner):
                options.progress(f"Timing {case.label}")
                timings = timer.measure(case, seconds, profile)
                results.append(CaseTiming(case.label, timings, runner.label))
            runner.close()
        return Benchmark(list(map(str, paths)), provider, threads, runners[0].version, results)


def _checked(result: Any, label: object, runner: Runner) -> Any:
    if not isinstance(result, Failure):
        return result
    if versions := result.too_new(runner.version):
        raise InputError(f"{label} {versions}; upgrade onnxruntime")
    hint = "; give its library with --custom-op-library" if result.unknown_op else ""
    raise InputError(f"{label} does not {result.stage} in {runner.label}: {result.message}{hint}")


def _cases(first: _Model, options: RunOptions, runner: Runner) -> list[Case]:
    def execute(feed: Feed) -> Outputs | Failure:
        result: Outputs | Failure = runner.call("run", "run", first.slot, encode(feed), False)
        if isinstance(result, Failure) and result.cause != "error":
            _checked(result, first.label, runner)  # the other sessions died with the child
        return result

    model, home = load_model(first.path).model, Path(first.label).absolute().parent
    inline_functions(model)
    survey, settings = survey_inputs(model, first.interface), read_settings(home)

    def invent(given: Case | None) -> Case:
        inventor = Inventor(
            survey, options, execute, given=given.feed if given else None, settings=settings
        )
        trial = inventor.follow(BENCH_RECIPE) or next(
            iter(inventor.invent(PARITY_RECIPES[:1])), None
        )
        if trial is None:
            cause = inventor.refusal.message if inventor.refusal else ""
            raise InputError(f"{first.label} refuses invented inputs ({cause}); give --inputs")
        return Case(given.label, trial[0].feed) if given else trial[0]

    given = given_cases(options, first.interface, {}, survey.inputs, home)
    cases = [case if is_complete(case, first.interface) else invent(case) for case in given]
    return cases or [invent(None)]


@dataclass(frozen=True)
class _Timer:
    runner: Runner
    models: list[_Model]
    threads: int
    fewest_rounds: int

    def measure(self, case: Case, seconds: float, profile: bool) -> list[Timing]:
        warm = []
        for model in self.models:
            self._call(model, "keep_feed", model.slot, encode(model.interface.select(case.feed)))
            warm.append(min(self._call(model, "time", model.slot, WARM_UP_RUNS)))
        runs = max(math.floor(TURN_SECONDS / max(*warm, 1e-5)), 1)
        rounds: list[list[list[float]]] = [[] for _ in self.models]
        deadline = time.monotonic() + seconds
        while (done := len(rounds[0])) < self.fewest_rounds or time.monotonic() < deadline:
            # The order alternates, so that no model always finds the caches as another left them.
            for model in self.models[:: 1 if done % 2 else -1]:
                rounds[model.slot].append(self._call(model, "time", model.slot, runs))
        samples = np.array(rounds) * 1000
        return [
            Timing(
                model.label,
                own.size,
                float(np.median(own)),
                float(np.percentile(own, 95)),
                *speedup(np.median(samples[0], axis=1), np.median(own, axis=1)),
                load_ms=model.load_seconds * 1000,
                ops=self._profile(model, case) if profile else [],
            )
            for model, own in zip(self.models, samples, strict=True)
        ]

    def _call(self, model: _Model, method: str, *arguments: Any) -> Any:
        return _checked(self.runner.call("run", method, *arguments), model.label, self.runner)

    def _profile(self, model: _Model, case: Case) -> list[OpTime]:
        """In a session of its own, since profiling slows every run."""
        slot = len(self.models)
        with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
            opened = self.runner.open(
                slot, model.path, optimize=True, threads=self.threads, profile=Path(folder, "ops")
            )
            _checked(opened, model.label, self.runner)
            self._call(model, "keep_feed", slot, encode(model.interface.select(case.feed)))
            self._call(model, "time", slot, 1 + PROFILED_RUNS)
            events = Path(self._call(model, "end_profile", slot)).read_text("utf-8", "replace")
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
