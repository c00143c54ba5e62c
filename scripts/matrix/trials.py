"""Runs an input and its outputs in each environment. It does not use the product's verdict."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import onnxfuse
from onnxfuse.runtimes.releases import parse_release
from scripts.matrix.environments import Arrays, Environment, title
from scripts.matrix.refusals import due_refusal
from scripts.matrix.subjects import Subject

TOLERANCES = {"float16": 2e-2, "float32": 1e-3}
# Where a model amplifies rounding, this many times the input's own distance is allowed: that
# between the two runtimes, or that which one step in the last digit of its feed causes.
NOISE_FACTOR = 4
# An input that is further than this from its result here does not count as running there.
UNLIKE = 0.2
RETRIES = 8


@dataclass(frozen=True)
class Trial:
    subject: str
    environment: str
    input_ran: bool
    faults: list[str]


def distance(expected: Arrays, found: Arrays) -> float:
    """The largest relative error of any row of a batch, so that one right row hides no other."""
    worst = 0.0
    for name, want in expected.items():
        if found.get(name) is None or found[name].size != want.size:
            return np.inf
        rows = (want.shape[0] if want.size and want.ndim > 1 else 1, -1 if want.size else 0)
        a, b = (
            np.nan_to_num(x.reshape(rows).astype(np.float64), nan=1e9, posinf=2e9, neginf=-2e9)
            for x in (want, found[name])
        )
        errors = np.linalg.norm(a - b, axis=1) / (np.linalg.norm(a, axis=1) + 1e-3)
        worst = max(worst, float(errors.max()))
    return worst


def requests(there: Environment, *, every_target: bool) -> Iterator[dict[str, Any]]:
    """The options whose output is promised to run in this environment."""
    named = {"runtimes": [f"{there.runtime}:{there.version}"], "provider": there.provider}
    yield named
    default = there.runtime.startswith("onnxruntime") and parse_release(there.version) >= (1, 18)
    plain = {"provider": there.provider}
    yield from [plain] if default else []
    if every_target:
        yield from ({**named, "target": each} for each in ("ort", "onnx"))
        yield from [{**plain, "target": "ort"}] if default else []


class Trials:
    """`here` is the installed onnxruntime with its own rewrites off."""

    def __init__(self, subject: Subject, here: Environment, folder: Path) -> None:
        self._subject, self._here, self._folder = subject, here, folder
        self._outputs: dict[str, Path | str] = {}
        expected = here.run(subject.path, subject.feed)
        if isinstance(expected, str):
            raise RuntimeError(f"{subject.name} does not run: {expected}")
        self._expected = expected
        nudged = {
            name: np.nextafter(x, np.zeros_like(x)) if x.dtype == np.float32 and x.ndim > 1 else x
            for name, x in subject.feed.items()
        }
        moved = here.run(subject.path, nudged)
        self._rounding = 0 if isinstance(moved, str) else distance(expected, moved)

    def run(self, there: Environment, *, every_target: bool) -> Trial:
        subject, label = self._subject, title(there)
        before = there.run(subject.path, subject.feed)
        if isinstance(before, str) or (noise := distance(self._expected, before)) > UNLIKE:
            return Trial(subject.name, label, False, [])
        narrow = subject.flags or any(x.dtype == np.float16 for x in subject.feed.values())
        allowed = max(
            TOLERANCES["float16" if narrow else "float32"],
            NOISE_FACTOR * max(noise, self._rounding),
        )
        faults, seen = [], set()
        for options in requests(there, every_target=every_target):
            output, due = self._output(options), due_refusal(subject, there, options)
            if isinstance(output, str):
                faults += [] if due and due in output else [f"{options}: refused: {output}"]
            elif due:
                faults.append(f"{options}: not refused, though refusals.py expects '{due}'")
            elif (digest := _digest(output)) not in seen:
                seen.add(digest)
                fault = self._fault(there, output, allowed)
                if fault and self._input_fails_with(fault, there):
                    return Trial(subject.name, label, False, [])
                faults += [f"{options}: {fault}"] if fault else []
        return Trial(subject.name, label, True, faults)

    def _input_fails_with(self, error: str, there: Environment) -> bool:
        """An input that gives the very same error on another try ran only by chance."""
        results = (there.run(self._subject.path, self._subject.feed) for _ in range(RETRIES))
        return any(isinstance(result, str) and result == error for result in results)

    def _output(self, options: dict[str, Any]) -> Path | str:
        if (key := str(options)) not in self._outputs:
            path = self._folder / str(len(self._outputs)) / "model.onnx"
            path.parent.mkdir()
            flags = self._subject.flags
            try:
                onnxfuse.optimize(self._subject.path, path, **{"verify": False} | options | flags)
                self._outputs[key] = path
            except onnxfuse.InputError as error:
                self._outputs[key] = str(error)
        return self._outputs[key]

    def _fault(self, there: Environment, output: Path, allowed: float) -> str | None:
        feed = self._subject.feed
        expected = self._here.run(output, feed) if self._subject.flags else self._expected
        found = there.run(output, feed)
        if isinstance(found, str) or isinstance(expected, str):
            return found if isinstance(found, str) else f"it does not run here: {expected}"
        error = distance(expected, found)
        return f"off by {error:.1e}, and {allowed:.1e} is allowed" if error > allowed else None


def faults_of(trials: Sequence[Trial]) -> list[str]:
    return [f"{t.subject} on {t.environment}, {fault}" for t in trials for fault in t.faults]


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").digest()
