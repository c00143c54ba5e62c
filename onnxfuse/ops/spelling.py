"""Writes common ops as the model's opset spells them, for expansions and for rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import (
    Dim,
    Poly,
    Shape,
    copies_another_size,
    divide,
    names_in,
    nonnegative,
    product,
    symbol,
)
from onnxfuse.graph.facts import Facts, fixed
from onnxfuse.graph.nodes import operands

ALLOWZERO_SINCE = 14


class DeclinedError(Exception):
    """The region has a rule's structure, but must stay as it is. The message says why."""


class Speller(ABC):
    """The engine's `Builder` supplies the nodes and the constants."""

    facts: Facts
    nodes: list[ir.Node]

    @abstractmethod
    def node(
        self,
        op: str,
        inputs: Iterable[ir.Value | None],
        attributes: Iterable[ir.Attr] = (),
        outputs: int = 1,
    ) -> ir.Node: ...

    @abstractmethod
    def const(self, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value: ...

    @abstractmethod
    def can_use_opset(self, opset: int, cause: str) -> bool:
        """Declines if the output's opset will be lower. False if that cannot be told yet."""

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, ir.convenience.convert_attributes(attributes)).outputs[0]

    def like(self, value: Any, other: ir.Value) -> ir.Value:
        """A constant of another value's type."""
        return self.const(value, self.facts.dtype(other))

    def shape(self, value: ir.Value | None) -> Shape:
        shape = self.facts.shape(value)
        if shape is None:
            raise DeclinedError(f"the rank of '{value and value.name}' is not known")
        return shape

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if dtype is None:
            raise DeclinedError("the element type is not known")
        return x if self.facts.dtype(x) == dtype else self.op("Cast", x, to=int(dtype))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def swap(self, x: ir.Value, a: int = -2, b: int = -1) -> ir.Value:
        order = list(range(len(self.shape(x))))
        order[a], order[b] = order[b], order[a]
        return self.transpose(x, order)

    def _along(
        self, op: str, since: int, x: ir.Value, axes: Iterable[int], **more: Any
    ) -> ir.Value:
        axes, rank = list(axes), self.facts.rank(x)
        if rank is not None:
            axes = [axis % (rank + len(axes) * (op == "Unsqueeze")) for axis in axes]
        if self.facts.opset >= since:
            return self.op(op, x, self.const(axes), **more)
        return self.op(op, x, axes=axes, **more)

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self._along("Unsqueeze", 13, x, axes) if axes else x

    def squeeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self._along("Squeeze", 13, x, axes) if axes else x

    def with_rank(self, x: ir.Value, rank: int) -> ir.Value:
        return self.unsqueeze(x, *range(rank - len(self.shape(x))))

    def reduce(self, op: str, x: ir.Value, *axes: int, keep: bool = True) -> ir.Value:
        return self._along(op, 13 if op == "ReduceSum" else 18, x, axes, keepdims=int(keep))

    def lengthened(self, x: ir.Value, axes: Iterable[int], fill: float) -> ir.Value:
        """`x` with one more position at the end of each of these axes."""
        rank = len(self.shape(x))
        longer = {axis % rank for axis in axes}
        pads = [0] * rank + [int(axis in longer) for axis in range(rank)]
        if not longer:
            return x
        if self.facts.opset >= 11:
            return self.op("Pad", x, self.const(pads), self.like(fill, x))
        return self.op("Pad", x, pads=pads, value=float(fill))

    def largest(self, x: ir.Value, *axes: int, floor: float, keep: bool = True) -> ir.Value:
        """ReduceMax, which gives `floor` along an empty axis. Older kernels fail on such a one."""
        may_be_empty = (a for a in axes if not self.facts.symbols.is_positive(self.shape(x)[a]))
        return self.reduce("ReduceMax", self.lengthened(x, may_be_empty, floor), *axes, keep=keep)

    def slice(self, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
        axis %= len(self.shape(x))
        if self.facts.opset >= 10:
            bounds = (start, end, axis) if step == 1 else (start, end, axis, step)
            return self.op("Slice", x, *(self.const([each]) for each in bounds))
        if step != 1:
            raise DeclinedError("Slice has no step before opset 10")
        return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])

    def split(self, x: ir.Value, axis: int, sizes: Sequence[int]) -> Sequence[ir.Value]:
        modern = self.facts.opset >= 13
        settings = {"axis": axis % len(self.shape(x)), "split": None if modern else list(sizes)}
        inputs = [x, self.const(sizes) if modern else None]
        attributes = ir.convenience.convert_attributes(settings)
        return self.node("Split", inputs, attributes, len(sizes)).outputs

    def fixed_target(self, x: ir.Value, dims: Shape, free: int | None = None) -> list[int] | None:
        """`dims` as a constant Reshape target, if 0 and -1 can stand for the dynamic axes.

        -1 fails beside an axis of size 0, so next to a dynamic axis it is used only at `free`.
        """
        source = self.facts.shape(x) or ()
        target = [
            dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
            for axis, dim in enumerate(dims)
        ]
        if 0 in dims or target.count(-1) > 1:
            return None
        return None if -1 in target and 0 in target and target.index(-1) != free else target

    def reshape(self, x: ir.Value, dims: Sequence[Dim], *near: ir.Value) -> ir.Value:
        dims = tuple(dims)
        if self.facts.shape(x) == dims:
            return x
        target = self.fixed_target(x, dims)
        if target is not None:
            return self.op("Reshape", x, self.const(target))
        if self.facts.opset < ALLOWZERO_SINCE and 0 in dims:
            raise DeclinedError("Reshape cannot make an empty axis before opset 14")
        source = self.facts.shape(x) or ()
        may_copy = (
            axis >= len(source) or copies_another_size(axis, dims, source)
            for axis, dim in enumerate(dims)
            if not nonnegative(dim - 1)
        )
        literal = self.facts.opset >= ALLOWZERO_SINCE
        if any(may_copy):
            literal = self.can_use_opset(ALLOWZERO_SINCE, "a Reshape to a size that may be 0")
        return self.op("Reshape", x, self.dims(dims, x, *near), allowzero=int(literal) or None)

    def expand(self, x: ir.Value, dims: Sequence[Dim], *near: ir.Value) -> ir.Value:
        """Broadcast `x` against `dims`."""
        own = self.shape(x)
        if not self.facts.symbols.may_stretch(own, tuple(dims)):
            return x
        return self.op("Expand", x, self.dims(dims, x, *near))

    def can_read(self, dim: Dim) -> bool:
        """Whether the graph's inputs alone give this size at run time."""
        sources, symbols = self.facts.sources, self.facts.symbols
        recipes = (symbols.recipe(name) for name in names_in(dim) if name not in sources)
        return all(each is not None and all(map(self.can_read, each[1])) for each in recipes)

    def dims(self, dims: Sequence[Dim], *near: ir.Value) -> ir.Value:
        """A 1-D tensor of these sizes, read from the graph's inputs or else from `near`."""
        dims = tuple(dims)
        if fixed(dims) is not None:
            return self.const(np.array(dims, np.int64))
        if not all(map(self.can_read, dims)):
            return self._read(dims, near)
        names = sorted({name for dim in dims for name in names_in(dim)} & {*self.facts.sources})
        return self._read(dims, list(dict.fromkeys(self.facts.sources[name][0] for name in names)))

    def size(self, dim: Dim, *near: ir.Value) -> ir.Value:
        """The same for one size, as a scalar."""
        if isinstance(dim, int):
            return self.const(dim)
        if dim == symbol(str(dim)) and str(dim) in self.facts.sources:
            source, axis = self.facts.sources[str(dim)]
            return self.op("Gather", self.op("Shape", source), self.const(axis), axis=0)
        return self.squeeze(self.dims([dim], *near), 0)

    def arange(self, start: Dim, end: Dim, *near: ir.Value) -> ir.Value:
        return self.op("Range", self.size(start, *near), self.size(end, *near), self.const(1))

    def _read(self, dims: Shape, near: Sequence[ir.Value]) -> ir.Value:
        for value in near:
            if self.facts.shape(value) == dims:
                return self.op("Shape", value)
        for value in near if len(dims) > 1 else ():
            if (own := self.facts.shape(value)) and own[: len(dims)] == dims:
                axes = self.const(range(len(dims)))
                return self.op("Gather", self.op("Shape", value), axes, axis=0)
        if len(dims) == 1:
            assert isinstance(dims[0], Poly)
            return self._size(dims[0], near)
        parts: list[ir.Value] = []
        for is_fixed, run in groupby(dims, lambda dim: isinstance(dim, int)):
            sizes = list(run)
            parts += [self.dims(sizes)] if is_fixed else [self.dims([d], *near) for d in sizes]
        return self.op("Concat", *parts, axis=0)

    def _computed(self, op: str, sizes: Shape, near: Sequence[ir.Value]) -> ir.Value:
        first, *others = (self.dims([size], *near) for size in sizes)
        if op != "Expand":
            return self.op(op, first, *others)
        # Broadcasting is no maximum, since an empty axis wins over a length of 1.
        line = self.const(0, ir.DataType.FLOAT)
        for size in (first, *others):
            line = self.op("Expand", line, size)
        return self.op("Shape", line)

    def _size(self, dim: Poly, near: Sequence[ir.Value]) -> ir.Value:
        axes = [(v, axis, d) for v in near for axis, d in enumerate(self.facts.shape(v) or ())]
        if self.can_read(dim):
            source = self.facts.sources.get(str(dim)) if dim == symbol(str(dim)) else None
            axes = [] if source is None else [(*source, dim)]
        for value, axis, size in axes:
            if size == dim:
                return self.op("Gather", self.op("Shape", value), self.const([axis]), axis=0)
        if (recipe := self.facts.symbols.recipe(str(dim))) is not None:
            return self._computed(*recipe, near)
        for _, _, size in axes:
            if isinstance(size, Poly) and (rest := divide(dim, size)) is not None:
                return self.op("Mul", self.dims([size], *near), self.dims([rest], *near))
            if isinstance(size, Poly) and isinstance(parts := divide(size, dim), int):
                return self.op("Div", self.dims([size], *near), self.const([parts]))
        names, factor = dim.terms[-1]
        last = product(map(symbol, names)) * factor
        if len(dim.terms) > 1:
            return self.op("Add", self.dims([dim - last], *near), self.dims([last], *near))
        rest = product(map(symbol, names[1:])) * factor
        if rest == 1:
            built = [
                v for node in self.nodes for v in (*operands(node), *node.outputs) if v not in near
            ]
            if built:
                return self._size(dim, [*near, *built])
            raise DeclinedError("a size that it needs cannot be read at run time")
        return self.op("Mul", self.dims([symbol(names[0])], *near), self.dims([rest], *near))
