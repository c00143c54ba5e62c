"""Measures the error of any choice of items in one session."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.errors import UnverifiableError
from onnxfuse.metrics.metric import Metric
from onnxfuse.metrics.parts import WHOLE, Part, budgeted_parts, find_parts
from onnxfuse.options import Progress
from onnxfuse.parity.reference import Reference
from onnxfuse.parity.variants.decisions import open_decisions
from onnxfuse.run.failure import Failure
from onnxfuse.run.session import Session
from onnxfuse.run.values import Outputs, compare, layout_problem
from onnxfuse.shrink.items import Item
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.signature.decisions import find_decisions
from onnxfuse.targets.finish import finished

# Stands for a change of shape, or a NaN, so that items can still be ranked.
_BROKEN = 1e3
MOST_PROBED_WORK = 3e10  # multiplications in one run


class Probe:
    """Errors are taken against the same model with every switch off."""

    def __init__(self, mode: Mode, reference: Reference, missed: Metric | None) -> None:
        """`missed` is the metric that strains the budget most, which may know a better measure."""
        self._mode, self._missed = mode, None if reference.hides_its_values else missed
        kinds = reference.original.confirmed.kinds
        self._unused = {name for name, each in kinds.items() if each.value.kind == "unused"}
        self._items = mode.items
        board = Switchboard(mode.wide, mode.items)
        mode.wire(board)
        self._input = board.flags.name or ""
        model = finished(board.workspace)
        if reference.hides_its_values:
            open_decisions(model, find_decisions(model.graph))
        self._session = Session(reference.runner, model, optimize=True)
        self._found_parts: dict[str, list[Part]] = {}
        self._wide: dict[Case, Outputs] = {}

    def _error(self, narrowed: Collection[Item], case: Case) -> float:
        if case not in self._wide:
            if isinstance(result := self._run((), case), Failure):
                raise _cannot_search(result)
            self._wide[case] = result
        wide, narrow = self._wide[case], self._run(narrowed, case)
        if isinstance(narrow, Failure):
            return math.inf
        if (distance := self._by_metric(case, wide, narrow)) is not None:
            return distance
        return max(
            compare(part.of(wide[name]), part.of(narrow[name]), rtol=0, atol=0).rel_l2_error
            for name in wide.keys() - self._unused
            for part in (WHOLE, *self._parts(name, wide[name]))
        )

    def _by_metric(self, case: Case, wide: Outputs, narrow: Outputs) -> float | None:
        if self._missed is None or (output := self._missed.output).name not in wide:
            return None
        examples = Examples.of([case], output.examples.batch)
        results = replace(output, examples=examples, expected={case: wide}).results(case, narrow)
        return (
            math.inf
            if layout_problem(results.expected, results.actual)
            else self._missed.distance(results)
        )

    def _parts(self, name: str, value: Any) -> list[Part]:
        if name not in self._found_parts:
            self._found_parts[name] = budgeted_parts(find_parts([value], ()), [value])
        return self._found_parts[name]

    def harm(self, examples: Sequence[Examples], progress: Progress) -> dict[Item, float]:
        """The squared error that each item causes when it alone is narrowed."""
        if failure := self._session.load():
            raise _cannot_search(failure)
        harm: dict[Item, float] = {}
        cases = [case for each in examples for case in each.batches()]
        for group in self._mode.groups():
            progress(f"Measuring each {self._mode.unit}: {len(harm) + 1} of {len(self._items)}")
            errors = [np.fmin(self._error(group, case), _BROKEN) for case in cases]
            gain = float(np.mean(np.square(errors))) / sum(item.estimate for item in group)
            harm |= {item: gain * item.estimate for item in group}
        return harm

    def _run(self, narrowed: Collection[Item], case: Case) -> Outputs | Failure:
        flags = np.array([item in narrowed for item in self._items])
        return self._session.run({**case.feed, self._input: flags})


def _cannot_search(failure: Failure) -> UnverifiableError:
    return UnverifiableError(
        f"the search for what to keep wide could not run: {failure.message}; "
        "loosen the budget, or skip the search with --no-verify"
    )
