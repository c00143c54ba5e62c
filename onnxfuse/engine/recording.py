"""Copies the two sides of a rewrite into a region, just before it is committed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.regions import Recorder, Region, Side, Step
from onnxfuse.engine.rule import Rule
from onnxfuse.graph import links
from onnxfuse.graph.bounds import bounds
from onnxfuse.graph.facts import MAX_DATA, Facts, tensor_of
from onnxfuse.graph.nodes import kind, leading_to, operands

# How far back the two sides are followed to find the values that they share.
_MAX_SEARCH = 96


def record(
    recorder: Recorder,
    rule: Rule,
    root: ir.Node,
    build: Builder,
    replaced: Mapping[ir.Value, ir.Value],
) -> None:
    is_example = rule.role in ("fusion", "skipping") and rule.name not in recorder.first_by_rule
    if not (recorder.everything or is_example):
        return
    journal, facts = build.workspace.journal, build.facts
    replaced = build.observed or replaced
    old, new = list(replaced), list(replaced.values())
    inside = _members(build, replaced)
    before, after = _side(old, inside), _side(new, inside)
    made = {value for step in (*before.steps, *after.steps) for value in step.outputs}
    used = (v for side in (before, after) for s in side.steps for v in s.inputs)
    outside = [v for v in dict.fromkeys([*used, *old, *new]) if v is not None and v not in made]
    constants = {value: tensor for value in outside if (tensor := tensor_of(value)) is not None}
    inputs = {
        value: (facts[value], bounds(value, facts)) for value in outside if value not in constants
    }
    read_before = {value for step in before.steps for value in step.inputs}
    read_after = {*new, *(v for step in after.steps if step.op != "Shape" for v in step.inputs)}
    contained = all(v in read_before or v not in read_after or facts.dims(v) for v in inputs)
    name = journal.cause(rule.name, root) if rule.role == "lowering" else rule.name
    region = Region(
        name,
        [journal.original(root)],
        inputs,
        before,
        after,
        constants,
        (build.workspace.respelling_from or facts.opset, facts.opset),
        contained,
        build.incomparable,
        build.samples,
    )
    if is_example:
        recorder.first_by_rule[name] = region
    known = recorder.regions.setdefault(_form(region, facts), region)
    known.nodes += [] if known is region else region.nodes


def _members(build: Builder, replaced: Mapping[ir.Value, ir.Value]) -> set[ir.Node]:
    """The nodes on either side, back to values that both sides read."""
    inside = {*build.nodes, *build.claimed, *build.evidence}
    inside.update(filter(None, (value.producer() for value in replaced)))

    def leaves(results: Iterable[ir.Value]) -> list[ir.Value]:
        """The outside values whose elements are needed. Sizes agree by their symbols anyway."""
        side = _side(list(results), inside)
        read = (value for step in side.steps if step.op != "Shape" for value in step.inputs)
        return [
            value
            for value in dict.fromkeys([*side.results, *filter(None, read)])
            if value.producer() not in inside and tensor_of(value) is None
            if build.facts[value].data is None
        ]

    # What only the old nodes needed dies with them.
    pending, shared = leaves(replaced), set(leaves(replaced.values()))
    for value in pending:
        node = value.producer()
        if node is None or value in shared or value.is_graph_output() or len(pending) > _MAX_SEARCH:
            continue
        if all(reader in inside for each in node.outputs for reader in links.readers(each)):
            inside.add(node)
            pending += [] if kind(node) == "Shape" else operands(node)
    # Where one side looked through a node that stays, that node belongs to the region too.
    for _ in range(2):
        old, new = leaves(replaced), leaves(replaced.values())
        for own, other in ((old, new), (new, old)):
            for value in set(own).difference(other):
                inside.update(leading_to(value, *other))
    return inside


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
            steps[node] = Step(
                kind(node), tuple(node.inputs), attributes, tuple(node.outputs), node.overload
            )
    return Side(list(steps.values()), results)


def _form(region: Region, facts: Facts) -> Hashable:
    """Equal for regions that differ only in their names and in their weights' numbers."""
    numbers: dict[ir.Value | None, int] = {}

    def describe(value: ir.Value | None) -> Hashable:
        fact, tensor = facts[value], region.constants.get(value)  # type: ignore[arg-type]
        if value in numbers:
            return numbers[value]
        numbers[value] = len(numbers)
        setting = (
            tensor is not None
            and (tensor.size == 1 or fact.data is not None)
            and tensor.size <= MAX_DATA
        )
        return fact.dtype, fact.shape, repr(tensor.numpy()) if tensor and setting else None

    return (
        region.rule,
        *(
            (
                step.op,
                *map(describe, (*step.inputs, *step.outputs)),
                *(repr(a.value) for a in step.attributes if a.type.name[:5] != "GRAPH"),
            )
            for side in (region.before, region.after)
            for step in side.steps
        ),
        *map(describe, region.after.results),
    )
