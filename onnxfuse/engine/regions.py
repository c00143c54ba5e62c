"""Keeps a copy of each distinct rewritten region and its replacement, to check and to draw."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import MAX_DATA, Facts, tensor_of
from onnxfuse.graph.nodes import kind, operands

# How far back the two sides are followed to find the values that they share.
_MAX_SEARCH = 96


@dataclass(frozen=True)
class Step:
    """A node as it was at one moment."""

    op: str
    inputs: tuple[ir.Value | None, ...]
    attributes: tuple[ir.Attr, ...]
    outputs: tuple[ir.Value, ...]
    overload: str


@dataclass(frozen=True)
class Side:
    steps: list[Step]
    results: list[ir.Value]


@dataclass
class Region:
    rule: Rule
    node: str
    inputs: list[ir.Value]
    before: Side
    after: Side
    # The constants as they were. A later rewrite may turn another value into one.
    constants: dict[ir.Value, ir.TensorProtocol]
    opset: int
    count: int = 1


class Recorder:
    def __init__(self) -> None:
        self.regions: dict[Hashable, Region] = {}

    def record(self, rule: Rule, node: str, build: Builder, replaced: Mapping[ir.Value, ir.Value]) -> None:
        old, new = list(replaced), list(replaced.values())
        inside = _members(build, replaced)
        before, after = _side(old, inside), _side(new, inside)
        made = {value for step in (*before.steps, *after.steps) for value in step.outputs}
        used = (v for side in (before, after) for s in side.steps for v in s.inputs)
        outside = [v for v in dict.fromkeys([*used, *old, *new]) if v is not None and v not in made]
        constants = {value: tensor for value in outside if (tensor := tensor_of(value)) is not None}
        inputs = [value for value in outside if value not in constants]
        region = Region(rule, node, inputs, before, after, constants, build.facts.opset)
        known = self.regions.setdefault(_form(region, build.facts), region)
        known.count += known is not region


def _members(build: Builder, replaced: Mapping[ir.Value, ir.Value]) -> set[ir.Node]:
    """The nodes on either side, back to values that both sides read."""
    inside = {*build.nodes, *build.claimed, *build.evidence}
    inside.update(filter(None, (value.producer() for value in replaced)))

    def leaves(results: Iterable[ir.Value]) -> list[ir.Value]:
        side = _side(list(results), inside)
        values = [*side.results, *(v for step in side.steps for v in step.inputs if v is not None)]
        return [v for v in dict.fromkeys(values) if v.producer() not in inside and tensor_of(v) is None]

    # What only the old nodes needed dies with them.
    pending = leaves(replaced)
    shared = set(leaves(replaced.values()))
    for value in pending:
        node = value.producer()
        if node is not None and value not in shared and len(pending) < _MAX_SEARCH:
            if all(r in inside for v in node.outputs for r in links.readers(v)) and not value.is_graph_output():
                inside.add(node)
                pending += operands(node)
    # Where one side looked through a node that stays, that node belongs to the region too.
    for _ in range(2):
        old, new = leaves(replaced), leaves(replaced.values())
        for own, other in ((old, new), (new, old)):
            goals = {value for value in other if value not in own}
            for value in own if goals else ():
                inside.update(() if value in other else _paths(value, goals))
    return inside


def _paths(start: ir.Value, goals: set[ir.Value]) -> list[ir.Node]:
    """The nodes on short paths back from `start` to any of `goals`."""
    trails: dict[ir.Value, tuple[ir.Node, ...]] = {start: ()}
    queue, found = [start], []
    for value in queue:
        node = value.producer()
        if value in goals:
            found += trails[value]
        elif node is not None and len(queue) < _MAX_SEARCH and len(trails[value]) < 8:
            for source in operands(node):
                if source not in trails:
                    trails[source] = (*trails[value], node)
                    queue.append(source)
    return found


def _side(results: list[ir.Value], inside: set[ir.Node]) -> Side:
    steps: dict[ir.Node, Step] = {}
    pending = [value.producer() for value in reversed(results)]
    while pending:
        node = pending[-1]
        if node is None or node not in inside or node in steps:
            pending.pop()
            continue
        missing = [p for v in operands(node) if (p := v.producer()) in inside and p not in steps]
        if missing:
            pending += reversed(missing)
        else:
            attributes = tuple(node.attributes.values())
            steps[node] = Step(kind(node), tuple(node.inputs), attributes, tuple(node.outputs), node.overload)
    return Side(list(steps.values()), results)


def _form(region: Region, facts: Facts) -> Hashable:
    """Equal for regions that differ only in their names and in their weights' numbers."""
    numbers: dict[ir.Value | None, int] = {}

    def describe(value: ir.Value | None) -> Hashable:
        fact, tensor = facts[value], region.constants.get(value)  # type: ignore[arg-type]
        if value in numbers:
            return numbers[value]
        numbers[value] = len(numbers)
        setting = tensor is not None and (tensor.size == 1 or fact.data is not None) and tensor.size <= MAX_DATA
        return fact.dtype, fact.shape, repr(tensor.numpy()) if tensor and setting else None

    return region.rule.name, *(
        (step.op, *map(describe, (*step.inputs, *step.outputs)), *(repr(a.value) for a in step.attributes if a.type.name[:5] != "GRAPH"))
        for side in (region.before, region.after)
        for step in side.steps
    ), *map(describe, region.after.results)
