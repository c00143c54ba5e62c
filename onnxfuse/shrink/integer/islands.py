"""Keeps maps in uint8 from one integer convolution to the next."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind, operands
from onnxfuse.shrink.integer.convolutions import Convolution, result_of
from onnxfuse.shrink.integer.qdq import Range
from onnxfuse.shrink.items import Copies

# These run on uint8 where their inputs and their result are in it.
_BRIDGES = ("Add", "Concat", "MaxPool")


def write_islands(
    layers: Sequence[Convolution], wide: ir.Graph, workspace: Workspace, copies: Copies
) -> None:
    """Rewrite the copies of these convolutions, and of the nodes that lie between them."""
    ranges = {each.input: each.input_range for each in layers}
    ranges |= {each.result: each.result_range for each in layers}
    # Every reader of these gets them rounded.
    rounded = {each.result for each in layers}
    bridges = [node for node in wide if kind(node) in _BRIDGES and _is_bridge(node, ranges)]
    for node in bridges:
        rounded.add(result_of(node))
        if kind(node) == "MaxPool":
            ranges[result_of(node)] = ranges[operands(node)[0]]
    by_node = {each.nodes[0]: each for each in layers}
    done: set[ir.Value] = set()

    def as_read(original: ir.Value, copy: ir.Value, build: Builder) -> ir.Value:
        return copy if original in done else ranges[original].rounded(copy, build)

    def rewrite(node: ir.Node, copy: ir.Node, build: Builder) -> ir.Value:
        if node in by_node:
            x = as_read(operands(node)[0], operands(copy)[0], build)
            y = by_node[node].on(x, ranges[operands(node)[0]], copy, build)
        else:
            pairs = zip(operands(node), operands(copy), strict=True) if node in joined else ()
            inputs = [as_read(*pair, build) for pair in pairs]
            y = build.copy(copy, inputs).outputs[0] if inputs else copy.outputs[0]
        return ranges[node.outputs[0]].rounded(y, build) if node.outputs[0] in rounded else y

    joined = set(bridges)
    for node in wide:
        if node in by_node or node in joined or not rounded.isdisjoint(node.outputs):
            driver.edit(copies[node], partial(rewrite, node), workspace)
            done.update(rounded.intersection(node.outputs))
    for node in wide if layers else ():
        if kind(node) == "Conv" and node not in by_node and operands(node)[0] in done:
            driver.edit(copies[node], _kept_in_float, workspace)


def _is_bridge(node: ir.Node, ranges: dict[ir.Value, Range]) -> bool:
    is_plain = len(node.outputs) == 1 and not result_of(node).is_graph_output()
    if kind(node) == "MaxPool" and result_of(node) is not node.outputs[0]:
        return False
    return is_plain and ranges.keys() >= {*operands(node), result_of(node)}


def _kept_in_float(node: ir.Node, build: Builder) -> Replacement:
    """onnxruntime would round the weights of a float Conv that reads DequantizeLinear."""
    x, *rest = node.inputs
    assert x is not None
    return build.copy(node, [build.op("Max", x, build.like(-3e38, x)), *rest]).outputs[0]
