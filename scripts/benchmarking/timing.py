"""Time one model's variants side by side, and compare their outputs.

It runs as a process of its own, reading a job as JSON and printing the figures as JSON.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from measures import census, open_session, relative_error

ORIGINAL, PROFILED = "original", "profiled"
ROUNDS, MOST_ROUNDS, SECONDS = 15, 100, 2
Feed = dict[str, np.ndarray]
Sessions = dict[str, ort.InferenceSession]


def is_weight_work(event: dict[str, Any]) -> bool:
    op = event["args"]["op_name"]
    if op in ("MatMul", "FusedMatMul"):
        # A prepacked weight is not listed; products of two activations have batch axes.
        shapes = [shape for entry in event["args"]["input_type_shape"] for shape in entry.values()]
        return len(shapes) < 2 or any(len(shape) <= 2 for shape in shapes)
    return any(word in op for word in ("MatMul", "Gemm", "Conv"))


def weight_milliseconds(session: ort.InferenceSession) -> list[float]:
    """For each run so far, the time in weight products and convolutions."""
    runs, microseconds = [], 0
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"] == "model_run":
            runs.append(microseconds / 1000)
            microseconds = 0
        elif event["name"].endswith("_kernel_time") and is_weight_work(event):
            microseconds += event["dur"]
    return runs


def interleave(sessions: Sessions, feed: Feed, seconds: float, rounds: int) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in sessions}
    order = list(sessions)
    deadline = time.perf_counter() + seconds
    for done in range(max(rounds, MOST_ROUNDS)):
        if done >= rounds and time.perf_counter() > deadline:
            break
        for name in order:
            start = time.perf_counter()
            sessions[name].run(None, feed)
            times[name].append(1000 * (time.perf_counter() - start))
        order.append(order.pop(0))
    return times


def speeds(sessions: Sessions, feeds: Sequence[Feed]) -> dict[str, Any]:
    """For each session, its speed over the original in each round. A round runs all the feeds."""
    times = []
    for feed in feeds:
        interleave(sessions, feed, 0, 1)  # a warm-up
        times.append(interleave(sessions, feed, SECONDS * (len(feeds) == 1), ROUNDS))
    totals = {name: np.sum([each[name] for each in times], axis=0) for name in sessions}
    return {name: totals[ORIGINAL] / own for name, own in totals.items()}


def warm_up(
    sessions: Sessions, feed: Feed, failures: dict[str, str], *, real_tokens_only: bool
) -> dict[str, float]:
    """Run each once, drop those that fail, and give the others' errors against the original."""
    names = [output.name for output in sessions[ORIGINAL].get_outputs()]

    def results(name: str) -> list[np.ndarray]:
        outputs: list[np.ndarray] = sessions[name].run(names, feed)
        return [y[feed["attention_mask"] != 0] for y in outputs] if real_tokens_only else outputs

    wanted = results(ORIGINAL)
    errors = {}
    for name in [name for name in sessions if name != ORIGINAL]:
        try:
            errors[name] = relative_error(wanted, results(name))
        except Exception as error:  # onnxruntime's errors share no base class
            failures[name] = f"does not run: {error}"
            del sessions[name]
    errors.pop(PROFILED, None)
    return errors


def time_inputs(job: dict[str, Any], threads: int, failures: dict[str, str]) -> list[Any]:
    source = Path(job["original"])
    sessions = {ORIGINAL: open_session(source, threads)}
    for name, path in job["variants"].items():
        try:
            sessions[name] = open_session(Path(path), threads)
        except Exception as error:
            failures[name] = f"does not load: {error}"
    cases = []
    with tempfile.TemporaryDirectory() as folder:
        if threads == 1:
            # It takes its turn with the others, so the machine's drift touches the ceiling alike.
            sessions[PROFILED] = open_session(source, profile=Path(folder, "profile"))
        for label, path in job["inputs"].items():
            feed, running = dict(np.load(path)), dict(sessions)
            errors = warm_up(running, feed, failures, real_tokens_only=job["real_tokens_only"])
            times = interleave(running, feed, job["seconds"], job["rounds"])
            cases.append({"input": label, "threads": threads, "ms": times, "errors": errors})
        if threads == 1:
            runs = weight_milliseconds(sessions[PROFILED])
            for case in cases:
                count = 1 + len(case["ms"].pop(PROFILED))
                case["weight_ms"], runs = statistics.median(runs[1:count]), runs[count:]
    return cases


def main(job: dict[str, Any]) -> dict[str, Any]:
    failures: dict[str, str] = {}
    before = census(Path(job["original"]))
    after = {name: census(Path(path)) for name, path in job["variants"].items()}
    return {
        "onnxruntime": ort.__version__,
        "blocks": before.attention_blocks,
        "fused": {name: before.attention_blocks - c.ops["Softmax"] for name, c in after.items()},
        "cases": [c for threads in job["threads"] for c in time_inputs(job, threads, failures)],
        "failures": failures,
    }


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
