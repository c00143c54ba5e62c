"""One run of the user's command or function, with the original or with other models."""

from __future__ import annotations

import hashlib
import json
import math
import os
import pickle
import shutil
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxfuse.data.case import Call
from onnxfuse.errors import InputError
from onnxfuse.files.readers import locations_in, weights_named_by
from onnxfuse.files.scratch import scratch_folder, writing
from onnxfuse.options import ProgramOptions
from onnxfuse.program.command import MODEL, Ending, run_command, split_command
from onnxfuse.program.inside import sample, sessions, startup
from onnxfuse.program.printed import Line, lines_of
from onnxfuse.program.view import Subject, build_view
from onnxfuse.run.process import CHILD_SCRIPT

# Of each model's calls, at most so many are kept, in at most so many bytes.
MOST_CALLS, MOST_BYTES = 256, 500_000_000
# Of the calls in which two models differ, these many go through the parity check.
_MOST_SUSPECTS = 32
# A later run may take this many times as long as the first, and this many seconds more.
PATIENCE, SLACK_SECONDS = 10, 60.0


@dataclass(frozen=True)
class Use:
    """What a program did with one model, as far as its Python processes show."""

    count: int
    seconds: float
    calls: list[Call]
    lost: str | None  # why some call could not be recorded
    asked: frozenset[str]  # the outputs that any call asked for


@dataclass(frozen=True)
class Run:
    lines: list[Line]
    seconds: float
    failure: str | None = None
    stderr: Sequence[str] = ()
    uses: Mapping[str, Use] = field(default_factory=dict)  # of the models that it called

    @property
    def seconds_in_models(self) -> float | None:
        return sum(each.seconds for each in self.uses.values()) if self.uses else None


class Program:
    def __init__(self, options: ProgramOptions, subject: Subject) -> None:
        if options.run is not None and options.evaluate is not None:
            raise InputError("give either run= or evaluate=, and not both")
        if options.run is None and not callable(options.evaluate):
            raise InputError("evaluate= must be a function of a model's path")
        self.subject, self._function = subject, options.evaluate
        self._words = [] if options.run is None else split_command(options.run)
        self.name = "evaluate=" if self._function else "the program"
        # If so, it gets another path. Otherwise its sessions load other files than they name.
        self.takes_the_path = bool(self._function) or any(MODEL in word for word in self._words)
        self.runs = 0
        self.last: Mapping[str, Path] = {}  # what was swapped in the last run
        self._limit = math.inf
        self._digests: dict[Path, dict[int, str]] = {}

    def run(
        self, swapped: Mapping[str, Path], *, records: bool = False, compares: bool = False
    ) -> Run:
        """If it `compares`, the calls are kept on which the swapped models differ most."""
        self.runs, self.last = self.runs + 1, swapped
        with scratch_folder(None) as folder:
            with writing(f"to {folder.parent}"):
                view = folder.resolve() / "view"
                shown = build_view(self.subject, swapped, view) if swapped else self.subject
                most = _MOST_SUSPECTS if compares else MOST_CALLS * records
                order = self._order(shown, swapped, folder, most, compares)
                variables = _install(order, folder / "site")
            path = shown.path if self.takes_the_path else self.subject.path
            start = time.monotonic()
            if self._function:
                ending = self._evaluate(path, order, variables)
            else:
                words = [word.replace(MODEL, str(path)) for word in self._words]
                ending = run_command(words, variables, folder, self._limit)
            seconds = time.monotonic() - start
            samples = zip(self.subject.models, order["models"], strict=True)
            uses = {name: use for name, own in samples if (use := _use(Path(own["folder"])))}
        if math.isinf(self._limit):
            self._limit = PATIENCE * seconds + SLACK_SECONDS
        # A program that prints its model's path has not changed by that.
        printed = ending.printed.replace(f"{view}{os.sep}", os.path.join(self.subject.top, ""))  # noqa: PTH118
        return Run(lines_of(printed), seconds, ending.failure, ending.stderr, uses)

    def _order(
        self, shown: Subject, swapped: Mapping[str, Path], folder: Path, most: int, compares: bool
    ) -> dict[str, Any]:
        """As `inside/sessions.py` reads it."""
        entries = []
        for number, (name, original) in enumerate(self.subject.models.items()):
            (own := folder / f"model{number}").mkdir()
            path = shown.models[name] if self.takes_the_path else original
            is_redirected = name in swapped and not self.takes_the_path
            entries.append(
                {
                    "path": str(path),
                    "digests": self._digests_of(path if name in swapped else original),
                    "is_whole": not locations_in(path),
                    "swap": str(shown.models[name]) if is_redirected else None,
                    "twin": str(original) if compares else None,
                    "folder": str(own),
                }
            )
        limits = {"most_calls": most, "most_bytes": MOST_BYTES}
        return {"models": entries, "child_script": str(CHILD_SCRIPT), **limits}

    def _digests_of(self, path: Path) -> dict[int, str]:
        """By their sizes: the file's bytes, and those that `onnx.load` makes of it."""
        if path not in self._digests:
            with path.open("rb") as file:
                found = {path.stat().st_size: hashlib.file_digest(file, "sha256").hexdigest()}
            weights = {each.resolve() for each in weights_named_by(path) if each.is_file()}
            if 0 < sum(each.stat().st_size for each in weights) < onnx.checker.MAXIMUM_PROTOBUF / 2:
                try:
                    data = onnx.load(path).SerializeToString()
                    found[len(data)] = hashlib.sha256(data).hexdigest()
                except (onnx.checker.ValidationError, OSError, ValueError):
                    pass  # Then no program loads it that way.
            self._digests[path] = found
        return self._digests[path]

    def _evaluate(self, path: Path, order: dict[str, Any], variables: dict[str, str]) -> Ending:
        assert self._function
        try:
            with _watching(json.loads(json.dumps(order)), variables):
                result = self._function(str(path))
                result = result.tolist() if hasattr(result, "tolist") else result
                is_many = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
                answers = list(result) if is_many else [] if result is None else [result]
        except (Exception, SystemExit) as error:
            last_words = "".join(traceback.format_exception(error)[-3:]).splitlines()
            return Ending("", f"raises {type(error).__name__}", last_words)
        return Ending("".join(f"{_answer(each)}\n" for each in answers), None, ())


def _install(order: Mapping[str, Any], site: Path) -> dict[str, str]:
    """Gives the variables with which a Python process follows the order."""
    source = Path(startup.__file__)
    shutil.copytree(source.parent, site / startup.PACKAGE, ignore=lambda *_: ["__pycache__"])
    shutil.copyfile(source, site / "sitecustomize.py")
    (site / startup.ORDER_FILE).write_text(json.dumps(order), "utf-8")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


@contextmanager
def _watching(order: dict[str, Any], variables: Mapping[str, str]) -> Iterator[None]:
    """In this process, and in those that it starts."""
    import onnxruntime

    with ExitStack() as stack:
        stack.callback(sessions.watch(onnxruntime, order))
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


def _answer(value: Any) -> str:
    """As one line. An array is written whole, which `str` would not do."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_answer(item)}" for key, item in value.items())
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return f"[{', '.join(map(_answer, value))}]"
    # With all its digits, since a decimal may be off by its last one.
    return f"{value:#.9g}" if isinstance(value, float) else " ".join(str(value).splitlines())


def _use(folder: Path) -> Use | None:
    names = sample.CALLS, sample.SECONDS, sample.LOST, sample.ASKED
    counter, times, lost, asked = (folder / name for name in names)
    if not counter.exists():
        return None
    seconds = float(np.fromfile(times, np.float32).sum(dtype=float)) if times.exists() else 0.0
    # A repeated feed is one example, or its copy would pass for an unseen one.
    numbers: dict[bytes, int] = {}
    for each in sorted(sample.kept_in(folder), key=lambda each: each.number):
        numbers.setdefault(each.path.read_bytes(), each.number)
    calls = [Call(f"call {n:,} of the program", pickle.loads(data)) for data, n in numbers.items()]
    cause = lost.read_text("utf-8", "replace") if lost.exists() else None
    outputs = map(json.loads, asked.read_bytes().splitlines()) if asked.exists() else ()
    return Use(counter.stat().st_size, seconds, calls, cause, frozenset(outputs))
