"""Compares a model that was cut, renamed or retyped with what the whole one gives there."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.errors import ParityError
from onnxfuse.files import load_model
from onnxfuse.graph.interface import Interface, Port
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Feed, compare, is_float

T = TypeVar("T")

# As a share of the largest value. Both run the same kernels, but not the same Casts.
_TOLERANCE, _HALF_TOLERANCE = 1e-5, 1e-2


def renamed_keys(table: T, names: Mapping[str, str]) -> T:
    if not isinstance(table, Mapping):
        return table
    return {names.get(key, key): value for key, value in table.items()}  # type: ignore[return-value]


class WholeModelComparison:
    def __init__(
        self,
        original: Original,
        edited: Path,
        interface: Interface,
        names: Mapping[str, str],
        runner: Runner,
    ) -> None:
        self._original, self._edited, self._interface = original, edited, interface
        self._names, self._runner = names, runner

    def run(self) -> dict[Case, Feed]:
        """For each case that the edited model can take, its feed."""
        original, ports = self._original, self._interface.inputs
        cases = [case for case in original.accepted.cases if not case.probe and not case.after]
        results = map(Session(self._runner, original.runnable_path).run, map(self._rounded, cases))
        feeds, wanted = dict[Case, Feed](), []
        for case, result in zip(cases, results, strict=True):
            if isinstance(result, Failure):
                continue
            values = renamed_keys({**self._rounded(case), **result}, self._names)
            feed = {n: _as_input(values[n], port) for n, port in ports.items() if n in values}
            if all(ports[n].containers or ports[n].fits(np.shape(v)) for n, v in feed.items()):
                feeds[case] = feed
                wanted.append(values)
        with original.seeded_alike(self._edited, load_model(self._edited).model) as path:
            actual = list(map(Session(self._runner, path).run, feeds.values()))
        for case, want, got in zip(feeds, wanted, actual, strict=True):
            if isinstance(got, Failure):
                raise ParityError(f"Parity failed: the edited model does not run: {got.message}")
            for name, port in self._interface.outputs.items():
                if problem := self._difference(want[name], got[name], port):
                    raise ParityError(f"Parity failed: on {case.label}, {name} {problem}")
        return feeds

    def _rounded(self, case: Case) -> Feed:
        """With only the digits that the new types hold, so that both models get the same."""
        feed = dict(case.feed)
        for name, value in feed.items():
            port = self._interface.inputs.get(self._names.get(name, name))
            if port and isinstance(value, np.ndarray):
                is_whole = port.dtype == np.uint8 and is_float(value.dtype)
                own = np.rint(value) if is_whole and not self._original.given else value
                feed[name] = _as_input(np.asarray(own), port).astype(value.dtype)
        return feed

    def _difference(self, want: Any, got: Any, port: Port) -> str | None:
        if lost := _lost(want, port):
            return lost
        share = largest = 0.0
        if isinstance(want, np.ndarray) and is_float(want.dtype):
            sides = (self._interface, self._original.interface)
            ports = (p for side in sides for p in (*side.inputs.values(), *side.outputs.values()))
            share = _HALF_TOLERANCE if any(p.dtype == np.float16 for p in ports) else _TOLERANCE
            largest = np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0)
        elif not isinstance(want, np.ndarray):
            share = _TOLERANCE
        found = compare(_in_type(want, port), got, rtol=share, atol=share * largest)
        if found.passed:
            return None
        return found.problem or f"differs from the whole model's by {found.max_abs_error:.2g}"


def _in_type(value: Any, port: Port) -> Any:
    if not isinstance(value, np.ndarray) or port.dtype is None or port.dtype == value.dtype:
        return value
    with np.errstate(over="ignore", invalid="ignore"):
        return value.astype(port.dtype)


def _lost(value: Any, port: Port) -> str | None:
    """Names a number that the port's type cannot hold."""
    narrow: Array = _in_type(value, port)
    if narrow is value:
        return None
    lost = np.isfinite(value) & ~np.isfinite(narrow) if is_float(narrow.dtype) else narrow != value
    return f"reaches {value[lost][0]:g}, which {port.type_name} cannot hold" if lost.any() else None


def _as_input(value: Any, port: Port) -> Any:
    if lost := _lost(value, port):
        raise ParityError(f"Parity failed: the input {port.name} {lost}")
    return _in_type(value, port)
