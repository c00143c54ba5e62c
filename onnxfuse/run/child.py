"""The program that holds a runtime's sessions, so that a crash or a hang costs only a process.

It is run by path, also by the interpreter of a deployment environment. So it needs only Python 3.8,
numpy and a runtime. Each request is a pickled (method of `Sessions`, arguments), and each reply a
pickled (succeeded, result).
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import numpy as np

PICKLE_PROTOCOL = 5
PR_SET_PDEATHSIG = 1
SKETCH_WIDTH = 4
MASKED_BELOW = -9e3
# CPU time moves in steps of up to 16 ms on some systems, so each reading spans this many.
LEAST_TICKS = 20
PROBE_SECONDS = 0.04
# Types that onnxruntime cannot exchange with numpy. They travel as (ONNX type, raw bits).
RAW_TYPES = ("tensor(bfloat16)", "tensor(float8")
RAW_BITS = {16: np.uint16, 17: np.uint8, 18: np.uint8, 19: np.uint8, 20: np.uint8, 24: np.uint8}


class _Objects(list):  # type: ignore[type-arg]
    """The strings of a tensor, which arrive as a flat array of objects."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """numpy's own pickles name modules that differ between its versions 1 and 2."""
        if isinstance(value, _Objects):
            return np.array, (list(value), "O")
        if not isinstance(value, (np.ndarray, np.generic)):
            return NotImplemented
        array = np.asarray(value, order="C")
        if array.dtype.hasobject:
            return np.reshape, (_Objects(array.flat), array.shape)
        data = pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data) if array.nbytes else b""
        return np.ndarray, (array.shape, array.dtype.str, data)


def send(message: Any, stream: IO[bytes]) -> None:
    _Pickler(stream, PICKLE_PROTOCOL).dump(message)
    stream.flush()


class OnnxRuntime:
    module, keeps_types = "onnxruntime", True

    def __init__(self, model: str | bytes, settings: dict[str, Any]) -> None:
        import onnxruntime as ort

        ort.set_default_logger_severity(4)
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
        installed = {_short(each): each for each in ort.get_available_providers()}
        wanted = [(installed[n], own) for n, own in settings["providers"] if n in installed]
        if (first := settings["providers"][0][0]) not in installed:
            raise RuntimeError(f"it is not installed; this onnxruntime has {', '.join(installed)}")
        self.session = ort.InferenceSession(model, options, wanted, enable_fallback=False)
        self.provider = installed[first]
        if self.provider not in self.session.get_providers():
            raise RuntimeError("it is installed but did not start")
        self.names = [output.name for output in self.session.get_outputs()]

    def prepare(self, feed: dict[str, Any]) -> Callable[[], list[Any]]:
        from onnxruntime import OrtValue

        raw = any(output.type.startswith(RAW_TYPES) for output in self.session.get_outputs())
        wrapped = {}
        for name, value in feed.items():
            if isinstance(value, tuple):
                wrapped[name] = OrtValue.ortvalue_from_numpy_with_onnx_type(value[1], value[0])
            else:
                wrapped[name] = OrtValue.ortvalue_from_numpy(value) if raw else value
        if raw:
            return lambda: list(map(_unwrap, self.session.run_with_ort_values(None, wrapped)))
        return functools.partial(self.session.run, None, wrapped)


class OpenVino:
    module, keeps_types = "openvino", False

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        import openvino

        # By default it rounds to bfloat16 or 8 bits where the processor can, which hides faults.
        exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        own = {"INFERENCE_NUM_THREADS": settings["threads"], **(exact if settings["exact"] else {})}
        self.session = openvino.Core().compile_model(model, "CPU", own)
        self.names = settings["outputs"]

    def prepare(self, feed: dict[str, Any]) -> Callable[[], list[Any]]:
        read = {name for port in self.session.inputs for name in port.get_names()}
        given = {name: value for name, value in feed.items() if name in read}
        return lambda: list(self.session(given).to_tuple())


class OpenCv:
    module, keeps_types = "cv2", False

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        import cv2

        cv2.setNumThreads(settings["threads"] or -1)
        self.session, self.names = cv2.dnn.readNetFromONNX(model), settings["outputs"]
        # Before 5 it holds every tensor as float32.
        self._floats_only = cv2.__version__.startswith("4.")

    def prepare(self, feed: dict[str, Any]) -> Callable[[], list[Any]]:
        for name, value in feed.items():
            self.session.setInput(value.astype(np.float32) if self._floats_only else value, name)
        return lambda: list(self.session.forward(self.names))


class Nxrt:
    module, keeps_types = "nxrt", True

    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        import nxrt

        self.session, self.names = nxrt.InferenceSession(model), settings["outputs"]

    def prepare(self, feed: dict[str, Any]) -> Callable[[], list[Any]]:
        return functools.partial(self.session.run, self.names, feed)


BACKENDS: dict[str, Any] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "opencv": OpenCv,
    "nxrt": Nxrt,
}


class Sessions:
    """Loaded models by slot. Parity uses one slot, and a benchmark one for each model."""

    def __init__(self) -> None:
        self._backend: Any = None
        self._sessions: dict[int, Any] = {}
        self._feeds: dict[int, dict[str, Any]] = {}

    def start(self, preferred: list[str]) -> tuple[str, str, bool]:
        """Take the first runtime that is installed: its name, its version, and `keeps_types`."""
        for name in (each for each in (*preferred, *BACKENDS) if each in BACKENDS):
            self._backend = backend = BACKENDS[name]
            if importlib.util.find_spec(backend.module):
                version = importlib.import_module(backend.module).__version__
                return name, str(version).partition("-")[0], backend.keeps_types
        raise RuntimeError("it has no onnxruntime, OpenVINO, OpenCV or nxrt")

    def try_library(self, library: str) -> None:
        import onnxruntime as ort

        ort.SessionOptions().register_custom_ops_library(library)

    def load(self, slot: int, model: str | bytes, settings: dict[str, Any]) -> float:
        """Replace the slot's session, and return the seconds that loading took."""
        self.unload(slot)
        if settings["profile"] and self._backend is not OnnxRuntime:
            raise RuntimeError("--profile needs onnxruntime")
        start = time.perf_counter()
        self._sessions[slot] = self._backend(model, settings)
        return time.perf_counter() - start

    def provider(self, slot: int) -> str:
        return str(self._sessions[slot].provider)

    def unload(self, slot: int) -> None:
        self._sessions.pop(slot, None)

    def run(self, slot: int, feed: dict[str, Any], sketched: bool) -> dict[str, Any]:
        session = self._sessions[slot]
        values = session.prepare(feed)()
        return dict(zip(session.names, map(_sketch, values) if sketched else values))

    def keep_feed(self, slot: int, feed: dict[str, Any]) -> None:
        self._feeds[slot] = feed

    def time(self, slot: int, runs: int) -> list[float]:
        """Seconds for each of `runs` runs on the kept feed."""
        run = self._sessions[slot].prepare(self._feeds[slot])
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        return seconds

    def cpu_time(self, slot: int, runs: int) -> list[float]:
        """As `time`, without the time that the process waits for a core. Each is their mean."""
        run = self._sessions[slot].prepare(self._feeds[slot])
        least, done, start = LEAST_TICKS * _cpu_tick(), 0, time.process_time()
        while done < runs or time.process_time() - start < least:
            run()
            done += 1
        return [(time.process_time() - start) / done] * runs

    def free_share(self, cores: int) -> float:
        """The share of that many cores, or of all for 0, that this process gets if it asks."""
        affinity = getattr(os, "sched_getaffinity", None)
        available = len(affinity(0)) if affinity else os.cpu_count() or 1
        seconds, block = max(PROBE_SECONDS, LEAST_TICKS * _cpu_tick()), bytes(1 << 20)

        def work() -> None:
            while time.perf_counter() < start + seconds:
                hashlib.sha256(block)  # It lets go of the GIL.

        threads = [threading.Thread(target=work) for _ in range(min(cores or available, available))]
        start, used = time.perf_counter(), time.process_time()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return (time.process_time() - used) / (time.perf_counter() - start) / len(threads)

    def end_profile(self, slot: int) -> str:
        return str(self._sessions.pop(slot).session.end_profiling())


@functools.lru_cache(maxsize=None)
def _cpu_tick() -> float:
    readings = [time.process_time()]
    while len(readings) < 3:
        now = time.process_time()
        readings += [now] if now != readings[-1] else []
    return readings[2] - readings[1]


def _short(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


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


def _read_requests(stream: IO[bytes], requests: queue.SimpleQueue[Any]) -> None:
    # The pipe closes however the parent ends, and this thread sees it even during a run.
    try:
        while True:
            requests.put(pickle.load(stream))
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if sys.platform == "linux":
        # Covers the time that onnxruntime holds the GIL, when the reading thread cannot act.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not end up among the replies
    # On Windows, a library that looks at standard input as it loads waits for a pending read.
    incoming = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(incoming, requests), daemon=True).start()
    sessions = Sessions()
    while True:
        method, arguments = requests.get()
        try:
            reply = True, getattr(sessions, method)(*arguments)
        except Exception as error:  # the runtimes' errors share no narrower base class
            reply = False, str(error) or type(error).__name__
        send(reply, replies)
        del reply, arguments


if __name__ == "__main__":
    main()
