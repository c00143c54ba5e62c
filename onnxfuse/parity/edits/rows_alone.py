"""Confirms that a model which was given a new batch computes each row as the old one does alone.

It knows the batch's axis in the inputs, and nothing of how the model was rewritten.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import PARITY_RECIPES, Case
from onnxfuse.data.invented.branches import forced, ways_to
from onnxfuse.data.invented.inventor import CaseResult
from onnxfuse.graph.dataflow import SHAPE_READERS, data_values, made_from, sources_of
from onnxfuse.graph.nodes import attribute
from onnxfuse.parity.comparison import Comparison
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.parity.edits.loud_row import disturbed, quiet_and_loud
from onnxfuse.parity.edits.new_batch import MOST_PARTS, NewBatch
from onnxfuse.parity.edits.row_layout import (
    LayoutError,
    nearly_equal,
    rows_have_moved,
    stacked_rows,
)
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Outputs

_MOST_GROUPS = 3
# Rows differ in their padding and their loudness too, so that what they must not share shows.
_RECIPES = (
    PARITY_RECIPES[1],
    replace(PARITY_RECIPES[2], scale=3.0, shift=0.5),
    PARITY_RECIPES[4],
    PARITY_RECIPES[0],
)
_RANDOM_SPREADS = {"RandomNormal": "scale", "RandomUniform": "high"}


@dataclass
class RowsCompared:
    """What came of running the rows together and alone."""

    problem: str | None = None  # how a batch differs from its rows
    runs: bool = True
    is_shown: bool = False  # whether the rows had results of their own, so that mixing would show
    missed: list[str] = field(default_factory=list)  # the branches that no row took
    undecided: str | None = None  # one of those, which the rows would have to choose together


class RowsAlone:
    """Runs the model with its old batch once, and holds any number of rewrites against that."""

    def __init__(self, model: ir.Model, batch: NewBatch, experimenter: Experimenter) -> None:
        self._model, self._batch = model, batch
        self._experimenter = replace(
            experimenter, given=[p for feed in experimenter.given for p in batch.parts(feed)]
        )
        self._behind = _floats_behind_decisions(model)
        self._missed: list[str] = []
        self.failure: Failure | None = None

    @cached_property
    def groups(self) -> list[list[CaseResult]]:
        """In each, the runs differ only in the values of the inputs that have the batch."""
        with self._experimenter.opened(self._observable(self._model)) as original:
            cases = [case for case in original.accepted.cases if not case.after]
            pairs = zip(cases, original.results(cases), strict=True)
            trials = [(case, each) for case, each in pairs if not isinstance(each, Failure)]
            self.failure = original.accepted.failure
            groups = self._chosen(trials, lambda seen: len(original.coverage(seen)[1]))
            for group in groups:
                for recipe in _RECIPES:
                    if len(group) < MOST_PARTS or (recipe is _RECIPES[0] and not original.given):
                        found = original.example(recipe, group[0][0].feed, self._batch.axes)
                        group += [found] if found and self._alike(group[0][0], found[0]) else []
            self._missed = original.coverage([case for group in groups for case, _ in group])[1]
        return groups

    def _chosen(
        self, trials: list[CaseResult], missing: Callable[[list[Case]], int]
    ) -> list[list[CaseResult]]:
        """A few of the runs, and each further one that takes another branch."""
        groups: list[list[CaseResult]] = []
        for trial in trials:
            seen = [case for group in groups for case, _ in group]
            is_new = missing([*seen, trial[0]]) < missing(seen)
            group = next((each for each in groups if self._alike(each[0][0], trial[0])), None)
            if group is None and (is_new or len(groups) < _MOST_GROUPS):
                groups.append([trial])
            elif group is not None and (is_new or len(group) < MOST_PARTS):
                group.append(trial)
        return groups

    def _alike(self, first: Case, other: Case) -> bool:
        return self._batch.alike(first.feed, other.feed)

    def are_independent(self) -> bool:
        """Whether in a batch of the old size some output follows its rows to another place."""
        old = self._batch.old
        for (case, result), (other, _) in (group[:2] for group in self.groups[:1] if group[1:]):
            # The last row comes first and is another, so all the rest move on by one.
            moved = self._batch.joined([case.feed, other.feed], [old, *range(old - 1)])
            (actual,) = self._experimenter.results(self._observable(self._model), [moved])
            for name, before in result.items() if not isinstance(actual, Failure) else ():
                if isinstance(before, np.ndarray) and rows_have_moved(before, actual[name], old):  # type: ignore[index]
                    return True
        return False

    def compare(self, rebatched: ir.Model) -> RowsCompared:
        """A branch that the inputs' values decide, and that no row took, is forced in both."""
        outcome, graph = self._as_they_run(rebatched), self._model.graph
        fed = (value for value in graph.inputs if value.name in self._batch.axes)
        of_rows = made_from(graph, fed, lambda node: node.op_type not in SHAPE_READERS)
        by_rows = (label for label, _ in ways_to(graph, of_rows) if label in outcome.missed)
        outcome.undecided = next(by_rows, None)
        for label, way in ways_to(graph, data_values(graph)):
            if label in outcome.missed and not outcome.problem:
                rows = RowsAlone(forced(self._model, way), self._batch, self._experimenter)
                if problem := rows._as_they_run(forced(rebatched, way)).problem:
                    outcome.problem = f"with {label} taken, {problem}"
        return outcome

    def _as_they_run(self, rebatched: ir.Model) -> RowsCompared:
        outcome = RowsCompared(missed=self._missed if self.groups else [])
        experimenter, truth, actual = (
            replace(self._experimenter, given=()),
            dict[Case, Outputs](),
            [],
        )
        with ExitStack() as stack:
            original = stack.enter_context(experimenter.opened(self._observable(rebatched)))
            plans = list(self._plans())
            cases = [
                Case(
                    f"a batch of {len(rows)}", self._batch.joined([c.feed for c, _ in group], rows)
                )
                for group, rows in plans
            ]
            for case, (group, rows), got in zip(cases, plans, original.results(cases), strict=True):
                if isinstance(got, Failure):
                    return RowsCompared(f"{case.label} does not run: {got.message}", runs=False)
                truth[case] = {}
                for name in original.interface.outputs:
                    alone = [result[name] for _, result in group]
                    try:
                        truth[case][name] = stacked_rows(alone, rows, self._batch.old, got[name])
                    except LayoutError as error:
                        return RowsCompared(f"in {case.label}, {name} {error}")
                    outcome.is_shown |= any(not nearly_equal(alone[0], each) for each in alone[1:])
                actual.append(got)
            if truth:
                comparison = Comparison(
                    original,
                    experimenter.runner,
                    experimenter.options,
                    original.outputs,
                    None,
                    truth,
                )
                outcome.problem = next(_differences(comparison, cases, actual), None)
        if truth and not outcome.problem:
            outcome.problem = self._beside_a_loud_row(rebatched)
        return outcome

    def _beside_a_loud_row(self, rebatched: ir.Model) -> str | None:
        batch = self._batch
        size = batch.new if isinstance(batch.new, int) else 2
        free = batch.axes.keys() - self._experimenter.options.ranges.keys()
        if size < 2 or not (ends := quiet_and_loud(self.groups[0][0][0].feed, free)):
            return None
        # A quantizer's step is shared by the rows of any batch, and is that model's rounding.
        if any(node.op_type.startswith("DynamicQuantize") for node in rebatched.graph.all_nodes()):
            return None
        model = self._observable(rebatched)
        quiet, loud = ([row % batch.old + at for row in range(size)] for at in (0, batch.old))
        feeds = [batch.joined(ends, rows) for rows in (quiet[:-1] + loud[-1:], quiet, loud)]
        runs = [
            each
            for each in self._experimenter.results(model, feeds)
            if not isinstance(each, Failure)
        ]
        name = disturbed(*runs) if len(runs) == len(feeds) else None
        return name and f"{name} changes for a quiet row when another row is loud"

    def _plans(self) -> Iterator[tuple[list[CaseResult], list[int]]]:
        """Which rows of a group's runs each batch holds."""
        old, new = self._batch.old, self._batch.new
        for number, group in enumerate(self.groups):
            rows = len(group) * old
            sizes = (
                [new] if isinstance(new, int) else [max(rows, 2), old + 1, 1][: 1 if number else 3]
            )
            for turn, size in enumerate(dict.fromkeys(sizes)):
                # Past the first round the order is random, so that no shift maps it to itself.
                further = np.random.default_rng(0).integers(rows, size=max(size - rows, 0))
                order = [*np.roll(np.arange(rows), -turn)[:size], *further]
                if size > 1 or old > 1 or isinstance(new, int):
                    yield group, [int(row) for row in order]

    def _observable(self, model: ir.Model) -> ir.Model:
        """With further outputs, and without chance, which would differ between any two runs."""
        model = model.clone()
        graph = model.graph
        made = {value.name: value for node in graph for value in node.outputs}
        for value in (made[name] for name in self._behind if name in made):
            value.shape = None
            graph.outputs.append(value)
        for node in graph.all_nodes():
            if spread := _RANDOM_SPREADS.get(node.op_type.removesuffix("Like")):
                low = attribute(node, "mean" if spread == "scale" else "low", 0.0) + 0.5
                for name, number in (
                    {"mean": low, "scale": 1e-30}
                    if spread == "scale"
                    else {"low": low, "high": low}
                ).items():
                    node.attributes[name] = ir.AttrFloat32(name, number)
        return model


def _floats_behind_decisions(model: ir.Model) -> list[str | None]:
    """A label may be the same for every invented row, while its scores are not."""
    read = sources_of(model.graph.outputs)
    scores = (
        node.inputs[0]
        for node in model.graph
        if node.op_type in ("ArgMax", "ArgMin") and node.outputs[0] in read
    )
    return list(
        {
            each.name: None
            for each in scores
            if each and each.producer() and not each.is_graph_output()
        }
    )


def _differences(
    comparison: Comparison, cases: list[Case], results: list[Outputs]
) -> Iterator[str]:
    for each in comparison.findings(dict(zip(cases, results, strict=True))):
        if each.drowned or not each.passed:
            found = each.difference
            how = found.problem or f"is off by {found.max_abs_error:.2g}"
            yield f"in {each.case.label}, {each.name} {how}, against the same rows run alone"
