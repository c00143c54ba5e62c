"""Finds, for each value, which of its positions anything reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.graph.nodes import kind
from onnxfuse.ops import WEIGHT_PRODUCTS
from onnxfuse.ops.positions import is_plain_attention, operand_axes

# The selector of the tokens that are not padding.
TOKENS = "tokens"


@dataclass(frozen=True)
class Read:
    """Only the positions that the selector names along these axes are read."""

    axes: tuple[int, ...]
    selector: str
    # The indices of a Gather, or the start, end and step of a Slice.
    numbers: tuple[int, ...] = ()


@dataclass
class Reads:
    # The nodes that need to compute only some positions, first node first.
    nodes: dict[ir.Node, Read] = field(default_factory=dict)
    # What each input of a node needs. An input that is not here is needed whole.
    inputs: dict[tuple[ir.Node, int], Read] = field(default_factory=dict)


def find_reads(
    graph: ir.Graph,
    facts: Facts,
    seeds: Callable[[ir.Node], Mapping[int, Read]],
    outputs: Mapping[ir.Value, Read] | None = None,
) -> Reads:
    """Carry the partial reads that `seeds` finds on a node's inputs back through the graph."""
    reads, partial_outputs = Reads(), outputs or {}
    for node in reversed(graph):
        wanted: set[Read | None] = set()
        for value in node.outputs:
            wanted.update(reads.inputs.get(use) for use in value.uses())
            if value.is_graph_output():
                wanted.add(partial_outputs.get(value))
        read = wanted.pop() if len(wanted) == 1 else None
        needs, passed = dict(seeds(node)), _passed_on(node, read, facts) if read else None
        if read is not None and passed is not None and not needs.keys() & passed.keys():
            reads.nodes[node] = read
            needs |= passed
        for index, each in needs.items():
            reads.inputs[node, index] = each
    reads.nodes = dict(reversed(reads.nodes.items()))
    return reads


def _passed_on(node: ir.Node, read: Read, facts: Facts) -> dict[int, Read] | None:
    mappings = []
    for axis in read.axes:
        mapping = operand_axes(node, axis, facts, by_token=read.selector == TOKENS)
        if mapping is None:
            return None
        mappings.append(mapping)
    # An input that spans only some of the axes is shared between positions, so it is read whole.
    spanning = set.intersection(*map(set, mappings))
    return {i: replace(read, axes=tuple(each[i] for each in mappings)) for i in sorted(spanning)}


def weight_work(nodes: Iterable[ir.Node]) -> int:
    """The multiplications that these nodes spend on weights for each position."""
    products = (node for node in nodes if kind(node) in WEIGHT_PRODUCTS)
    return sum(
        tensor.size for node in products if (tensor := tensor_of(node.inputs[1])) is not None
    )


def is_costly(node: ir.Node) -> bool:
    return kind(node) in WEIGHT_PRODUCTS or is_plain_attention(node)
