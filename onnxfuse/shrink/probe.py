"""Measures the error of any choice of items in one session."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from onnxfuse.errors import UnverifiableError
from onnxfuse.files import stage_model
from onnxfuse.options import Progress
from onnxfuse.shrink.items import Item
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import feed_for
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.targets.finish import finished
from onnxfuse.verify import Case, Failure, Reference, compare
from onnxfuse.verify.outputs.decisions import find_decisions, open_decisions
from onnxfuse.verify.outputs.parts import WHOLE, Part, budgeted_parts, find_parts
from onnxfuse.verify.runner import Outputs

# Past this many items, neighbours are measured together.
MAX_PROBES = 128
# Each item is measured on this many inputs: those on which narrowing does most harm.
PROBED_CASES = 2
# Stands for a change of shape, or a NaN, so that items can still be ranked.
_BROKEN = 1e3


class Probe:
    """Errors are taken against the same model with every switch off."""

    def __init__(self, mode: Mode, reference: Reference, cleanup: ExitStack) -> None:
        self._items, self._runner, self._model = mode.items, reference.runner, mode.model
        board = Switchboard(mode.wide, mode.items)
        mode.wire(board)
        self._input = board.flags.name or ""
        model = finished(board.workspace)
        if reference.hides_its_values:
            open_decisions(model, find_decisions(model.graph))
        self._path = cleanup.enter_context(stage_model(model, None)).path
        self._found_parts: dict[str, list[Part]] = {}
        self._wide: dict[Case, Outputs] = {}

    def load(self) -> None:
        """Call this again after the runner has run another model."""
        if failure := self._runner.load(self._path, optimize=True):
            raise _cannot_search(failure)

    def error(self, narrowed: Collection[Item], case: Case) -> float:
        if case not in self._wide:
            if isinstance(result := self._run((), case), Failure):
                raise _cannot_search(result)
            self._wide[case] = result
        wide, narrow = self._wide[case], self._run(narrowed, case)
        if isinstance(narrow, Failure):
            return math.inf
        return max(
            compare(part.of(wide[name]), part.of(narrow[name]), rtol=0, atol=0).rel_l2_error
            for name in wide
            for part in (WHOLE, *self._parts(name, wide[name]))
        )

    def _parts(self, name: str, value: Any) -> list[Part]:
        if name not in self._found_parts:
            self._found_parts[name] = budgeted_parts(find_parts([value], ()), [value])
        return self._found_parts[name]

    def worst_first(self, narrowed: Collection[Item], cases: Sequence[Case]) -> list[Case]:
        return sorted(cases, key=lambda case: -self.error(narrowed, case))

    def harm(self, cases: Sequence[Case], progress: Progress, unit: str) -> dict[Item, float]:
        """The squared error that each item causes when it alone is narrowed."""
        size = math.ceil(len(self._items) / MAX_PROBES)
        harm: dict[Item, float] = {}
        for start in range(0, len(self._items), size):
            progress(f"Measuring each {unit}: {start + 1} of {len(self._items)}")
            group = self._items[start : start + size]
            errors = [min(self.error(group, case), _BROKEN) for case in cases[:PROBED_CASES]]
            harm |= dict.fromkeys(group, float(np.mean(np.square(errors))) / len(group))
        return harm

    def _run(self, narrowed: Collection[Item], case: Case) -> Outputs | Failure:
        flags = np.array([item in narrowed for item in self._items])
        return self._runner.execute({**feed_for(self._model, case), self._input: flags})


def _cannot_search(failure: Failure) -> UnverifiableError:
    return UnverifiableError(
        f"the search for what to keep wide could not run: {failure.message}; "
        "raise --max-error, or skip the search with --no-verify"
    )
