"""What each group costs in time, and the widths that it may be cut to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import operands
from onnxfuse.ops.positions import is_plain_attention
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.pruning.groups import Group
from onnxfuse.shrink.pruning.layers import Dense, dense_of
from onnxfuse.shrink.pruning.layouts import is_depthwise

_COUNTED_CASES = 6
# A depthwise convolution waits for memory, so each of its multiplications takes about this long.
_DEPTHWISE = 6
_MOST_WIDTHS = 16
# The kernels work on this many channels at a time. Narrower layers are too quick to mind.
_LANES, _NARROW = 16, 64


class Costs:
    """In multiplications for one example, from the sizes that a few cases show."""

    def __init__(self, wide: Workspace, groups: Sequence[Group], observer: Observer) -> None:
        self._facts, self._groups = wide.facts, groups
        self._layers = layers = [layer for node in wide.graph if (layer := dense_of(node))]
        widths = {each.node.outputs[0].name or "": each.results for each in layers}
        for group in groups:
            for node in (node for node in group.between if is_depthwise(node, wide.facts)):
                widths[node.outputs[0].name or ""] = group.reader.channels

        def size(build: Builder, x: ir.Value) -> list[ir.Value]:
            return [build.cast(build.op("Size", x), ir.DataType.FLOAT)]

        few = observer.on_at_most(_COUNTED_CASES * observer.examples_per_case)
        rows = Counter[str | None]()
        for case, found in few.summaries(wide, widths, size):
            for name, (count,) in found.items():
                rows[name] += int(few.real_rows(case, int(count) // widths[name]).sum())
        examples = few.examples_per_case * len(few.cases)
        self._rows = {name: count / examples for name, count in rows.items()}
        self.total = sum(map(self._of_layer, layers)) + sum(map(self._between, groups))

    def rows(self, node: ir.Node) -> float:
        return self._rows.get(node.outputs[0].name, 0.0)

    def of(self, group: Group) -> float:
        layers = (group.reader, *group.writers, *group.gates)
        return sum(map(self._of_layer, layers)) + self._between(group)

    def share_kept(self, shares: Mapping[Group, float]) -> float:
        """A layer between two groups loses rows to one and columns to the other."""
        left = {layer.node: self._of_layer(layer) for layer in self._layers}
        for group, share in shares.items():
            for layer in (group.reader, *group.writers, *group.gates):
                left[layer.node] *= share
        between = sum(self._between(each) * shares.get(each, 1) for each in self._groups)
        return (sum(left.values()) + between) / (self.total or 1)

    def _of_layer(self, layer: Dense) -> float:
        return layer.size * self.rows(layer.node)

    def _between(self, group: Group) -> float:
        work = 0.0
        for node in group.between:
            if is_plain_attention(node):
                keys = max(self.rows(each.node) for each in group.writers)
                work += 2 * keys * self.rows(group.reader.node) * group.reader.channels
            elif is_depthwise(node, self._facts):
                weights = math.prod(fixed(self._facts.shape(operands(node)[1])) or ())
                work += _DEPTHWISE * weights * self.rows(node)
        return work


def widths_of(group: Group, free: int) -> list[int]:
    """How many units may stay, from the most on. The first `free` to go cost nothing."""
    units = group.units
    step = 1 if group.has_heads or units < _NARROW else _LANES
    evenly = np.linspace(0, units, _MOST_WIDTHS + 1) // step * step
    # A product of any width is as fast as the next wider one, but a convolution is not.
    needed = units - free if group.reader.axis == -1 else -((free - units) // step) * step
    found = {*map(int, evenly), needed, step}
    least = 0 if group.residual is not None else 1
    return sorted((each for each in found if least <= each <= min(needed, units - 1)), reverse=True)
