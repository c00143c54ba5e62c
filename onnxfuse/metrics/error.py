"""`--max-error`: the relative L2 error of each example, and of each column."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from onnxfuse.errors import plural
from onnxfuse.metrics.metric import MARGIN, Metric, Reading, growth_of_worst, share_of
from onnxfuse.metrics.parts import SAMPLED_CASES, WHOLE, Part, budgeted_parts, find_parts
from onnxfuse.metrics.results import Output, Results, Table
from onnxfuse.run.values import MASKED_BELOW, Array

_FEW_NUMBERS = 8
_MOST_COLUMNS, _FEWEST_SAMPLES = 64, 8
_DENSE = 0.9  # the share of a column that is not zero
_CONSTANT = 1e-4  # a column's spread over its size


def error_metrics(output: Output, limit: float) -> Iterator[Metric]:
    meaning = output.meaning
    is_numeric = all(each.dtype.kind not in "bOUS" for each in output.values())
    if (
        meaning.kind == "labels"
        or not is_numeric
        or (meaning.kind == "detections" and not output.is_float)
    ):
        return
    yield Error(output, limit)
    if output.is_float and meaning.kind in ("numbers", "score", "classes", "embedding"):
        yield ColumnError(output, limit)
        yield from [Variation(output, min(2 * limit, 0.5))] if output.examples.are_real else []


def _counted(table: Table) -> tuple[Array, Array]:
    """The original's numbers and their errors, with zeros wherever they do not count."""
    want = table.expected
    want = want if want.dtype.kind == "f" else want.astype(np.float64)
    with np.errstate(all="ignore"):
        change = table.actual - want
        if not math.isfinite(want.sum(dtype=np.float64)):
            is_finite = np.isfinite(want)
            want, change = np.where(is_finite, want, 0), np.where(is_finite, change, 0)
        if want.min(initial=0) < MASKED_BELOW:
            # The fill of masked scores would drown the error of all the others.
            want = np.where((want < MASKED_BELOW) & (change == 0), 0, want)
    return want, change


def _squares(values: Array, real: Array, kept: str = "e") -> Array:
    """Summed over each example, or with "ec" over each of its columns."""
    by_position = "ep" + kept[1:]
    sums = np.einsum(f"epc,epc->{by_position}", values, values, dtype=np.float64)
    return np.asarray(np.einsum(f"{by_position},ep->{kept}", sums, real))


class Error(Metric):
    """Parts of an output that have a scale of their own, as scores beside boxes, count alone."""

    name = "error"

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        self._parts = [WHOLE, *_parts_of(output)]
        self._floors = [self._floor(part) for part in self._parts]

    def _floor(self, part: Part) -> tuple[float, float]:
        """The least mean square that an example is taken to have, and that of one that is all 0.

        A few numbers that take both signs land near zero by chance, and so do the scores of a photo
        that shows nothing. Their error says no more than that of a usual example.
        """
        powers, low, high, size = [], [], [], 0
        for results in self.output.originals:
            table = results.table(part=part)
            want, numbers = _counted(table)[0], table.real.sum(axis=1) * table.expected.shape[2]
            powers.append(_squares(want, table.real) / np.maximum(numbers, 1))
            if (size := max(size, numbers.max(initial=0))) < _FEW_NUMBERS and want.size:
                low.append(want.min(axis=(0, 1)))
                high.append(want.max(axis=(0, 1)))
        power = np.concatenate(powers)
        usual = float(np.median(power[power > 0])) if power.any() else 0.0
        if self.output.meaning.kind == "thresholds":
            return float(power.mean()) / 4, usual
        is_even = size < _FEW_NUMBERS and len({each.shape for each in low}) == 1
        crosses = is_even and (np.min(low, axis=0) * np.max(high, axis=0) <= 0).any()
        return usual * bool(crosses), usual

    def marks(self, results: Results) -> Array:
        errors = []
        for part, (floor, usual) in zip(self._parts, self._floors, strict=True):
            table = results.table(part=part)
            want, change = _counted(table)
            numbers, power = table.real.sum(axis=1) * want.shape[2], _squares(want, table.real)
            power = np.maximum(power, np.where(power > 0, floor, usual) * numbers)
            missed = _squares(change, table.real)
            with np.errstate(all="ignore"):
                errors.append(np.sqrt(np.where(missed > 0, missed / power, 0)))
        return np.stack([np.max(errors, axis=0), np.argmax(errors, axis=0)], axis=1)

    def read(self, marks: Array) -> Reading:
        error, part = marks[worst := int(marks[:, 0].argmax())]
        where = f" at {self._parts[int(part)]}" if part else ""
        examples = plural(len(marks), "example")
        wording = f"a relative L2 error of up to {error:.3g}{where} in {examples}"
        used = share_of(error, self.limit)
        mean, strain = float(marks[:, 0].mean()), used / MARGIN
        fitted = strain * growth_of_worst(marks[:, 0])
        return Reading(float(error), wording, worst, used, strain, mean=mean, fitted_strain=fitted)


class OverallError(Metric):
    """The user's threshold may be another, so over all examples the scores must stay near."""

    name, is_guard = "overall_error", True

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        parts = _parts_of(output) if output.meaning.columns else [WHOLE]
        self.parts = dict(zip(("scores", "boxes"), parts, strict=False))
        if len(output.meaning.thresholds) == 1:  # It is known, so the decisions say all.
            del self.parts["scores"]

    def marks(self, results: Results) -> Array:
        tables = (results.table(part=part) for part in self.parts.values())
        return np.stack([_squares(each, t.real) for t in tables for each in _counted(t)], axis=1)

    def read(self, marks: Array) -> Reading | None:
        sums, worst = marks.sum(axis=0).reshape(-1, 2), marks[:, 1::2].argmax(axis=0)
        readings = (
            overall_reading(what, power, missed, self.limit, int(example))
            for what, (power, missed), example in zip(self.parts, sums, worst, strict=True)
        )
        return max(readings, key=lambda each: each.value)


def overall_reading(
    what: str, power: float, missed: float, limit: float | None, worst: int
) -> Reading:
    """From the sums of the squares of the original's numbers, and of their errors."""
    used = share_of(error := math.sqrt(missed / power) if power else 0.0, limit)
    wording = f"the {what} have a relative L2 error of {error:.3g}, against a limit of {limit:g}"
    if what == "scores" and used > 1:
        wording += " (--output-kind NAME=thresholds:NUMBER judges only the decisions)"
    return Reading(error, wording, worst, used, used)


def _parts_of(output: Output) -> list[Part]:
    meaning, first = output.meaning, output.originals[0]
    if meaning.columns:
        size = next(output.values()).shape[axis := meaning.axes[0]]
        boxes = tuple(sorted({*range(size)} - {*meaning.columns}))
        return [Part(meaning.columns, axis, size), Part(boxes, axis, size)]
    values = [each.expected for each in islice(output.originals, 4 * SAMPLED_CASES)]
    taken = [each[0] for each in (first.batch, first.tokens) if each]
    found = find_parts(values, output.traits.precision.segments, taken)
    return budgeted_parts(found, values)


class _ByColumn(Metric):
    """The mean squared error of each column over all examples, against a scale of its own."""

    is_guard = True

    def __init__(self, output: Output, limit: float | None) -> None:
        super().__init__(output, limit)
        axes = output.meaning.axes
        self._axis = axes[0] if len(axes) == 1 else None
        tables = [self._table(each) for each in output.originals]
        self._scales, self._is_pooled = np.zeros(0), False
        if len({each.expected.shape[2] for each in tables}) > 1:
            return
        sums = np.zeros((4, tables[0].expected.shape[2]))
        for table in tables:
            rows = _counted(table)[0][table.real & ~np.isnan(table.expected).any(axis=2)]
            sums[0] += len(rows)
            sums[1] += np.count_nonzero(rows, axis=0)
            sums[2] += rows.sum(axis=0, dtype=np.float64)
            sums[3] += np.einsum("pc,pc->c", rows, rows, dtype=np.float64)
        if sums.size and (samples := sums[0, 0]) >= _FEWEST_SAMPLES:
            filled, mean, power = sums[1:] / samples
            # Each of a few columns means something, unless they are chances or a map's channels.
            is_table = len(mean) <= _MOST_COLUMNS and output.position_axes(self._axis) <= 1 + (
                not axes
            )
            is_table &= output.meaning.kind in ("numbers", "score")
            self._is_pooled = not is_table
            self._scales = self._scale(mean, power) * (filled >= _DENSE if is_table else 1)

    def _table(self, results: Results) -> Table:
        return results.table(self._axis)

    def _scale(self, mean: Array, power: Array) -> Array:
        raise NotImplementedError

    def marks(self, results: Results) -> Array:
        """How many positions an example has, and their squared errors over each scale."""
        table = self._table(results)
        if table.expected.shape[2] != len(self._scales) or not self._scales.any():
            return np.zeros((results.examples, 2))
        change = _counted(table)[1]
        if self._is_pooled:
            shares = _squares(change, table.real)[:, None] / self._scales.sum()
        else:
            missed, is_scaled = _squares(change, table.real, "ec"), self._scales > 0
            shares = np.divide(missed, self._scales, np.zeros_like(missed), where=is_scaled)
        return np.column_stack([table.real.sum(axis=1), shares])

    def _worst(self, marks: Array) -> tuple[float, str, int] | None:
        """The largest share, where it is, and the example that adds most to it."""
        if (positions := marks[:, 0].sum()) < _FEWEST_SAMPLES:
            return None
        column = int(marks[:, 1:].sum(axis=0).argmax())
        own, where = marks[:, 1 + column], f" in column {column}" if marks.shape[1] > 2 else ""
        return float(own.sum() / positions), where, int(own.argmax())

    def distance(self, results: Results) -> float | None:
        marks = self.marks(results).sum(axis=0)
        return math.sqrt(marks[1:].mean() / marks[0]) if marks[0] else None


class ColumnError(_ByColumn):
    """A large column would hide the error of a small one."""

    name = "column_error"

    def _scale(self, mean: Array, power: Array) -> Array:
        return power * (not self._is_pooled and len(power) > 1)

    def read(self, marks: Array) -> Reading | None:
        if (found := self._worst(marks)) is None:
            return None
        used = share_of(error := math.sqrt(found[0]), self.limit)
        return Reading(
            error, f"a relative L2 error of {error:.3g}{found[1]}", found[2], used, used / MARGIN
        )


class Variation(_ByColumn):
    """Beside a large offset, always giving the mean would be a small error."""

    name = "variance_lost"

    def _scale(self, mean: Array, power: Array) -> Array:
        variance = power - mean**2
        return np.where(variance > _CONSTANT**2 * power, variance, 0)

    def read(self, marks: Array) -> Reading | None:
        if (found := self._worst(marks)) is None:
            return None
        lost, where, worst = found
        wording = f"the error{where} is {math.sqrt(lost):.2g} times the original's own spread"
        if self.limit is not None:
            wording += f", against a limit of {math.sqrt(self.limit):.2g}"
        used = math.sqrt(share_of(lost, self.limit))
        return Reading(lost, wording, worst, used, used)
