"""What a graph's weights and strides say about the sizes of its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.graph.dataflow import SHAPE_READERS, weight_shape
from onnxfuse.graph.interface import Dim
from onnxfuse.graph.nodes import attribute, operand

_ELEMENTWISE = frozenset({"Cast", "Identity", "Add", "Sub", "Mul", "Div", "QuantizeLinear"})
_STRIDED = frozenset(
    ["Conv", "ConvInteger", "QLinearConv", "FusedConv", "MaxPool", "AveragePool", "LpPool"]
)
_LARGEST_STRIDE = 1 << 12


def refine_shape(value: ir.Value, declared: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
    """Fill in the axes that are declared dynamic, but that the first weights fix."""
    for rank, axis, size in _demands(value):
        shape = list(declared if declared is not None else [None] * rank)
        if -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int):
            shape[axis] = size
        return tuple(shape)
    return declared


def _demands(value: ir.Value, depth: int = 4) -> Iterator[tuple[int, int, int]]:
    """(likely rank, axis, size) for the weighted ops that read the value in its own shape."""
    for node, slot in value.uses():
        weights = weight_shape(operand(node, 1)) if slot == 0 else None
        if weights is None and node.op_type not in ("Cast", "Identity"):
            continue
        if node.op_type in _ELEMENTWISE or node.op_type == "DequantizeLinear":
            yield from _demands(node.outputs[0], depth - 1) if depth else ()
        elif not weights:
            continue
        elif node.op_type in ("Conv", "FusedConv"):
            yield len(weights), 1, weights[1] * attribute(node, "group", 1)
        elif node.op_type in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
            yield max(len(weights), 2), 1, weights[0]
        elif node.op_type == "MatMul":
            yield 2, -1, weights[max(len(weights) - 2, 0)]
        elif node.op_type == "Gemm" and not attribute(node, "transA"):
            yield 2, 1, weights[attribute(node, "transB", 0)]
        elif node.op_type in ("LSTM", "GRU", "RNN", "LayerNormalization"):
            yield 3, -1, weights[-1]


def strides(graph: ir.Graph, sources: list[ir.Value]) -> dict[ir.Value, int]:
    """For each value made from `sources`, how far convolutions have shrunk their last axis."""
    found = dict.fromkeys(sources, 1)
    for node in graph.all_nodes():
        known = [found[value] for value in node.inputs if value in found]
        if not known or node.op_type in SHAPE_READERS:
            continue
        step = 1
        if node.op_type in _STRIDED:
            step = (attribute(node, "strides") or [1])[-1]
        elif node.op_type == "STFT":
            step = 256
        found.update(dict.fromkeys(node.outputs, min(max(known) * step, _LARGEST_STRIDE)))
    return found


def table_sizes(graph: ir.Graph, stride_of: dict[ir.Value, int]) -> list[int]:
    """The input sizes that fit the first table of positions that is added, in one or two axes."""
    for node in graph:
        if node.op_type != "Add" or node.outputs[0] not in stride_of:
            continue
        for shape in map(weight_shape, node.inputs):
            if shape and len(shape) in (2, 3) and min(shape[-2:]) > 1:
                rows = shape[-2]
                # The square root drops the few rows that stand for class tokens.
                return [size * stride_of[node.outputs[0]] for size in (math.isqrt(rows), rows)]
    return []
