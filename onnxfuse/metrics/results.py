"""Both models' values of one output, laid out by example."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.metrics.pairing import Pairing, pair_rows
from onnxfuse.metrics.parts import WHOLE, Part
from onnxfuse.run.values import Array, Outputs, as_tensor, is_float
from onnxfuse.signature.kinds import Kind, Meaning
from onnxfuse.signature.outputs import OutputTraits
from onnxfuse.signature.signature import Signature


@dataclass(frozen=True)
class Table:
    expected: Array  # [examples, positions, columns]
    actual: Array
    real: Array  # [examples, positions]; false at padded tokens


@dataclass(frozen=True)
class Results:
    """Of one output on one case."""

    expected: Any
    actual: Any
    examples: int
    batch: tuple[int, int] | None = None  # its axis and its size, which counts filling rows too
    tokens: tuple[int, Array] | None = None  # their axis, and which are real in each row
    pairing: Pairing | None = None  # for the output that holds the boxes of detections
    boxes: tuple[Array, Array] | None = None  # of these scores, where another output holds them
    # What several metrics need of these values is worked out once.
    memo: dict[object, Any] = field(default_factory=dict, compare=False)

    def table(self, columns: int | None = None, part: Part = WHOLE) -> Table:
        """`columns` is an axis. By default it is the last that holds no examples or tokens."""
        if (key := ("table", columns, part)) not in self.memo:
            self.memo[key] = self._table(columns, part)
        table: Table = self.memo[key]
        return table

    def _table(self, columns: int | None, part: Part) -> Table:
        want, got = (as_tensor(part.of(each)) for each in (self.expected, self.actual))
        batch_axis, rows = self.batch or (None, 1)
        token_axis, real = self.tokens or (None, np.ones((rows, 1), bool))
        if columns is None or columns >= want.ndim:
            free = [axis for axis in range(want.ndim) if axis not in (batch_axis, token_axis)]
            columns = free[-1] if free else None
        first = [axis for axis in (batch_axis, token_axis) if axis not in (None, columns)]
        order = [*first, *(a for a in range(want.ndim) if a not in (*first, columns))]
        width = 1 if columns is None else want.shape[columns]
        positions = math.prod(want.shape[axis or 0] for axis in order) // rows
        order += [] if columns is None else [columns]
        want, got = (
            _computable(each.transpose(order).reshape(rows, positions, width))
            for each in (want, got)
        )
        if token_axis is not None and token_axis == columns:
            want, got = (np.where(real[:, None], each, -np.inf) for each in (want, got))
            real = np.ones((rows, 1), bool)
        real = np.repeat(real, positions // real.shape[1], axis=1)
        return Table(want[: self.examples], got[: self.examples], real[: self.examples])


def _computable(values: Array) -> Array:
    is_narrow = is_float(values.dtype) and values.itemsize < 4
    return values.astype(np.float32) if is_narrow else values


@dataclass(frozen=True)
class Output:
    """One output of the original, with what it gave for all examples."""

    name: str
    meaning: Meaning
    signature: Signature
    examples: Examples
    expected: Mapping[Case, Outputs]
    is_guess: bool = True  # Nothing shows its meaning.

    @property
    def traits(self) -> OutputTraits:
        return self.signature.outputs[self.name]

    @cached_property
    def as_shown(self) -> Output:
        """Without what is only guessed."""
        return self.taken_for("numbers") if self.is_guess else self

    def taken_for(self, kind: Kind) -> Output:
        if self.meaning.kind == kind:
            return self
        axes = self._long_axes()[-1:] if kind == "embedding" else self.meaning.axes
        return replace(self, meaning=Meaning(kind, axes))

    def may_hold(self, kind: Kind) -> bool:
        """Whether it can hold embeddings, or else classes, if the user says so."""
        if not (self.is_float and self.traits.follows_data):
            return False
        if kind == "embedding":
            return bool(self._long_axes()) and self.meaning.kind not in ("cache", "detections")
        return self.is_guess and bool(self.meaning.axes)

    @property
    def batch_axis(self) -> int | None:
        batch = self.signature.batch
        axis = batch.outputs.get(self.name) if batch else None
        return None if self.meaning.kind == "detections" and axis else axis

    @cached_property
    def originals(self) -> list[Results]:
        """The original beside itself, from which a metric learns what is usual."""
        return [self.results(case, self.expected[case]) for case in self.examples.cases]

    @cached_property
    def is_float(self) -> bool:
        return any(is_float(each.dtype) for each in self.values())

    def values(self) -> Iterator[Array]:
        tensors = (as_tensor(self.expected[case][self.name]) for case in self.examples.cases)
        return (each for each in tensors if each.size)

    def position_axes(self, columns: int | None) -> int:
        """How many axes hold several results of one example, beside the columns."""
        return len({*self._long_axes()} - {columns})

    def _long_axes(self) -> tuple[int, ...]:
        shapes = {each.shape for each in self.values()}
        axes = {axis for shape in shapes for axis, size in enumerate(shape) if size > 1}
        return tuple(sorted(axes - {self.batch_axis}))

    def results(self, case: Case, actual: Outputs, expected: Outputs | None = None) -> Results:
        """`expected` is another run of the original."""
        name, signature = self.name, self.signature
        expected, pairing = expected or self.expected[case], None
        if self.meaning.kind == "detections":
            pairing = pair_rows(signature.outputs, expected, actual)
            if pairing and name in pairing.expected:
                expected, actual = pairing.expected, pairing.actual
        shape, axis = as_tensor(expected[name]).shape, self.batch_axis
        rows = signature.batch.size(case.feed) if signature.batch else 1
        is_batched = axis is not None and axis < len(shape) and rows and shape[axis] % rows == 0
        batch = (axis or 0, rows) if is_batched else None
        examples = len(self.examples.rows[case]) if is_batched else 1
        own = pairing if pairing and pairing.boxes == name else None
        tokens = self._tokens(case, shape, batch)
        return Results(
            expected[name],
            actual[name],
            examples,
            batch,
            tokens,
            own,
            self._boxes(shape, expected, actual),
        )

    def _boxes(
        self, shape: tuple[int, ...], expected: Outputs, actual: Outputs
    ) -> tuple[Array, Array] | None:
        """From an output with four numbers at each position of these scores."""
        is_head = (
            self.meaning.kind == "thresholds" and not self.meaning.columns and not self.batch_axis
        )
        places = tuple(n for axis, n in enumerate(shape) if axis not in self.meaning.axes)
        for name in sorted(expected.keys() - {self.name}) if is_head and len(places) == 2 else ():
            both = as_tensor(expected[name]), as_tensor(actual.get(name))
            if both[0].shape == both[1].shape == (*places, 4) and is_float(both[0].dtype):
                return both
        return None

    def _tokens(
        self, case: Case, shape: tuple[int, ...], batch: tuple[int, int] | None
    ) -> tuple[int, Array] | None:
        for mask, real in self.signature.real_tokens(case.feed):
            axis = mask.outputs.get(self.name, len(shape))
            is_by_row = len(real) == (shape[batch[0]] if batch else 1)
            # A mask may cover a cache too.
            if is_by_row and axis < len(shape) and 0 < shape[axis] <= real.shape[1]:
                return axis, real[:, -shape[axis] :]
        return None
