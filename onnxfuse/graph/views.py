"""A chain of Reshape, Transpose, Squeeze, Unsqueeze and Flatten as one mapping of axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, divide, padded, product
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import kind


@dataclass(frozen=True)
class View:
    """Reshape the source to `split`, transpose that by `order`, and reshape it to the result.

    No axis of `split` is 1, and no two of them could be joined.
    """

    split: Shape
    order: tuple[int, ...]

    @property
    def moves_data(self) -> bool:
        return len(self.order) > 1


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def moves_data(shape: Shape, order: Sequence[int]) -> bool:
    """Whether a Transpose is more than a Reshape."""
    long = [axis for axis in order if padded(shape, len(order))[axis] != 1]
    return long != sorted(long)


class _Factors:
    """The source cut into factors, and the order in which the chain has put them so far."""

    def __init__(self, total: Dim) -> None:
        self._ids = count(1)
        self.sizes: dict[int, Dim] = {0: total}
        self.source = [] if total == 1 else [0]
        self.current = list(self.source)

    def group(self, shape: Shape) -> list[list[int]] | None:
        """The factors of each axis of `shape`, cutting them where needed."""
        groups, position = [], 0
        for wanted in shape:
            start = position
            while wanted != 1:
                if position == len(self.current):
                    return None
                size = self.sizes[self.current[position]]
                remaining = divide(wanted, size)
                if remaining is None:
                    tail = divide(size, wanted)
                    if tail is None:
                        return None
                    self._cut(self.current[position], wanted, tail)
                    remaining = 1
                wanted, position = remaining, position + 1
            groups.append(self.current[start:position])
        return groups if position == len(self.current) else None

    def _cut(self, factor: int, head: Dim, tail: Dim) -> None:
        new = next(self._ids)
        self.sizes[factor], self.sizes[new] = head, tail
        for sequence in (self.source, self.current):
            sequence.insert(sequence.index(factor) + 1, new)

    def view(self) -> View:
        runs: list[list[int]] = []
        for factor in self.current:
            if runs and self.source.index(factor) == self.source.index(runs[-1][-1]) + 1:
                runs[-1].append(factor)
            else:
                runs.append([factor])
        in_source = sorted(runs, key=lambda run: self.source.index(run[0]))
        split = tuple(product(self.sizes[factor] for factor in run) for run in in_source)
        return View(split, tuple(in_source.index(run) for run in runs))


def compose(chain: list[ir.Node], facts: Facts) -> View | None:
    """What the chain, first node first, does to its source; None if that cannot be told."""
    source, transposes = facts.shape(chain[0].inputs[0]), []
    if source is None or 0 in source:
        return None
    for node in chain:
        if kind(node) == "Transpose":
            shape = facts.shape(node.inputs[0])
            if shape is None or facts.rank(node.outputs[0]) != len(shape):
                return None
            transposes.append((shape, tuple(permutation(node, len(shape)))))
    return view_of(source, tuple(transposes))


# Every layer of a model asks the same question.
@lru_cache(maxsize=1024)
def view_of(source: Shape, transposes: tuple[tuple[Shape, tuple[int, ...]], ...]) -> View | None:
    factors = _Factors(product(source))
    for shape, order in transposes:
        groups = factors.group(shape)
        if groups is None or sorted(order) != list(range(len(groups))):
            return None
        factors.current = [factor for axis in order for factor in groups[axis]]
    return factors.view()


def transposition(view: View, source: Shape, result: Shape) -> tuple[Shape, list[int]]:
    """A shape and a permutation that do what the view does, with few Reshapes around them."""
    groups = _axes_of(view.split, source)
    if groups is not None:
        order = [axis for index in view.order for axis in groups[index]]
        if len(result) == len(source) and result.count(1) == source.count(1):
            # Axes of size 1 can go wherever the result has them.
            ones = (axis for axis in order if source[axis] == 1)
            others = (axis for axis in order if source[axis] != 1)
            order = [next(ones if dim == 1 else others) for dim in result]
        return source, order
    groups = _axes_of(tuple(view.split[index] for index in view.order), result)
    if groups is None:
        return view.split, list(view.order)
    origin = [axis for index in range(len(groups)) for axis in groups[view.order.index(index)]]
    if result[0] == 1:  # A batch of one stays in front, where the kernels look for it.
        origin.sort(key=bool)
    return tuple(result[axis] for axis in origin), inverse(origin)


def _axes_of(factors: Shape, shape: Shape) -> list[list[int]] | None:
    """The axes of `shape` that make up each factor, if no axis has to be cut."""
    groups: list[list[int]] = [[] for _ in factors]
    index, wanted = 0, factors[0]
    for axis, size in enumerate(shape):
        if wanted == 1 and size != 1 and index + 1 < len(groups):
            index += 1
            wanted = factors[index]
        remaining = divide(wanted, size)
        if remaining is None:
            return None
        groups[index].append(axis)
        wanted = remaining
    return groups if wanted == 1 and index + 1 == len(groups) else None
