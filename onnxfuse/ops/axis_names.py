"""Finds how long two input axes of one name can be. No runtime checks that their lengths agree.

The name only says which axes to look at. What is concluded rests on the sizes that nodes refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product as combinations_of
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, product
from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, kind, operands, subgraphs, walk
from onnxfuse.ops import BROADCASTING, MASK_INPUTS

_ON_PROBABILITIES = LAYOUT | {"Cast", "Where", "Dropout", "Identity", "Mul"}
# One that broadcasts, and two of which one is a multiple of the other.
_LENGTHS = (1, 6, 12)
_MAX_AXES = 4
_MAX_ROUTES = 4

Sizes = Mapping[str, int]


class Demand(NamedTuple):
    """A node fails unless `size` is `wanted`, or else is 1 where it broadcasts."""

    size: Dim
    wanted: Dim
    broadcasts: bool = False


def attention_blocks(graph: ir.Graph) -> int:
    def weighs(node: ir.Node, depth: int) -> bool:
        return any(
            kind(reader) in ("MatMul", "Einsum")
            or (depth and kind(reader) in _ON_PROBABILITIES and weighs(reader, depth - 1))
            for reader in node.outputs[0].consumers()
        )

    return sum(
        kind(n) in MASK_INPUTS or (kind(n) == "Softmax" and weighs(n, 3)) for n in walk(graph)
    )


def is_token_ids(value: ir.Value, depth: int = 2) -> bool:
    """Whether the value picks rows of a table."""
    return any(
        (slot == 1 and tensor_of(node.inputs[0]) is not None)
        if node.op_type in ("Gather", "GatherBlockQuantized")
        else slot == 0
        and depth > 0
        and kind(node) in LAYOUT | {"Cast"}
        and is_token_ids(node.outputs[0], depth - 1)
        for node, slot in value.uses()
    )


def _summed(node: ir.Node, facts: Facts) -> Iterator[Demand]:
    shapes = [facts.shape(value) or () for value in node.inputs]
    if kind(node) == "MatMul" and all(shapes):
        yield Demand(shapes[0][-1], shapes[1][-2:][0])
    elif kind(node) == "Gemm" and len(shapes[0]) == len(shapes[1]) == 2:
        rows, columns = (bool(attribute(node, name)) for name in ("transA", "transB"))
        yield Demand(shapes[0][not rows], shapes[1][columns])


def _demands(node: ir.Node, facts: Facts) -> Iterator[Demand]:
    def lined_up(own: Shape, full: Shape) -> Iterator[Demand]:
        pairs = zip(own[::-1], full[::-1], strict=False)
        return (Demand(*pair, broadcasts=True) for pair in pairs if pair[0] != 1)

    op, result = kind(node), facts.shape(node.outputs[0]) if node.outputs else None
    shapes = [shape for value in operands(node) if (shape := facts.shape(value)) is not None]
    yield from _summed(node, facts)
    if result is None or len(shapes) < len(operands(node)):
        return
    if op in BROADCASTING:
        yield from (each for shape in shapes for each in lined_up(shape, result))
    elif op == "Expand":
        target = tuple(facts.dims(node.inputs[1]) or ())
        yield from (each for shape in (shapes[0], target) for each in lined_up(shape, result))
    elif op == "MatMul" and min(map(len, shapes)) > 1:
        yield from (each for shape in shapes for each in lined_up(shape[:-2], result[:-2]))
    elif op == "Concat" and all(len(shape) == len(result) for shape in shapes):
        # onnxruntime takes an empty operand in any shape, as a cache may be.
        axis = attribute(node, "axis") % len(result)
        full = [shape for shape in shapes if facts.symbols.is_positive(shape[axis])]
        for shape in full[1:]:
            yield from (Demand(shape[i], full[0][i]) for i in range(len(result)) if i != axis)
    elif op == "Reshape":
        yield Demand(product(shapes[0]), product(result))


def _routes(graph: ir.Graph, facts: Facts) -> list[list[Demand]]:
    """The demands of the nodes that always run, and then those of each way through the Ifs."""

    def of(nodes: ir.Graph) -> list[Demand]:
        found = (each for node in nodes for each in _demands(node, facts))
        return [each for each in dict.fromkeys(found) if each.size != each.wanted]

    routes = [always := of(graph)]
    for node in graph:
        if kind(node) == "If" and len(routes) < _MAX_ROUTES:
            routes = [route + of(body) for route in routes for body in subgraphs(node)]
    return [always, *routes]


class Namesakes:
    """Groups the axes that must be equally long. `facts` gives each axis a size of its own."""

    def __init__(self, graph: ir.Graph, facts: Facts) -> None:
        self._graph, self._facts, self._declared = graph, facts, facts.symbols.declared
        self._groups = {name: {name} for name in (*self._declared.values(), *self._declared)}
        # The axis that stands for each group.
        self.tied = {name: name for name in self._groups}
        names = dict.fromkeys(map(self._name, facts.sources))
        self._ordinary = {name: 5 + 2 * number for number, name in enumerate(names)}
        for node in graph:
            for demand in _summed(node, facts):
                self._tie(str(demand.size), str(demand.wanted))

    def _name(self, axis: str) -> str:
        return self._declared.get(axis, axis)

    def _tie(self, a: str, b: str) -> None:
        if a in self._groups and b in self._groups and self._name(a) == self._name(b):
            self._groups.update(dict.fromkeys(group := self._groups[a] | self._groups[b], group))
            self.tied.update(dict.fromkeys(group, min(group, key=lambda x: (len(x), x))))

    def try_lengths(self) -> list[list[Sizes]]:
        """For each name, the lengths of its first few axes that no node is shown to refuse.

        The axes of other names have ordinary lengths meanwhile. So an input is overlooked if it
        gets through by a coincidence, as when a Reshape turns three sentences into one.
        """
        always, *routes = _routes(self._graph, self._facts)
        found = []
        for name in dict.fromkeys(self._declared.values()):
            for demand in self._about(name, always):
                axes = self._axes(name, [demand])
                if len(axes) == 2 and all(map(_is_even, self._accepted(axes, [[demand]]))):
                    self._tie(*axes)
            own = [self._about(name, route) for route in routes]
            axes = self._axes(name, [each for route in own for each in route])[:_MAX_AXES]
            own = [[d for d in route if {*self._axes(name, [d])} <= {*axes}] for route in own]
            accepted = self._accepted(axes, own)
            for a, b in combinations_of(axes, axes):
                if all(sizes[a] == sizes[b] for sizes in accepted):
                    self._tie(a, b)
            found.append(accepted)
        return found

    def _inputs_of(self, demand: Demand) -> list[str]:
        symbols = self._facts.symbols
        return sorted(symbols.origins(demand.size) | symbols.origins(demand.wanted))

    def _axes(self, name: str, demands: Sequence[Demand]) -> list[str]:
        read = (axis for demand in demands for axis in self._inputs_of(demand))
        return list(dict.fromkeys(self.tied[x] for x in read if self._name(x) == name))

    def _about(self, name: str, demands: Sequence[Demand]) -> list[Demand]:
        """Those that are met whenever the axes of this name agree, and so are about them alone."""
        own = [
            demand
            for demand in demands
            if all(axis in self._facts.sources for axis in self._inputs_of(demand))
            and len(self._axes(name, [demand])) > 1
        ]
        for length in _LENGTHS:
            own = list(filter(self._met_by(dict.fromkeys(self._axes(name, own), length)), own))
        return own

    def _accepted(self, axes: Sequence[str], routes: Sequence[Sequence[Demand]]) -> list[Sizes]:
        tried = combinations_of(_LENGTHS, repeat=len(axes))
        return [
            sizes
            for sizes in (dict(zip(axes, lengths, strict=True)) for lengths in tried)
            if any(all(map(self._met_by(sizes), route)) for route in routes)
        ]

    def _met_by(self, lengths: Sizes) -> Callable[[Demand], bool]:
        sizes = {axis: lengths[x] for x in lengths for axis in self._groups[x]}
        value_of = self._facts.symbols.evaluator(self._ordinary | sizes)

        def is_met(demand: Demand) -> bool:
            size = value_of(demand.size)
            return size == value_of(demand.wanted) or (demand.broadcasts and size == 1)

        return is_met


def _is_even(sizes: Sizes) -> bool:
    return len(set(sizes.values())) == 1
