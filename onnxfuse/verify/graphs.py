"""Small questions about a graph, answered without reading its weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass

from onnxfuse.graph.facts import constant_tensor
from onnxfuse.graph.nodes import operand, subgraphs
from onnxfuse.verify.comparison import Array

SMALL_CONSTANT = 1 << 14
SHAPE_READERS = frozenset({"Shape", "Size"})
_KEEP_SHAPE = frozenset({"Cast", "CastLike", "Identity", "DequantizeLinear", "QuantizeLinear"})
_KEEP_VALUES = frozenset({"Cast", "CastLike", "Identity", "Unsqueeze", "Squeeze", "Reshape"})


def weight_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape of a stored tensor, seen through casts and quantization."""
    tensor = _stored_tensor(value, _KEEP_SHAPE)
    return None if tensor is None else tuple(tensor.shape.numpy())


def small_constant(value: ir.Value | None) -> Array | None:
    """The elements of a small stored tensor, in one row."""
    tensor = _stored_tensor(value, _KEEP_VALUES)
    if tensor is None or tensor.size > SMALL_CONSTANT:
        return None
    return np.asarray(tensor.numpy()).reshape(-1)


def scalar_constant(value: ir.Value | None) -> float | None:
    elements = small_constant(value)
    if elements is None or elements.size != 1 or elements.dtype.kind in "OUS":
        return None
    return float(elements[0])


def _stored_tensor(value: ir.Value | None, through: frozenset[str]) -> ir.TensorProtocol | None:
    while value is not None and value.const_value is None:
        node = value.producer()
        if (tensor := constant_tensor(node)) is not None:
            return tensor
        value = operand(node, 0) if node is not None and node.op_type in through else None
    return None if value is None else value.const_value


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        for inner in graph.all_nodes():
            yield from (value for value in inner.inputs if value is not None)


def computed_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on an input, as opposed to weights and what is made from them."""
    computed = {value for value in graph.inputs if value.const_value is None}
    for node in graph.all_nodes():
        bodies = subgraphs(node)
        for body in bodies:
            computed.update(body.inputs)
        if bodies or any(value in computed for value in node.inputs):
            computed.update(node.outputs)
    return computed


def inline_functions(model: ir.Model) -> None:
    """Inline local functions where that is possible. What stays is treated as an unknown op."""
    if model.functions:
        try:
            InlinePass()(model)
        except (PassError, ValueError):
            return


def node_label(node: ir.Node) -> str:
    return node.name or f"{node.op_type} -> {node.outputs[0].name}"
