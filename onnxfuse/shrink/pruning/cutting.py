"""Rewrites a copy of the model without some units, and with refitted weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, divide
from onnxfuse.graph.facts import Array, array_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, operands
from onnxfuse.shrink.pruning.groups import Group
from onnxfuse.shrink.pruning.layers import Dense, dense_of, stored_like
from onnxfuse.shrink.pruning.layouts import Layout, carried, is_depthwise, sliced_range

# For each group that loses units, those that stay, in rising order. With none, its sublayer goes.
Kept = Mapping[Group, Array]


@dataclass(frozen=True)
class Change:
    """What a refit adds to a reader. A sublayer that is gone has only its bias."""

    weights: Array  # [channels × places, results]
    bias: Array


class Cut:
    """A fork of `wide`. Each of its facts is read from `wide`, whose values name the groups'."""

    def __init__(self, wide: Workspace, kept: Kept) -> None:
        self._wide, self._facts = wide, wide.facts
        self.workspace, self._copies = wide.fork()
        self._kept = {group: own for group, own in kept.items() if len(own)}
        self._dropped = [group for group, own in kept.items() if not len(own)]
        self._group_of = {value: group for group in self._kept for value in group.layouts}
        self._new: dict[ir.Value, ir.Value] = {}
        self._outputs = {
            old: own
            for node, copy in self._copies.items()
            for old, own in zip(node.outputs, copy.outputs, strict=True)
        }
        driver.edit(self.workspace.graph[0], self._rewrite, self.workspace)
        self.workspace.tidy(reorder=True)
        self.workspace.refresh()

    def value(self, old: ir.Value) -> ir.Value:
        """A value that is replaced by one of its shape lives on."""
        return self._new[old] if old in self._group_of else self._outputs[old]

    def is_computed(self, group: Group) -> bool:
        """Not if it lay within a sublayer that is gone."""
        node = self.value(group.target).producer()
        return node is not None and self.workspace.is_alive(node)

    def reader(self, group: Group) -> Dense | None:
        """None if its sublayer is gone."""
        if group in self._dropped:
            return None
        return dense_of(self.value(group.reader.node.outputs[0]).producer())

    def results_kept(self, group: Group) -> Array | slice:
        """Which channels of its target stay. The next group's units may be among them."""
        owner = self._group_of.get(group.target)
        if owner is None:
            return slice(None)
        return self._positions(owner, owner.layouts[group.target], group.reader.results)

    def apply(self, changes: Mapping[Group, Change]) -> None:
        for group, change in changes.items():
            reader, target = self.reader(group), self.value(group.target)
            if reader is None:
                rewrite = partial(_shifted, target, group.reader.axis, change.bias)
                driver.edit(target.producer(), rewrite, self.workspace)  # type: ignore[arg-type]
            else:
                driver.edit(reader.node, partial(_changed, reader, change), self.workspace)
        self.workspace.tidy(reorder=True)

    def _positions(self, group: Group, layout: Layout, size: int) -> Array:
        return layout.positions(size, group.units, self._kept[group])

    def _rewrite(self, _first: ir.Node, build: Builder) -> Replacement:
        layers = {
            each.node: each
            for group in self._kept
            for each in (group.reader, *group.writers, *group.gates)
        }
        between = {node: group for group in self._kept for node in group.between}
        dropped = {group.target.producer(): group for group in self._dropped}
        for node in self._wide.graph:
            if node in dropped:
                index = list(node.inputs).index(dropped[node].residual)
                results = [build.op("Identity", self._inputs(node)[index])]
            elif node in layers:
                results = [self._layer(layers[node], build)]
            elif node in between:
                results = self._carrier(node, between[node], build)
            else:
                continue
            self._new.update(zip(node.outputs, results, strict=True))
        return {self._outputs[v]: new for v, new in self._new.items() if v not in self._group_of}

    def _inputs(self, node: ir.Node) -> list[ir.Value | None]:
        pairs = zip(node.inputs, self._copies[node].inputs, strict=True)
        return [own if old is None else self._new.get(old, own) for old, own in pairs]

    def _layer(self, layer: Dense, build: Builder) -> ir.Value:
        weights, bias = layer.weights(), layer.bias()
        x, y = operands(layer.node)[0], layer.node.outputs[0]
        if group := self._group_of.get(x):
            weights = weights[self._positions(group, group.layouts[x], layer.channels)]
        if group := self._group_of.get(y):
            kept = self._positions(group, group.layouts[y], layer.results)
            weights, bias = weights[..., kept], None if bias is None else bias[kept]
        own, first = dense_of(self._copies[layer.node]), self._inputs(layer.node)[0]
        assert own and first
        return own.applied(first, weights, bias, build)

    def _carrier(self, node: ir.Node, group: Group, build: Builder) -> list[ir.Value]:
        inputs, op, y = self._inputs(node), kind(node), node.outputs[0]
        x, shape = inputs[0], self._facts.shape(node.inputs[0]) or ()
        assert x is not None
        if op == "Shape":  # Whatever else reads it must still get the old sizes.
            return [build.dims(shape[attribute(node, "start", 0) : attribute(node, "end")], x)]
        layout = group.layouts[y]

        def less(size: Dim) -> Dim:
            return (divide(size, group.units) or 0) * len(self._kept[group])

        sizes = [(self._facts.shape(each) or ())[layout.axis] for each in node.outputs]
        if op in RESHAPES:
            dims = list(self._facts.shape(y) or ())
            dims[layout.axis] = less(sizes[0])
            return [build.reshape(x, dims)]
        if op == "Split" and attribute(node, "axis", 0) % len(shape) == layout.axis:
            return list(build.split(x, layout.axis, list(map(less, sizes))))  # type: ignore[arg-type]
        if op == "Slice" and (span := sliced_range(node, layout.axis, self._facts)):
            return [build.slice(x, layout.axis, less(span.start), less(span.stop))]  # type: ignore[arg-type]
        layouts = carried(node, y, layout, group.units, self._facts)
        for index, old in enumerate(node.inputs):
            if old in layouts and old not in group.layouts:
                inputs[index] = self._picked(old, inputs[index], layouts[old], group, build)
        settings = {"group": less(sizes[0])} if is_depthwise(node, self._facts) else {}
        return list(build.copy(self._copies[node], inputs, **settings).outputs)

    def _picked(
        self, old: ir.Value, own: ir.Value | None, layout: Layout, group: Group, build: Builder
    ) -> ir.Value:
        size = (self._facts.shape(old) or ())[layout.axis]
        assert isinstance(size, int)
        kept = self._positions(group, layout, size)
        if (array := array_of(old)) is not None:
            return stored_like(array.take(kept, layout.axis), old, build)
        return build.op("Gather", own, build.const(kept), axis=layout.axis)


def _changed(reader: Dense, change: Change, node: ir.Node, build: Builder) -> Replacement:
    """The bias goes into the one that the layer has, also if that is a node of its own."""
    weights, bias, y = reader.weights(), reader.bias(), node.outputs[0]
    weights = weights + change.weights.reshape(weights.shape)
    x, add = operands(node)[0], links.only_reader(y)
    if bias is None and reader.axis == -1 and add and kind(add) == "Add":
        terms = [array for each in add.inputs if (array := array_of(each)) is not None]
        if terms and terms[0].shape == change.bias.shape:
            return {add.outputs[0]: reader.applied(x, weights, terms[0] + change.bias, build)}
    return reader.applied(x, weights, change.bias + (0 if bias is None else bias), build)


def _shifted(y: ir.Value, axis: int, bias: Array, node: ir.Node, build: Builder) -> ir.Value:
    rank = len(build.shape(y))
    shaped = np.reshape(bias, (-1, *[1] * (rank - 1 - axis % rank)))
    return build.op("Add", operands(node)[0], build.stored(shaped, "bias"))
