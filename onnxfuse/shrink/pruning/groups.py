"""Finds the heads and channels that can go together: those between some layers and one reader."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, fixed, tensor_of
from onnxfuse.graph.nodes import kind, operand, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.positions import is_plain_attention
from onnxfuse.shrink.keeping import REASON, is_kept
from onnxfuse.shrink.pruning.layers import Dense, dense_of, stem_of
from onnxfuse.shrink.pruning.layouts import Layout, UnitsTooFineError, carried, is_depthwise

_SUMS = ("Add", "Sum")


@dataclass(eq=False)
class Group:
    """Each unit is a head or a channel. Its name is that of its reader's weight."""

    reader: Dense
    units: int
    layouts: dict[ir.Value, Layout] = field(default_factory=dict)
    writers: list[Dense] = field(default_factory=list)
    # The layers that read the units only to gate them, as in squeeze-and-excitation.
    gates: list[Dense] = field(default_factory=list)
    between: dict[ir.Node, None] = field(default_factory=dict)
    # The reader's result with its bias and its residual, which a refit keeps near the original.
    target: ir.Value = field(init=False)
    # What the target is without the reader, if that can stand for it.
    residual: ir.Value | None = None

    @property
    def name(self) -> str:
        return stem_of(self.reader.weight.name or "")

    @property
    def has_a_choice(self) -> bool:
        return self.units > 1 or (self.residual is not None and bool(self.writers))

    @property
    def has_heads(self) -> bool:
        return any(map(is_plain_attention, self.between))


def find_groups(workspace: Workspace) -> tuple[list[Group], dict[str, str]]:
    """In the order in which their targets are computed, and why each other is declined."""
    groups, declined = [], {}
    # Why each value that was traced cannot be cut, or None if it is in a group.
    seen: dict[ir.Value, str | None] = {}
    readers = [layer for node in workspace.graph if (layer := dense_of(node))]
    for reader in reversed(readers):  # A gate comes before the reader whose group it is in.
        if (x := operands(reader.node)[0]) not in seen:
            group, reason = _traced(reader, workspace.facts)
            seen |= dict.fromkeys((x, *group.layouts), reason)
            # A gate loses inputs too, so it is refitted, as a group that has nothing to lose.
            groups += [] if reason else [group, *(Group(each, 1) for each in group.gates)]
        if reason := seen[x]:
            declined[stem_of(reader.weight.name or "")] = reason
    for node in workspace.graph:
        weight = operand(node, 1) if kind(node) in ("MatMul", "Gemm", "Conv") else None
        if weight and tensor_of(weight) is not None and not dense_of(node):
            is_float = workspace.facts.dtype(weight) == ir.DataType.FLOAT
            if not (is_float and is_depthwise(node, workspace.facts)):
                why = "has groups, factors or an unusual bias" if is_float else "is not in float32"
                declined[stem_of(weight.name or "")] = f"its layer {why}"
    order = {node: number for number, node in enumerate(workspace.graph)}
    targets: set[ir.Value] = set()
    for group in groups:
        group.target, group.residual = _target(group.reader, targets, workspace.facts)
        targets.add(group.target)
    groups.sort(key=lambda each: order[each.target.producer()])  # type: ignore[index]
    return groups, dict(reversed(declined.items()))


def _traced(reader: Dense, facts: Facts) -> tuple[Group, str | None]:
    """With the finest units that work, or with why none do."""
    counts, failures = [reader.channels], []
    for units in counts:
        group = Group(reader, units)
        try:
            _Tracer(group, facts).trace()
        except DeclinedError as reason:
            failures.append((group, str(reason)))
            offered = reason.counts if isinstance(reason, UnitsTooFineError) else []
            counts += [n for n in offered if 1 < n < units and units % n == 0 and n not in counts]
        else:
            return group, None
    return max(failures, key=lambda each: len(each[0].layouts))


class _Tracer:
    def __init__(self, group: Group, facts: Facts) -> None:
        self._group, self._facts = group, facts
        self._pending: list[ir.Value] = []
        self._readers: dict[ir.Node, Dense] = {}

    def trace(self) -> None:
        group = self._group
        x = operands(group.reader.node)[0]
        self._tie(x, self._channels(group.reader, x, group.reader.channels // group.units))
        for value in self._pending:
            self._follow_back(value)
            self._follow_on(value)
        self._sort_readers()

    def _channels(self, layer: Dense, value: ir.Value, inner: int) -> Layout:
        if not (rank := self._facts.rank(value)):
            raise DeclinedError(f"the rank of '{value.name}' is not known")
        return Layout(layer.axis % rank, inner)

    def _tie(self, value: ir.Value, layout: Layout) -> None:
        if value not in self._group.layouts and tensor_of(value) is None:
            self._group.layouts[value] = layout
            self._pending.append(value)
        elif self._group.layouts.get(value, layout) != layout:
            raise DeclinedError(f"they lie in two ways in '{value.name}'")

    def _follow_back(self, value: ir.Value) -> None:
        layout, node = self._group.layouts[value], value.producer()
        if node is None:
            raise DeclinedError(f"they reach the input {value.name}")
        layer = dense_of(node)
        if layer and layout == self._channels(layer, value, layout.inner):
            self._group.writers.append(_require_own(layer))
        else:
            self._pass(node, value)

    def _follow_on(self, value: ir.Value) -> None:
        layout = self._group.layouts[value]
        if value.is_graph_output():
            raise DeclinedError(f"they reach the output {value.name}")
        for node in dict.fromkeys(links.readers(value)):
            layer = dense_of(node)
            if node.graph is not value.graph:
                raise DeclinedError("they are read in a branch or a loop")
            if layer and layout == self._channels(layer, value, layout.inner):
                self._readers[node] = _require_own(layer)
            elif kind(node) == "Shape":
                self._group.between[node] = None
            else:
                self._pass(node, value)

    def _pass(self, node: ir.Node, value: ir.Value) -> None:
        group = self._group
        if is_kept(node):
            raise DeclinedError(f"a layer is {REASON}")
        layouts = carried(node, value, group.layouts[value], group.units, self._facts)
        group.between[node] = None
        for each, layout in layouts.items():
            # A bias for each head may be computed anywhere, so its heads are picked at run time.
            if not (is_plain_attention(node) and each is operand(node, 3)):
                self._tie(each, layout)

    def _sort_readers(self) -> None:
        group, facts = self._group, self._facts
        group.gates = [
            each for node, each in self._readers.items() if node is not group.reader.node
        ]
        for layer in group.gates:
            x = operands(layer.node)[0]
            sizes = fixed((facts.shape(x) or ())[1:])
            is_pooled = sizes is not None and math.prod(sizes) == layer.channels
            if not (is_pooled and group.writers[1:] and _leads_to(layer, group)):
                raise DeclinedError("several layers read them")
        if any(each.node in self._readers for each in group.writers):
            raise DeclinedError("a layer both reads and writes them")


def _leads_to(gate: Dense, group: Group) -> bool:
    """Whether all that comes of it goes into one of the group's writers."""
    writers, pending = {each.node for each in group.writers}, [gate.node]
    for node in pending:
        if any(value.is_graph_output() or value in group.layouts for value in node.outputs):
            return False
        readers = (reader for value in node.outputs for reader in links.readers(value))
        pending += [each for each in dict.fromkeys(readers) if each not in {*writers, *pending}]
    return True


def _require_own(layer: Dense) -> Dense:
    if is_kept(layer.node):
        raise DeclinedError(f"a layer is {REASON}")
    if links.use_count(layer.weight) > 1 or links.use_count(operands(layer.node)[1]) > 1:
        raise DeclinedError(f"another layer shares the weight {layer.weight.name}")
    return layer


def _target(reader: Dense, taken: set[ir.Value], facts: Facts) -> tuple[ir.Value, ir.Value | None]:
    """Fitting the sum with the residual also repairs the error of the layers before."""
    value = reader.node.outputs[0]
    for node, other in _sums_after(value, facts):
        if node.outputs[0] in taken:
            break
        value = node.outputs[0]
        if tensor_of(other) is None:
            return value, other if facts.shape(other) == facts.shape(value) else None
    return value, None


def _sums_after(value: ir.Value, facts: Facts) -> Iterator[tuple[ir.Node, ir.Value]]:
    while (node := links.only_reader(value)) and kind(node) in _SUMS and node.graph is value.graph:
        others = [each for each in operands(node) if each is not value]
        if len(node.inputs) != 2 or len(others) != 1:
            return
        if facts.nominal(node.outputs[0]) != facts.nominal(value) or not facts.rank(value):
            return
        yield node, others[0]
        value = node.outputs[0]
