"""A runtime in a child process: our onnxruntime, or that of a deployment environment."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, Self

import onnx
import onnx.parser

from onnxfuse.errors import InputError
from onnxfuse.options import CPU, RuntimeOptions, StrPath
from onnxfuse.run.failure import Failure, Stage
from onnxfuse.run.process import ChildProcess
from onnxfuse.run.providers import known_provider, session_providers

START_SECONDS = 120.0
_FREE = 0.8  # of the cores' time


class Runner:
    """Holds the model of one `Session` in each slot. A child that has died is started again."""

    def __init__(
        self,
        options: RuntimeOptions | None = None,
        python: StrPath | None = None,
        *,
        deployed: bool = False,
        runtime: str | None = None,
    ) -> None:
        """It runs on the CPU, unless it is `deployed` and the provider starts there.

        `runtime` picks another than onnxruntime among those that are installed beside us.
        """
        options = options or RuntimeOptions()
        if not options.timeout > 0:
            raise InputError(f"--timeout must be above 0, not {options.timeout:g}")
        self.wanted, self.provider = known_provider(options.provider), CPU
        self.is_deployed = deployed
        # Why a deployed onnxruntime is not on the wanted provider.
        self.missing: str | None = None
        # What it took to run nodes that the CPU has no kernel for.
        self.expanded, self.used_provider = set[str](), False
        self._holders: dict[int, object] = {}
        self._files: defaultdict[int, ExitStack] = defaultdict(ExitStack)
        self._timeout = options.timeout
        self._libraries = [Path(library).absolute() for library in options.custom_op_libraries]
        for library in self._libraries:
            if not library.is_file():
                raise InputError(f"custom op library {library} does not exist")
        self._child: ChildProcess | None = None
        self._python = None if python is None else _interpreter(python)
        # Where an environment has several runtimes, one that the user named is meant.
        self._preferred = [runtime] if runtime else runtime_names(options) if python else []
        # These are known once the child has started.
        self.runtime, self.version, self.keeps_types = "onnxruntime", "of unknown version", True

    def __enter__(self) -> Self:
        if self._python:
            self._start()  # A bad environment is bad input, so it is refused before any work.
        if self.is_deployed and self.wanted != CPU and self.runtime == "onnxruntime":
            self._try_provider()
        return self

    def _try_provider(self) -> None:
        """A build for a GPU lists its provider on a machine without one too."""
        settings = {"optimize": True, "threads": 1, "profile": None}
        result = self.load(0, None, _smallest_model(), self.wanted, exact=False, **settings)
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
        for slot in list(self._files):
            self.release(slot)

    @property
    def is_foreign(self) -> bool:
        return self._python is not None

    @property
    def label(self) -> str:
        provider = "" if self.provider == CPU else f" on {self.provider}"
        return f"{self.runtime} {self.version}{provider}"

    def holds(self, slot: int, holder: object) -> bool:
        return bool(self._child and self._child.alive) and self._holders.get(slot) is holder

    def release(self, slot: int) -> ExitStack:
        """Empties a slot. What is entered in the stack lasts until it is emptied again."""
        if self._holders.pop(slot, None) and self._child and self._child.alive:
            self.call("load", "unload", slot)
        self._files[slot].close()
        return self._files[slot]

    def load(
        self,
        slot: int,
        holder: object,
        model: Path | bytes,
        provider: str,
        *,
        exact: bool,
        **settings: Any,
    ) -> float | Failure:
        """The seconds that loading took. Only `Session` calls this."""
        settings["libraries"] = list(map(str, self._libraries))
        settings["providers"], settings["exact"] = session_providers(provider, exact=exact), exact
        source = model if isinstance(model, bytes) else str(Path(model).absolute())
        result: float | Failure = self.call("load", "load", slot, source, settings)
        self._holders[slot] = None if isinstance(result, Failure) else holder
        return result

    def is_busy(self, cores: int | None) -> bool:
        """Whether other work, or a quota, takes much of that many cores, or of all."""
        shares = (self.call("run", "free_share", cores or 0) for _ in range(2))
        return all(not isinstance(share, Failure) and share < _FREE for share in shares)

    def call(self, stage: Stage, method: str, *arguments: Any) -> Any:
        """The result of a method of the child's `Sessions`, or a `Failure`."""
        child = self._child if self._child and self._child.alive else self._start()
        if isinstance(child, Failure):
            return child
        return child.call(stage, self._timeout, method, *arguments)

    def _start(self) -> ChildProcess | Failure:
        if self._child:
            self._child.close()
        self._holders.clear()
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


def runtime_names(options: RuntimeOptions) -> list[str]:
    """Of --runtime, without their versions."""
    return [each.lower().partition(":")[0].strip() for each in options.named_runtimes]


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
