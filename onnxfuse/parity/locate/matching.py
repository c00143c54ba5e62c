"""Tells which values of two traces hold the same numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.parity.locate.trace import Sketch, Trace
from onnxfuse.run.values import Array

MOST_ROW_PAIRS = 1 << 20
NEAREST_TRIED = 4
FEW = 8


@dataclass(frozen=True)
class Matches:
    """The values of each trace that have an equal in the other."""

    old_equal: set[ir.Value]
    new_equal: set[ir.Value]
    namesakes: dict[ir.Value, ir.Value]  # from new to old, where names can be trusted


class Matcher:
    def __init__(self, tolerance: float, real: Array | None) -> None:
        """`real` tells the tokens that are no padding, if there is any."""
        self._tolerance, self._real = tolerance, real
        self.has_padding = self._real is not None

    def match(self, old: Trace, new: Trace, *, real_only: bool) -> Matches:
        old_rows, new_rows = (
            {value: self._rows(sketch, real_only) for value, sketch in run.sketches.items()}
            for run in (old, new)
        )
        old_equal = self._with_equal(old_rows, new_rows)
        new_equal = self._with_equal(new_rows, old_rows)
        by_name = {value.name: value for value in old.sketches}
        namesakes = {value: by_name[value.name] for value in new.sketches if value.name in by_name}
        agreeing, disagreeing = [], []
        for value, other in namesakes.items():
            if len(old_rows[other]) == len(new_rows[value]):
                same = self._close(old_rows[other], new_rows[value])
            elif (aligned := _align(old.sketches[other], new.sketches[value])) is not None:
                same = self._close(aligned, new.sketches[value].rows)
            else:
                continue
            if same:
                agreeing.append(value)
            elif value in new_equal or other in old_equal:
                disagreeing.append(value)
        new_equal.update(agreeing)
        old_equal.update(map(namesakes.__getitem__, agreeing))
        # Two exports may give the same numbered names to different values.
        if len(disagreeing) > max(len(agreeing), FEW):
            return Matches(old_equal, new_equal, {})
        # Leaving a step out makes its result equal to an earlier value, and wrong all the same.
        new_equal.difference_update(disagreeing)
        old_equal.difference_update(map(namesakes.__getitem__, disagreeing))
        return Matches(old_equal, new_equal, namesakes)

    def _rows(self, sketch: Sketch, real_only: bool) -> Array:
        real = _real_rows(sketch, self._real) if real_only and self._real is not None else None
        return sketch.rows if real is None else np.asarray(sketch.rows[real])

    def _with_equal(
        self, own: dict[ir.Value, Array], other: dict[ir.Value, Array]
    ) -> set[ir.Value]:
        groups: dict[int, list[Array]] = {}
        for rows in other.values():
            groups.setdefault(len(rows), []).append(rows)
        # Equal values have nearly equal sums, so only the nearest few need a full comparison.
        sums = {size: np.array([_signature(r) for r in group]) for size, group in groups.items()}
        equal = set()
        for value, rows in own.items():
            if len(rows) in groups:
                gaps = np.abs(sums[len(rows)] - _signature(rows)).sum(axis=1)
                nearest = np.argsort(gaps)[:NEAREST_TRIED]
                if any(self._close(rows, groups[len(rows)][index]) for index in nearest):
                    equal.add(value)
        return equal

    def _close(self, left: Array, right: Array) -> bool:
        """Row by row, so that a fault in a few rows is not averaged away."""
        size = np.linalg.norm(left.astype(np.float64), axis=1)
        allowed = self._tolerance * (size + np.median(size))
        return bool((np.linalg.norm(left.astype(np.float64) - right, axis=1) <= allowed).all())


def distance(old: Sketch, new: Sketch) -> float:
    """The relative L2 distance of two sketches; infinite if their layouts are unrelated."""
    aligned = _align(old, new)
    if aligned is None:
        return math.inf
    want = aligned.astype(np.float64)
    return float(np.linalg.norm(want - new.rows) / max(float(np.linalg.norm(want)), 1e-30))


def _align(old: Sketch, new: Sketch) -> Array | None:
    """The original's rows in the candidate's order, also where the candidate keeps only some."""
    if _width(old) != _width(new) or len(new.rows) > len(old.rows):
        return None
    if len(new.rows) == len(old.rows):
        return old.rows
    if len(new.rows) * len(old.rows) > MOST_ROW_PAIRS or old.kind != "f":
        return None
    nearest = np.abs(new.rows[:, None] - old.rows[None]).sum(axis=2).argmin(axis=1)
    return np.asarray(old.rows[nearest])


def _width(sketch: Sketch) -> int:
    return math.prod(sketch.shape) // len(sketch.rows)


def _signature(rows: Array) -> Array:
    return np.asarray(np.linspace(1, 2, len(rows)) @ rows)


def _real_rows(sketch: Sketch, real: Array) -> Array | None:
    """Which rows belong to real tokens, if the tensor has a batch and a token axis."""
    leading = sketch.shape[:-1]
    if math.prod(leading) != len(sketch.rows):
        return None
    if leading == (real.size,):
        return real.reshape(-1)
    for axis in range(1, len(leading)):
        if (leading[0], leading[axis]) == real.shape:
            others = [each for each in range(1, len(leading)) if each != axis]
            return np.broadcast_to(np.expand_dims(real, others), leading).reshape(-1)
    return None
