"""Builds a region's chosen nodes anew in the other layout."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, first_that_fits, rule
from onnxfuse.graph.dims import padded
from onnxfuse.graph.facts import array_of, fixed, tensor_of
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.graph.views import inverse
from onnxfuse.rules.simplify.transposes.region import Region, is_rearranged_for_free, regions_at


class _Mover:
    def __init__(self, region: Region, moved: set[Hashable], build: Builder) -> None:
        self._region, self._moved, self._build = region, moved, build
        self._order, self._back = region.order, inverse(region.order)
        self._copy, self._other = cache(self._copied), cache(self._in_other_layout)
        # Each node that gets its operand in the other layout and gives what it gave.
        self._rewired: dict[ir.Node, ir.Value] = {}
        for value, link in region.links.items():
            is_whole = all(end in moved for end in link.ends)
            if any(end in moved and end in region.nodes for end in link.ends):
                readers = [node for node in link.flexible if node is not value.producer()]
                is_free = is_whole or value.producer() in moved or link.entry
                nodes = [*link.exits, *readers] if is_free else []
                self._rewired.update(dict.fromkeys(nodes, value))

    def replacement(self) -> dict[ir.Value, ir.Value]:
        links, needed = self._region.links, [node.outputs[0] for node in self._rewired]
        for node in (each for each in self._region.nodes if each in self._moved):
            self._build.rely_on(node)
            needed += (
                value
                for value in node.outputs
                if value not in links
                or self._region.nodes[node].dropped
                or links[value].is_torn(self._moved)
            )
        return {value: self._as_it_was(value) for value in needed}

    def _as_it_was(self, value: ir.Value) -> ir.Value:
        build, node = self._build, value.producer()
        if node is not None and node in self._moved:
            new = self._copy(node).outputs[value.index() or 0]
            return self._transposed(new, inverse(self._region.order_after(node)), value)
        if node not in self._rewired or node is None:
            return value
        source = self._rewired[node]
        if node in self._region.links[source].exits:
            return self._other(source)
        if kind(node) == "Shape":
            axes = self._back[attribute(node, "start") : attribute(node, "end")]
            return build.op("Gather", build.op("Shape", self._other(source)), build.const(axes))
        order = [self._back[axis] for axis in permutation(node, len(self._back))]
        return build.transpose(self._other(source), order)

    def _transposed(self, x: ir.Value, order: Sequence[int], like: ir.Value) -> ir.Value:
        if all(size == 1 for size in self._build.shape(like)):
            return x
        return self._build.transpose(self._build.with_rank(x, len(order)), order)

    def _in_other_layout(self, value: ir.Value) -> ir.Value:
        build, node, link = self._build, value.producer(), self._region.links.get(value)
        if node is not None and node in self._moved and not self._region.nodes[node].dropped:
            return self._copy(node).outputs[value.index() or 0]
        if link is None:
            is_free = is_rearranged_for_free(value, build.facts)
            return self._rearranged(value) if is_free else self._as_it_was(value)
        if node is not None and node is link.entry:
            build.rely_on(node)
            return operands(node)[0]
        if node is not None and node in link.flexible and not link.is_torn(self._moved):
            build.rely_on(node)
            own = permutation(node, len(self._order))
            return build.transpose(operands(node)[0], [own[axis] for axis in self._order])
        if link.exits:
            build.rely_on(link.exits[0])
            return link.exits[0].outputs[0]
        return self._transposed(self._as_it_was(value), self._order, value)

    def _rearranged(self, constant: ir.Value) -> ir.Value:
        build, order, tensor = self._build, self._order, tensor_of(constant)
        shape = fixed(padded(build.shape(constant), len(order))) or ()
        if set(shape) == {1}:
            return constant
        if tensor is None:
            node = constant.producer()
            assert node is not None
            build.rely_on(node)
            integers = self._rearranged(operands(node)[0])
            return build.copy(node, [integers, *node.inputs[1:]]).outputs[0]
        sizes = [shape[axis] for axis in order]
        return build.weight(lambda: tensor.numpy().reshape(shape).transpose(order), constant, sizes)

    def _copied(self, node: ir.Node) -> ir.Node:
        build, form = self._build, self._region.nodes[node]
        inputs = [
            value and (self._other if index in form.operands else self._as_it_was)(value)
            for index, value in enumerate(node.inputs)
        ]
        for index, axes in form.named.items():
            inputs += [None] * (index + 1 - len(inputs))
            typed = operand(node, index) or operand(node, 1)
            inputs[index] = build.like(axes, typed) if typed else build.const(axes)
        for index, picks in form.listed.items():
            old = inputs[index]
            assert old is not None
            if (numbers := array_of(old)) is not None:
                inputs[index] = build.like(numbers[picks], old)
            else:
                inputs[index] = build.op("Gather", old, build.const(picks))
        return build.copy(node, inputs, **form.attributes)


def _move(region: Region, build: Builder) -> Replacement:
    moved = region.best_move()
    return None if moved is None else _Mover(region, moved, build).replacement()


@rule("undone-transpose", "Transpose Reshape")
def undone_transpose(node: ir.Node, build: Builder) -> Replacement:
    """Transposes move through the nodes around them, wherever fewer are then left."""
    return first_that_fits(regions_at(node, build), _move, build)
