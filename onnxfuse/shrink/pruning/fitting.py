"""Learns from the examples which units matter, and refits the readers of those that stay."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.files.scratch import scratch_folder
from onnxfuse.graph.facts import Array
from onnxfuse.graph.nodes import operands
from onnxfuse.ops import DeclinedError
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.pruning.cutting import Change, Cut
from onnxfuse.shrink.pruning.groups import Group
from onnxfuse.shrink.pruning.layers import Dense
from onnxfuse.shrink.pruning.moments import Moments
from onnxfuse.shrink.pruning.stages import Shelf, Stages
from onnxfuse.targets.finish import finished

_MOST_ROWS = 16_384
# From outside these, a few solves may not reach the next layer's own ridge.
_USUAL_RIDGES = 1e-3, 1.0


@dataclass(frozen=True)
class Spread:
    """How the rows that a group's reader takes vary in the original."""

    mean: Array
    covariance: Array
    rows: int


@dataclass(frozen=True)
class _Wanted:
    """Some rows of a group's target in the original, on one case."""

    picked: Array
    weights: Array
    rows: Array


class Fitter:
    """The observer's cases are all that a fit sees. `folder` keeps the original's targets."""

    def __init__(
        self, wide: Workspace, groups: Sequence[Group], observer: Observer, folder: Path
    ) -> None:
        self._wide, self._groups, self._observer = wide, groups, observer
        self._targets = Shelf(folder)

    def survey(self) -> Iterator[tuple[Group, Spread]]:
        """One pass over the original, which must come before any refit."""
        taps = {each: (each.target, operands(each.reader.node)[0]) for each in self._groups}
        with self._stages(self._wide, [value for own in taps.values() for value in own]) as stages:
            for number, (group, values) in enumerate(taps.items(), 1):
                self._observer.progress(f"Ranking heads and channels: {number} of {len(taps)}")
                stages.compute(names := [value.name or "" for value in values])
                reader, (targets, inputs) = group.reader, map(stages.shelf.read, names)
                self._targets.write([group], ([each] for each in self._sampled(reader, targets)))
                moments = Moments(reader.channels * reader.places)
                for x, wanted in zip(inputs, self._targets.read(group), strict=True):
                    moments.add(wanted.weights, reader.rows(x, wanted.picked))
                yield group, Spread(*moments.centred(), moments.count)

    def _sampled(self, reader: Dense, targets: Iterator[Array]) -> Iterator[_Wanted]:
        cases, random = self._observer.cases, np.random.default_rng(0)
        most = math.ceil(max(_MOST_ROWS, 4 * reader.channels * reader.places) / len(cases))
        for case, target in zip(cases, targets, strict=True):
            rows = reader.result_rows(target)
            sizes = np.linalg.norm(rows, axis=1)
            usable = self._observer.real_rows(case, len(rows)) & np.isfinite(sizes)
            picked = np.sort(random.permutation(np.flatnonzero(usable))[:most])
            # A few tokens can be a thousand times the rest, and matter no more than they do.
            usual = np.median(sizes[picked]) if len(picked) else 0
            weights = usual / np.maximum(sizes[picked], usual) if usual else np.ones(len(picked))
            yield _Wanted(picked, weights.astype(np.float32), rows[picked])

    def refit(self, cut: Cut, groups: Sequence[Group]) -> dict[Group, Change]:
        """Each in turn, so that it also makes up for what the earlier ones lost."""
        readers = {group: cut.reader(group) for group in groups if cut.is_computed(group)}
        taps = {
            group: [cut.value(group.target), *(operands(reader.node)[:1] if reader else ())]
            for group, reader in readers.items()
        }
        changes, ridges = {}, dict[int, float]()
        with self._stages(cut.workspace, [v for own in taps.values() for v in own]) as stages:
            for number, (group, values) in enumerate(taps.items(), 1):
                self._observer.progress(f"Refitting the layers: {number} of {len(taps)}")
                stages.compute(names := [value.name or "" for value in values])
                layer = _Refitted(group.reader, readers[group], stages.shelf, names)
                targets = self._targets.read(group)
                changes[group] = layer.fit(targets, cut.results_kept(group), ridges)
        return changes

    @contextmanager
    def _stages(self, workspace: Workspace, values: Sequence[ir.Value]) -> Iterator[Stages]:
        fork, _ = workspace.fork()
        named = {value.name: value for node in fork.graph for value in node.outputs}
        fork.graph.outputs[:] = dict.fromkeys(named[value.name] for value in values)
        for value in fork.graph.outputs:
            value.dtype = ir.DataType.FLOAT
        fork.remove_dead(fork.graph)
        with scratch_folder(None) as folder:
            yield Stages(finished(fork), self._observer, folder)


class _Refitted:
    """`reader` is None where the sublayer is gone. `names` are those of its target and input."""

    def __init__(self, old: Dense, reader: Dense | None, shelf: Shelf, names: list[str]) -> None:
        self._old, self._reader, self._shelf, self._names = old, reader, shelf, names

    def fit(
        self, targets: Iterator[_Wanted], results: Array | slice, ridges: dict[int, float]
    ) -> Change:
        """It also changes the target on the shelf, as the refitted layer would give it.

        `ridges` holds that of the last layer of each size, which saves the next one a solve.
        """
        reader, old = self._reader, self._old
        width = reader.channels * reader.places if reader else 0
        moments = Moments(width, len(np.arange(old.results)[results]), ridges.get(old.size))
        for (y, *x), wanted in zip(self._values(), targets, strict=True):
            error = wanted.rows[:, results] - old.result_rows(y)[wanted.picked]
            moments.add(wanted.weights, self._rows(x, y, wanted.picked), error)
        change = Change(*moments.regression())
        ridges[old.size] = float(np.clip(moments.ridge, *_USUAL_RIDGES))
        if not (np.isfinite(change.weights).all() and np.isfinite(change.bias).all()):
            raise DeclinedError(f"the refit of {old.weight.name} meets NaN or infinity")
        corrected = (
            [y + old.shaped_like(self._rows(x, y) @ change.weights + change.bias, y)]
            for y, *x in self._values()
        )
        self._shelf.write(self._names[:1], corrected)
        return change

    def _values(self) -> Iterator[tuple[Array, ...]]:
        return zip(*map(self._shelf.read, self._names), strict=True)

    def _rows(self, x: list[Array], y: Array, picked: Array | None = None) -> Array:
        if self._reader:
            return self._reader.rows(x[0], picked)
        count = y.size // y.shape[self._old.axis] if picked is None else len(picked)
        return np.zeros((count, 0), np.float32)
