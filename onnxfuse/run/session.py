"""The one way to run a model: load it in a runner, give it a feed, time it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.files import load_model, stage_model
from onnxfuse.graph.interface import Interface, read_interface
from onnxfuse.options import CPU
from onnxfuse.run.expansions import expand_provider_ops
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Feed, Outputs

# For a model this small, starting a thread pool costs more than it saves.
_TINY_MODEL_BYTES = 1 << 20


@dataclass(eq=False)
class Session:
    """It loads on first use, and again after a crash or once another session has had its slot.

    A random op starts anew with each load. A model in memory must not change while it is in use.
    """

    runner: Runner
    model: Path | bytes | ir.Model
    _: KW_ONLY
    optimize: bool = False  # at the runtime's default level
    # With this, a feed may hold further inputs. Runtimes other than onnxruntime need it.
    interface: Interface | None = None
    slot: int = 0  # Sessions of one slot take turns in memory.
    # Set for timing: the provider keeps its own rounding, and nothing stands in for a kernel.
    threads: int | None = None
    profile: Path | None = None
    load_seconds: float = field(default=0.0, init=False)
    _failure: Failure | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if isinstance(self.model, ir.Model):
            self.interface = self.interface or read_interface(self.model)

    def load(self) -> Failure | None:
        """Why the model does not load, if it does not."""
        runner = self.runner
        if self._failure is None and not runner.holds(self.slot, self):
            failure = self._load(self.model, runner.provider)
            is_stand_in = runner.provider != runner.wanted and self.threads is None
            if failure and failure.lacks_kernel and is_stand_in:
                failure = self._load_without_cpu_kernels(failure)
            self._failure = failure
        return self._failure

    def run(self, feed: Feed, *, sketched: bool = False) -> Outputs | Failure:
        """`sketched` gives a small digest in place of each output."""
        result = self._call("run", self._encoded(feed), sketched)
        if isinstance(result, Failure):
            return result
        return {name: _decode(value) for name, value in result.items()}

    def keep(self, feed: Feed) -> Failure | None:
        """Hand over the feed that `time` runs, so that no copy of it is timed."""
        result: Failure | None = self._call("keep_feed", self._encoded(feed))
        return result

    def time(self, runs: int, *, on_cpu: bool = False) -> list[float] | Failure:
        """The seconds that each run took, by the clock or in CPU time."""
        result: list[float] | Failure = self._call("cpu_time" if on_cpu else "time", runs)
        return result

    def provider(self) -> str | Failure:
        """As onnxruntime names it."""
        result: str | Failure = self._call("provider")
        return result

    def end_profile(self) -> str | Failure:
        """The file that the profile was written to."""
        result: str | Failure = self._call("end_profile")
        self.runner.release(self.slot)
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.load() or self.runner.call("run", method, self.slot, *arguments)

    def _encoded(self, feed: Feed) -> dict[str, Any]:
        """In types that the child can read with numpy alone."""
        own = self.interface.select(feed) if self.interface else feed
        return {name: _encode(value) for name, value in own.items()}

    def _load(self, model: Path | bytes | ir.Model, provider: str) -> Failure | None:
        files = self.runner.release(self.slot)
        if isinstance(model, ir.Model):
            model = files.enter_context(stage_model(model, None)).path
        is_tiny = isinstance(model, bytes) and len(model) < _TINY_MODEL_BYTES
        settings = {
            "optimize": self.optimize,
            "threads": int(is_tiny) if self.threads is None else self.threads,
            "profile": self.profile and str(self.profile),
            "outputs": list(self.interface.outputs) if self.interface else [],
        }
        exact = self.threads is None
        result = self.runner.load(self.slot, self, model, provider, exact=exact, **settings)
        if isinstance(result, Failure):
            return result
        self.load_seconds = result
        return None

    def _load_without_cpu_kernels(self, failure: Failure) -> Failure | None:
        """A node that only the provider runs is expanded, or else the provider must run it."""
        model, runner = self.model, self.runner
        if isinstance(model, ir.Model):
            copy = model.clone()
        else:
            source = onnx.load_model_from_string(model) if isinstance(model, bytes) else model
            copy = load_model(source).model
        if expanded := expand_provider_ops(copy):
            if not (remaining := self._load(copy, CPU)):
                runner.expanded |= expanded
                return None
            failure = remaining
        if runner.is_deployed or self._load(model, runner.wanted):
            return failure
        runner.used_provider = True
        return None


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
