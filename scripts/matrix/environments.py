"""A runtime of some version that runs a file: behind a Python, or onnxruntime-web under node."""

import base64
import json
import subprocess
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.interface import read_interface
from onnxfuse.options import CPU, Options
from onnxfuse.run.deployments import require_provider
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session

Arrays = dict[str, np.ndarray]


class Environment(Protocol):
    runtime: str
    version: str
    provider: str

    def run(self, model: Path, feed: Arrays) -> Arrays | str:
        """The outputs, or why there are none."""

    def close(self) -> None: ...


def title(there: Environment) -> str:
    provider = "" if there.provider == CPU else f" on {there.provider}"
    return f"{there.runtime} {there.version}{provider}"


class Python:
    def __init__(
        self,
        python: str | None = None,
        *,
        optimize: bool = True,
        runtime: str = "onnxruntime",
        provider: str = CPU,
    ) -> None:
        """`runtime` is preferred where the environment has several."""
        self._runner = Runner(Options(runtimes=runtime, provider=provider), python, deployed=True)
        require_provider([self._runner.__enter__()])
        self.provider = provider
        self._optimize = optimize
        self.runtime, self.version = self._runner.runtime, self._runner.version

    def run(self, model: Path, feed: Arrays) -> Arrays | str:
        interface = read_interface(ir.load(model))
        result = Session(self._runner, model, optimize=self._optimize, interface=interface).run(
            feed
        )
        self._runner.release(0)
        return result.message if isinstance(result, Failure) else result

    def close(self) -> None:
        self._runner.close()


class Node:
    runtime, provider = "onnxruntime-web", CPU

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start()

    def _start(self) -> None:
        command = ["node", Path(__file__).with_name("web.cjs")]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._node = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL, **pipes)
        self.version = self._reply()

    def _reply(self) -> Any:
        assert self._node.stdout
        return json.loads(self._node.stdout.readline() or '"node ended"')

    def run(self, model: Path, feed: Arrays) -> Arrays | str:
        assert self._node.stdin
        job = {"model": str(model.absolute()), "feed": {k: _encode(v) for k, v in feed.items()}}
        self._node.stdin.write(json.dumps(job).encode() + b"\n")
        self._node.stdin.flush()
        result = self._reply()
        if not isinstance(result, str):
            return {name: _decode(value) for name, value in result.items()}
        # After an error its WebAssembly memory may be in any state.
        self.close()
        self._start()
        return result

    def close(self) -> None:
        self._node.kill()
        self._node.communicate()


def _encode(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"type": array.dtype.name, "dims": array.shape, "data": data}


def _decode(tensor: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(tensor["data"]), tensor["type"]).reshape(tensor["dims"])
