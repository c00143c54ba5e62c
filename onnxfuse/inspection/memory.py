"""Peak activation memory: a value is live from the node that makes it to the last that reads it."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import captured, kind, operands, subgraphs, walk
from onnxfuse.ops import RANDOM


def activations(graph: ir.Graph) -> set[ir.Value]:
    """The values that a run makes. What weights alone give, a runtime computes once, at load."""
    found: set[ir.Value] = set()
    for node in walk(graph):
        varies = any(
            v in found or (v.is_graph_input() and v.const_value is None) for v in operands(node)
        )
        if varies or subgraphs(node) or kind(node) in RANDOM:
            found.update(value for value in node.outputs if value.name)
    return found


def peak_bytes(graph: ir.Graph, counted: set[ir.Value], facts: Facts) -> int:
    """Nodes run in the file's order, and each output has a buffer of its own."""
    last_reader = {value: node for node in graph for value in (*operands(node), *captured(node))}
    freed_after: dict[ir.Node, int] = {}
    live = peak = 0
    for node in graph:
        made = 0
        for value in counted.intersection(node.outputs):
            size = facts.nbytes(value) or 0
            made += size
            if not value.is_graph_output():
                end = last_reader.get(value, node)
                freed_after[end] = freed_after.get(end, 0) + size
        # A subgraph's results become the node's outputs, so they are not counted twice.
        inside = [peak_bytes(body, counted, facts) for body in subgraphs(node)]
        peak = max(peak, live + max([made, *inside]))
        live += made - freed_after.pop(node, 0)
    return peak
