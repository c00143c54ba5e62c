"""Runs models in a child process: in our onnxruntime, or in a deployment environment."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, stage_model
from onnxfuse.options import CPU, Options, RunOptions, StrPath
from onnxfuse.verify.expansions import expand_provider_ops
from onnxfuse.verify.failure import Failure, Stage
from onnxfuse.verify.process import ChildProcess
from onnxfuse.verify.providers import known_provider, session_providers

Item = TypeVar("Item")
Feed = Mapping[str, Any]
Outputs = dict[str, Any]

START_SECONDS = 120.0
# For a model this small, starting a thread pool costs more than it saves.
TINY_MODEL_BYTES = 1 << 20


class Runner:
    """Holds one model at a time. The child starts on first use, and again after it has died."""

    def __init__(
        self,
        options: RunOptions | None = None,
        python: StrPath | None = None,
        *,
        deployed: bool = False,
    ) -> None:
        """It runs on the CPU, unless it is `deployed` and the provider starts there."""
        options = options or RunOptions()
        if not options.timeout > 0:
            raise InputError(f"--timeout must be above 0, not {options.timeout:g}")
        self.wanted, self.provider, self._deployed = known_provider(options.provider), CPU, deployed
        # Why a deployed onnxruntime is not on the wanted provider.
        self.missing: str | None = None
        # What it took to run nodes that the CPU has no kernel for.
        self.expanded, self.used_provider = set[str](), False
        self._copies = ExitStack()
        self._timeout = options.timeout
        self._libraries = [Path(library).absolute() for library in options.custom_op_libraries]
        for library in self._libraries:
            if not library.is_file():
                raise InputError(f"custom op library {library} does not exist")
        self._child: ChildProcess | None = None
        self._python = None if python is None else _interpreter(python)
        # Where an environment has several runtimes, one that the user named is meant.
        named = options.runtimes if python and isinstance(options, Options) else ()
        self._preferred = [each.lower().partition(":")[0].strip() for each in named]
        # These are known once the child has started.
        self.runtime, self.version, self.keeps_types = "onnxruntime", "of unknown version", True
        # The outputs to ask for, in a runtime that does not list a model's own.
        self.outputs: Sequence[str] = ()
        self._loaded: tuple[Path | bytes, bool] | None = None

    def __enter__(self) -> Self:
        if self._python:
            self._start()  # A bad environment is bad input, so it is refused before any work.
        if self._deployed and self.wanted != CPU and self.runtime == "onnxruntime":
            self._try_provider()
        return self

    def _try_provider(self) -> None:
        """A build for a GPU lists its provider on a machine without one too."""
        result = self.open(0, _smallest_model(), optimize=True, threads=1, provider=self.wanted)
        if isinstance(result, Failure):
            where = f"in {self._python}" if self._python else "here"
            self.missing = f"provider '{self.wanted}' does not run {where}: {result.message}"
        else:
            self.provider = self.wanted

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None
        self._copies.close()

    @property
    def is_foreign(self) -> bool:
        return self._python is not None

    @property
    def label(self) -> str:
        provider = "" if self.provider == CPU else f" on {self.provider}"
        return f"{self.runtime} {self.version}{provider}"

    def run(
        self, model: Path | bytes, feeds: Iterable[Feed], *, optimize: bool = False
    ) -> list[Outputs | Failure]:
        """Load a model and give a result for each feed; `optimize` picks the default level.

        If the model does not load, every result is that failure. So are those after a timeout.
        """
        return self.run_each(model, feeds, self.execute, optimize=optimize)

    def run_each(
        self,
        model: Path | bytes,
        items: Iterable[Item],
        execute: Callable[[Item], Outputs | Failure],
        *,
        optimize: bool,
    ) -> list[Outputs | Failure]:
        failure = self.load(model, optimize=optimize)
        results: list[Outputs | Failure] = []
        for item in items:
            result = failure or execute(item)
            if isinstance(result, Failure) and result.cause == "timeout":
                failure = result
            results.append(result)
        return results

    def load(self, model: Path | bytes, *, optimize: bool = False) -> Failure | None:
        """Make this the model that `execute` runs."""
        failure = self._load(model, optimize, self.provider)
        if failure and failure.lacks_kernel and self.provider != self.wanted:
            failure = self._load_without_cpu_kernels(model, optimize, failure)
        self._loaded = model, optimize
        return failure

    def _load(self, model: Path | bytes, optimize: bool, provider: str) -> Failure | None:
        threads = int(isinstance(model, bytes) and len(model) < TINY_MODEL_BYTES)
        result = self.open(
            0, model, optimize=optimize, threads=threads, provider=provider, exact=True
        )
        return result if isinstance(result, Failure) else None

    def _load_without_cpu_kernels(
        self, model: Path | bytes, optimize: bool, failure: Failure
    ) -> Failure | None:
        """A node that only the provider runs is expanded, or else the provider must run it."""
        self._copies.close()
        source = onnx.load_model_from_string(model) if isinstance(model, bytes) else model
        copy = load_model(source).model
        if expanded := expand_provider_ops(copy):
            path = self._copies.enter_context(stage_model(copy, None)).path
            if not (remaining := self._load(path, optimize, CPU)):
                self.expanded |= expanded
                return None
            failure = remaining
        if self._deployed or self._load(model, optimize, self.wanted):
            return failure
        self.used_provider = True
        return None

    def holds(self, model: Path) -> bool:
        """Whether this file is loaded, with optimisation off."""
        return self._loaded == (model, False)

    def execute(self, feed: Feed, *, sketched: bool = False) -> Outputs | Failure:
        """Run the loaded model. `sketched` gives a small digest in place of each output."""
        assert self._loaded, "no model is loaded"
        if not (self._child and self._child.alive):
            model, optimize = self._loaded
            if failure := self.load(model, optimize=optimize):
                return failure
        result = self.call("run", "run", 0, encode(feed), sketched)
        if isinstance(result, Failure):
            return result
        return {name: _decode(value) for name, value in result.items()}

    def open(
        self,
        slot: int,
        model: Path | bytes,
        *,
        optimize: bool,
        threads: int,
        profile: Path | None = None,
        provider: str | None = None,
        exact: bool = False,
    ) -> float | Failure:
        """Load a model into one of the child's slots, and return the seconds that it took."""
        settings = {
            "optimize": optimize,
            "threads": threads,
            "profile": profile and str(profile),
            "libraries": list(map(str, self._libraries)),
            "providers": session_providers(provider or self.provider, exact=exact),
            "outputs": list(self.outputs),
        }
        source = model if isinstance(model, bytes) else str(Path(model).absolute())
        result: float | Failure = self.call("load", "load", slot, source, settings)
        return result

    def call(self, stage: Stage, method: str, *arguments: Any) -> Any:
        """The result of a method of the child's `Sessions`, or a `Failure`."""
        child = self._child if self._child and self._child.alive else self._start()
        if isinstance(child, Failure):
            return child
        return child.call(stage, self._timeout, method, *arguments)

    def _start(self) -> ChildProcess | Failure:
        if self._child:
            self._child.close()
        try:
            self._child = child = ChildProcess(self._python)
            started = child.call("load", START_SECONDS, "start", self._preferred)
        except (OSError, ValueError, TypeError, LookupError) as error:
            if self._python is None:
                raise
            started = Failure("load", "error", f"it does not answer as Python does ({error})")
        if self._python and not isinstance(started, tuple):
            self.close()
            cause = started.message if isinstance(started, Failure) else "it is not Python"
            raise InputError(
                f"--runtime-python {self._python}: {cause}; "
                "it needs Python 3.8 or later, numpy and a runtime"
            )
        if isinstance(started, Failure):
            return started
        self.runtime, self.version, self.keeps_types = started
        child.runtime = self.runtime
        for library in self._libraries:
            if failure := child.call("load", START_SECONDS, "try_library", str(library)):
                self.close()
                raise InputError(f"{library} is not a custom op library: {failure.message}")
        return child


@cache
def _smallest_model() -> bytes:
    header = '<ir_version: 7, opset_import: ["" : 13]>'
    model = onnx.parser.parse_model(f"{header} g (float[2] x) => (float[2] y) {{ y = Relu(x) }}")
    return bytes(model.SerializeToString())


def _interpreter(python: StrPath) -> str:
    """A link stays as it is, since its own place is what makes it a virtual environment."""
    found = shutil.which(python)
    if found is not None:
        return os.path.abspath(found)  # noqa: PTH100
    cause = "it cannot be run" if Path(python).exists() else "no such file"
    if Path(python).is_dir():
        cause = "this is a folder; give the interpreter in it, such as bin/python"
    raise InputError(f"--runtime-python {os.fspath(python)}: {cause}")


def encode(feed: Feed) -> dict[str, Any]:
    """A feed in types that the child can read with numpy alone."""
    return {name: _encode(value) for name, value in feed.items()}


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value, order="C")
    if array.dtype.type.__module__ == "ml_dtypes":
        return int(ir.DataType.from_numpy(array.dtype)), array.view(f"u{array.itemsize}")
    return array


def _decode(value: Any) -> Any:
    return value[1].view(ir.DataType(value[0]).numpy()) if isinstance(value, tuple) else value
