"""Runs cases so that each step of a generation gets the cache that this very model made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import Case
from onnxfuse.verify.interface import Interface
from onnxfuse.verify.runner import Feed, Outputs, Runner


def next_cache(pairs: Mapping[str, str], feed: Feed, result: Outputs) -> dict[str, Any]:
    """A merged decoder returns nothing for the part of its cache that never changes."""
    return {
        past: result[present] if np.size(result[present]) else feed[past]
        for past, present in pairs.items()
        if present in result
    }


class Stepper:
    def __init__(self, execute: Callable[[Feed], Outputs | Failure]) -> None:
        self._execute = execute
        self._runs: dict[Case, tuple[Feed, Outputs | Failure]] = {}

    def __call__(self, case: Case) -> Outputs | Failure:
        if case in self._runs:
            return self._runs[case][1]
        feed = case.feed
        if case.after is not None:
            if isinstance(before := self(case.after), Failure):
                return before
            feed = {**feed, **next_cache(case.cache, self._runs[case.after][0], before)}
        result = self._execute(feed)
        if case.cache:
            self._runs[case] = feed, result
        return result


def run_cases(
    runner: Runner,
    path: Path,
    cases: Sequence[Case],
    interface: Interface | None = None,
    *,
    optimize: bool = False,
) -> list[Outputs | Failure]:
    """As `Runner.run`. The model is fed only the inputs that `interface` has."""
    step = Stepper(lambda feed: runner.execute(interface.select(feed) if interface else feed))
    return runner.run_each(path, cases, step, optimize=optimize)
