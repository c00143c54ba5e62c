"""Computes only the rows that a Slice or a Gather goes on to read."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.driver import attempt
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.engine.rule import Replacement, Rule
from onnxfuse.engine.upstream import rebuilt
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.dims import ENDLESS, nonnegative
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.movement import slices
from onnxfuse.graph.nodes import attribute, graphs_in, kind, operands
from onnxfuse.ops import unhandled_part
from onnxfuse.rules.skip.reads import Read, Reads, find_reads, is_costly

NAME = "unread-rows"
SUMMARY = "A Slice or Gather moves back before the position-wise work that it would throw away."


def selection(node: ir.Node, facts: Facts) -> dict[int, Read]:
    """The constant positions that a Gather or a Slice takes along one axis of its input."""
    op = kind(node)
    source = facts.shape(node.inputs[0]) if op in ("Gather", "Slice") else None
    result = facts.shape(node.outputs[0]) if source else None
    if not source or result is None or len(result) > len(source) or unhandled_part(node):
        return {}
    if op == "Gather":
        axis = attribute(node, "axis", 0) % len(source)
        size, indices = source[axis], facts.ints(node.inputs[1])
        if not indices or (isinstance(size, int) and len(indices) >= size):
            return {}
        return {0: Read((axis,), op, tuple(indices))}
    cuts = slices(node, facts) or {}
    cuts = {axis: cut for axis, cut in cuts.items() if result[axis] != source[axis] or cut[2] < 0}
    if len(cuts) != 1:
        return {}
    ((axis, (start, end, step)),) = cuts.items()
    if not isinstance(start, int) or not isinstance(end, int) or result[axis] == source[axis]:
        return {}
    # Some kernels refuse an empty operand, so a Slice that may leave nothing stays where it is.
    has_an_end = step > 0 and ((start == 0 and end > 0) or (start < 0 and end >= ENDLESS))
    if not (nonnegative(result[axis] - 1) or has_an_end):
        return {}
    return {0: Read((axis,), op, (start, end, step))}


def take(x: ir.Value, read: Read, build: Builder) -> ir.Value:
    """The read positions of `x`, at its own rank."""
    if read.selector == "Slice":
        return build.slice(x, read.axes[0], *read.numbers)
    return build.op("Gather", x, build.const(read.numbers), axis=read.axes[0])


def _regions(reads: Reads, facts: Facts) -> list[list[ir.Node]]:
    """The connected groups of nodes between costly work and selections, each in graph order."""
    useful: dict[ir.Node, None] = {}
    for node in reads.nodes:
        follows = any(value.producer() in useful for value in operands(node))
        if (follows or is_costly(node)) and not selection(node, facts):
            useful[node] = None
    first: dict[ir.Node, ir.Node] = {}
    regions: dict[ir.Node, list[ir.Node]] = {}
    for start in useful:
        pending: list[ir.Node | None] = [start]
        while pending:
            if (each := pending.pop()) and each in useful and each not in first:
                first[each] = start
                pending += [*(value.producer() for value in operands(each)), *each.successors()]
        regions.setdefault(first[start], []).append(start)
    return [nodes for nodes in regions.values() if not any(map(in_quantized_group, nodes))]


def _is_current(region: list[ir.Node], reads: Reads, workspace: Workspace) -> bool:
    """An earlier rewrite may have reused one of these nodes, and so have given it a new reader."""
    return all(
        workspace.is_alive(node)
        and not value.is_graph_output()
        and all(reads.inputs.get(use) == reads.nodes[node] for use in value.uses())
        for node in region
        for value in node.outputs
    )


def _rewrite(region: list[ir.Node], reads: Reads, _root: ir.Node, build: Builder) -> Replacement:
    inside, facts = set(region), build.facts
    narrowed: dict[ir.Value, ir.Value] = {}
    for node in region:
        read = reads.nodes[node]
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(node.inputs):
            needed = reads.inputs.get((node, index))
            if value is not None and value in narrowed:
                inputs.append(narrowed[value])
            else:
                inputs.append(
                    value if value is None or needed is None else take(value, needed, build)
                )
        source = reads.inputs.get((node, 0))
        lengths = {read.axes[0]: build.shape(inputs[0])[source.axes[0]]} if source else {}
        narrowed |= zip(node.outputs, rebuilt(node, inputs, lengths, build), strict=True)
    replaced: dict[ir.Value, ir.Value] = {}
    for value, rows in narrowed.items():
        for reader in value.consumers():
            if reader not in inside and reader.graph is not None:
                scalar = facts.rank(reader.outputs[0]) != facts.rank(rows)
                axis = reads.inputs[reader, 0].axes[0]
                replaced[reader.outputs[0]] = build.squeeze(rows, axis) if scalar else rows
    return replaced


def remove_unread_rows(workspace: Workspace) -> bool:
    changed = False
    for graph in list(graphs_in(workspace.graph)):
        # The new selections may move on in turn.
        while _sweep(graph, workspace):
            workspace.tidy(reorder=True)
            changed = True
    return changed


def _sweep(graph: ir.Graph, workspace: Workspace) -> bool:
    facts, changed = workspace.facts, False
    reads = find_reads(graph, facts, partial(selection, facts=facts))
    for region in _regions(reads, facts):
        if _is_current(region, reads, workspace):
            rule = Rule(NAME, SUMMARY, frozenset(), partial(_rewrite, region, reads), "skipping")
            changed |= attempt(rule, region[-1], workspace) is not None
    return changed
