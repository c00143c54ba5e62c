"""The program that holds onnxruntime sessions, so that a crash or a hang costs only a process.

It is run by path and imports nothing from the package, which keeps its start short. Each request
is a pickled (method of `Sessions`, arguments), and each reply a pickled (succeeded, result).
"""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

PR_SET_PDEATHSIG = 1
SKETCH_WIDTH = 4
MASKED_BELOW = -9e3
# Types that onnxruntime cannot exchange with numpy. They travel as (ONNX type, raw bits).
RAW_TYPES = ("tensor(bfloat16)", "tensor(float8")
RAW_BITS = {16: np.uint16, 17: np.uint8, 18: np.uint8, 19: np.uint8, 20: np.uint8, 24: np.uint8}


class Sessions:
    """Loaded models by slot. Parity uses one slot, and a benchmark one for each model."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}
        self._feeds: dict[int, dict[str, Any]] = {}

    def version(self) -> str:
        return str(ort.__version__)

    def try_library(self, library: str) -> None:
        ort.SessionOptions().register_custom_ops_library(library)

    def load(self, slot: int, model: str | bytes, settings: dict[str, Any]) -> float:
        """Replace the slot's session, and return the seconds that loading took."""
        self.unload(slot)
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = settings["threads"]
        # Idle workers would otherwise spin, and take cores from the next session.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not settings["optimize"]:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if settings["profile"]:
            options.enable_profiling = True
            options.profile_file_prefix = settings["profile"]
        for library in settings["libraries"]:
            options.register_custom_ops_library(library)
        provider = settings["provider"]
        start = time.perf_counter()
        session = ort.InferenceSession(
            model, options, [(provider, settings["provider_options"])], enable_fallback=False
        )
        seconds = time.perf_counter() - start
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} is installed but did not start")
        self._sessions[slot] = session
        return seconds

    def unload(self, slot: int) -> None:
        self._sessions.pop(slot, None)

    def run(self, slot: int, feed: dict[str, Any], sketched: bool) -> dict[str, Any]:
        session = self._sessions[slot]
        names = [output.name for output in session.get_outputs()]
        values = _prepare(session, feed)()
        return dict(zip(names, map(_sketch, values) if sketched else values, strict=True))

    def keep_feed(self, slot: int, feed: dict[str, Any]) -> None:
        self._feeds[slot] = feed

    def time(self, slot: int, runs: int) -> list[float]:
        """Seconds for each of `runs` runs on the kept feed."""
        run = _prepare(self._sessions[slot], self._feeds[slot])
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        return seconds

    def end_profile(self, slot: int) -> str:
        return str(self._sessions.pop(slot).end_profiling())


def _prepare(session: Any, feed: dict[str, Any]) -> Callable[[], list[Any]]:
    """A function that runs the session on the feed, and does no other work."""
    raw_outputs = any(output.type.startswith(RAW_TYPES) for output in session.get_outputs())
    wrapped = {}
    for name, value in feed.items():
        if isinstance(value, tuple):
            wrapped[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(value[1], value[0])
        else:
            wrapped[name] = ort.OrtValue.ortvalue_from_numpy(value) if raw_outputs else value
    if raw_outputs:
        return lambda: [_unwrap(value) for value in session.run_with_ort_values(None, wrapped)]
    return functools.partial(session.run, None, wrapped)


def _unwrap(value: Any) -> Any:
    if value.element_type() not in RAW_BITS:
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    bits = np.frombuffer(data, RAW_BITS[value.element_type()])
    return value.element_type(), bits.reshape(value.shape())


def _sketch(value: Any) -> dict[str, Any] | None:
    """Project each row of a tensor on a few fixed directions: small, yet any change shows."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.size:
        return None
    width = next((size for size in reversed(value.shape) if size > 1), 1)
    with np.errstate(all="ignore"):
        rows = value.reshape(-1, width).astype(np.float32)
        # Masks differ in their "very negative" number, which would also drown all other values.
        rows[rows < MASKED_BELOW] = -7
        np.nan_to_num(rows, copy=False, nan=11, posinf=13)
        directions = np.random.default_rng(width).standard_normal((width, SKETCH_WIDTH))
        projected = rows @ (directions / np.sqrt(width)).astype(np.float32)
    return {"shape": value.shape, "kind": value.dtype.kind, "rows": projected}


def _read_requests(requests: queue.SimpleQueue[Any]) -> None:
    # The pipe closes however the parent ends, and this thread sees it even during a run.
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if sys.platform == "linux":
        # Covers the time that onnxruntime holds the GIL, when the reading thread cannot act.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not end up among the replies
    ort.set_default_logger_severity(4)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    sessions = Sessions()
    while True:
        method, arguments = requests.get()
        try:
            reply = True, getattr(sessions, method)(*arguments)
        except Exception as error:  # onnxruntime's errors share no narrower base class
            reply = False, str(error) or type(error).__name__
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del reply, arguments


if __name__ == "__main__":
    main()
