"""Fills inputs with values that suit their roles."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Mark, Recipe
from onnxfuse.data.invented.shapes import Shapes
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.inputs import Input
from onnxfuse.signature.masks import guessed_mask

# After a refusal, tamer values are tried: positive floats with integers of one, then of zero.
Style = Literal["varied", "ones", "zeros"]

STYLES: tuple[Style, ...] = ("varied", "ones", "zeros")
_WORDS = ("the", "quick", "Brown", "fox", "café", "42")
_FARTHEST_POSITION = 256
_TAME = 30  # the largest scale for an input that sets how much work a run is


@dataclass(frozen=True)
class Filler:
    """Makes the values of one case."""

    recipe: Recipe
    shapes: Shapes
    style: Style
    ranges: Mapping[str, tuple[float, float]]
    rng: np.random.Generator

    def feed(self, inputs: list[Input]) -> dict[str, Any]:
        feed = {}
        for item in inputs:
            if item.port.has_default and item.name not in self.ranges:
                if item.default is not None and self.recipe.feeds_optional_inputs:
                    feed[item.name] = self._overridden(item.default)
            elif (
                item.port.required or self.recipe.feeds_optional_inputs or item.name in self.ranges
            ):
                feed[item.name] = self._contained(item, item.port.containers)
        return feed

    def _overridden(self, default: Array) -> Array:
        if is_float(default.dtype) and self.style != "zeros":
            # Signs stay as they are, since a variance or a step must remain positive.
            factor = self.rng.uniform(1.1, 1.5, default.shape)
            return np.asarray(np.where(default == 0, factor - 1, default * factor), default.dtype)
        if self.style == "varied" and default.dtype.kind in "biu":
            return np.asarray(~default if default.dtype.kind == "b" else default + 1, default.dtype)
        return default

    def _contained(self, item: Input, containers: tuple[str, ...]) -> Any:
        if not containers:
            return self._tensor(item, self.shapes.of[item.name])
        if containers[0] == "sequence":
            count = 3 - self.recipe.turn % 3 if self.style == "varied" else 3
            return [self._contained(item, containers[1:]) for _ in range(count)]
        if containers[0] == "map":
            numbered = item.port.key_dtype is not None and item.port.key_dtype.kind == "i"
            keys = item.role.choices or list(range(4) if numbered else _WORDS)
            return dict(zip(keys, self._tensor(item, (len(keys),)).tolist(), strict=True))
        return self._contained(item, containers[1:])

    def _tensor(self, item: Input, shape: tuple[int, ...]) -> Array:
        dtype = item.port.dtype or np.dtype(np.float32)
        if item.name in self.ranges:
            low, high = self.ranges[item.name]
            if is_float(dtype):
                return np.asarray(self.rng.uniform(low, high, shape), dtype)
            whole = self.rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
            return np.asarray(whole, dtype)
        values: Any
        if item.is_mask and shape:
            values = self._mask(item, shape, dtype)
        elif dtype.kind == "O":
            values = self._strings(item, shape)
        elif dtype.kind == "b":
            values = self._booleans(shape)
        elif is_float(dtype):
            values = self._floats(item, shape)
        else:
            values = self._integers(item, shape, dtype)
        values = np.broadcast_to(values, shape).astype(dtype, order="C")
        is_free = item.role.kind in ("data", "positive") and not (item.role.limit or item.sets_work)
        marks = [mark for mark in self.recipe.marks if mark.input == item.name]
        return self._at_marks(values, marks) if marks and is_free else values

    def _at_marks(self, values: Array, marks: list[Mark]) -> Array:
        layout, is_whole = marks[0].layout, values.dtype.kind in "iu"
        if len(layout) != values.ndim or not (is_whole or is_float(values.dtype)):
            return values
        by_column = defaultdict(list)
        for mark in marks:
            if mark.layout == layout and not (is_whole and math.isnan(mark.centre)):
                by_column[mark.column].append((mark.centre, mark.spread))
        limits = ir.DataType.from_numpy(values.dtype)
        for column, pool in by_column.items():
            index = np.unravel_index(column, layout)
            at = tuple(slice(None) if n == 1 else i for i, n in zip(index, layout, strict=True))
            picked = np.array(pool)[self.rng.integers(len(pool), size=np.shape(values[at]))]
            drawn = picked[..., 0] + picked[..., 1] * self.rng.standard_normal(picked.shape[:-1])
            # A row in which every value is missing would take one path only.
            is_missing = np.isnan(drawn) | (len(pool) == 1 and not pool[0][1])
            drawn = np.where(is_missing & (self.rng.random(drawn.shape) < 0.5), values[at], drawn)
            values[at] = np.clip(np.rint(drawn) if is_whole else drawn, limits.min, limits.max)
        return values

    def _real_lengths(self, rows: int, length: int) -> Array:
        """How many positions of each row are real. Masks and lengths both follow it."""
        lengths = np.full(rows, length)
        if self.recipe.padding != "no":
            # The first row of several is full, as in a batch padded to its longest.
            shares = np.resize([0.6, 0.3, 0.8], rows)
            first = int(rows > 1)
            lengths[first:] = np.ceil(length * shares[: rows - first])
        return lengths

    def _mask(self, item: Input, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        rows, width = shape[0] if len(shape) > 1 else 1, shape[-1]
        real = np.arange(width) < self._real_lengths(rows, width)[:, None]
        if self.recipe.padding == "left":
            real = real[:, ::-1]
        if is_total := self.recipe.padding == "total":
            real[-1] = False
        real = np.broadcast_to(real.reshape(*shape[:-1][:1], *[1] * (len(shape) - 2), width), shape)
        if self.recipe.padding == "scattered":
            real = self.rng.permuted(real, axis=-1)
        if item.role.kind == "bias":
            return np.where(real, 0, -np.inf if is_total else -1e4 if dtype.itemsize < 4 else -1e9)
        return ~real if guessed_mask(item).hides else real

    def _strings(self, item: Input, shape: tuple[int, ...]) -> Array:
        words = [choice for choice in item.role.choices if isinstance(choice, str)]
        if self.style == "varied" or not words:
            words += _WORDS[:1] if words else _WORDS
        # One category where the model has a list of them; now and then a sentence.
        count = 4 if self.recipe.turn % 3 == 1 and self.style == "varied" else 1
        texts = [" ".join(self.rng.choice(words, count)) for _ in range(math.prod(shape))]
        return np.array(texts, object).reshape(shape)

    def _booleans(self, shape: tuple[int, ...]) -> Any:
        if self.style != "varied":
            return self.style == "ones"
        if math.prod(shape) == 1 and self.recipe.flags is not None:
            return self.recipe.flags
        if math.prod(shape) == 1 and self.recipe.turn < 2:
            return self.recipe.turn == 0  # on with a cache and off without, as decoders expect
        return self.rng.random(shape) < 0.5

    def _floats(self, item: Input, shape: tuple[int, ...]) -> Any:
        if self.style != "varied":
            return self.rng.uniform(0.1, 0.9, shape)
        recipe = self.recipe
        values: Any
        if item.role.span:
            values = self.rng.uniform(*item.role.span, shape)
        elif item.role.kind == "positive":
            values = self.rng.uniform(0.5, 1.25, shape)
        else:
            values = self.rng.standard_normal(shape, np.float32)
        if item.sets_work and (recipe.probe or max(recipe.scale, abs(recipe.shift)) > _TAME):
            return values
        values = self._planted(values if item.role.span else values * recipe.scale + recipe.shift)
        limit = ir.DataType.from_numpy(item.port.dtype or np.dtype(np.float32)).max
        return np.where(np.isinf(values), values, np.clip(values, -limit, limit))

    def _planted(self, values: Any) -> Any:
        if not self.recipe.planted:
            return values
        exact = self.rng.choice(self.recipe.planted, np.shape(values))
        return np.where(self.rng.random(np.shape(values)) < 0.5, exact, values)

    def _far_integers(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """Of both signs and of all magnitudes. Zero would end the process in a division."""
        sizes = np.rint(float(self.recipe.reach) ** np.sqrt(self.rng.random(shape)))
        values = self._planted(sizes * self.rng.choice([-1, 1], shape))
        limits = ir.DataType.from_numpy(dtype)
        values = np.clip(values if limits.min else np.abs(values), limits.min + 1, limits.max)
        return np.where(values == 0, 1, values)

    def _integers(self, item: Input, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        role, count = item.role, math.prod(shape)
        total = self.shapes.past + self.shapes.length
        if role.kind in ("last", "total"):
            return total - (role.kind == "last")
        if role.kind == "length" and self.style == "varied":
            return self._real_lengths(count, self.shapes.length).reshape(shape)
        if role.kind == "position" and shape:
            return self._positions(shape, role.limit)
        if role.kind == "shape" and count:
            return np.array([-1] + [1] * (count - 1)).reshape(shape)
        if role.limit and self.style == "varied":
            return self._indices(count, role.limit, role.choices).reshape(shape)
        if self.recipe.reach and role.kind == "data" and not item.sets_work:
            return self._far_integers(shape, dtype)
        if role.choices and self.style != "zeros":
            # A neighbour of each takes the other side of the comparison.
            others = [choice + step for step in (1, -1) for choice in role.choices]
            pool = role.choices + (others if self.style == "varied" else [])
            return (
                pool[self.recipe.turn % len(pool)] if count == 1 else self.rng.choice(pool, shape)
            )
        if self.style != "varied":
            return int(self.style == "ones")
        if dtype.itemsize == 1:
            return self.rng.integers(0, 256, shape)  # pixels or quantized values: the whole range
        # Never zero, which ends the process in an integer division.
        return self.rng.integers(1, 5 if count <= 4 else 10, shape)

    def _positions(self, shape: tuple[int, ...], limit: int | None) -> Array:
        if self.recipe.padding == "scattered" and self.style == "varied":
            return self.rng.integers(0, limit or _FARTHEST_POSITION, shape)
        positions = self.shapes.past + np.arange(shape[-1])
        return np.minimum(positions, limit - 1) if limit else positions

    def _indices(self, count: int, limit: int, special: list[Any]) -> Array:
        """One index from each equal part of the table, with both ends and the special ones."""
        indices = ((np.arange(count) + self.rng.random(count)) * limit / max(count, 1)).astype(int)
        if count > 4:
            indices[0], indices[-1] = 0, limit - 1
            chosen = [index for index in special if 0 <= index < limit][:2]
            indices[1 : 1 + len(chosen)] = chosen
        rows = [row for row in self.recipe.rows if row < limit][:count]
        indices[: len(rows)] = rows
        return self.rng.permutation(indices)
