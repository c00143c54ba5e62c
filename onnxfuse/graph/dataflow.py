"""Small questions about a graph, answered without reading its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import PassError

from onnxfuse.graph.facts import Array, constant_tensor
from onnxfuse.graph.inlining import inline_calls
from onnxfuse.graph.nodes import operand, subgraphs

SMALL_CONSTANT = 1 << 14
SHAPE_READERS = frozenset({"Shape", "Size"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# These move or convert their first input's elements, and leave their meaning as it is.
MOVERS = frozenset(
    {
        *("Identity", "Cast", "CastLike", "OptionalGetElement", "SequenceAt"),
        *("Reshape", "Unsqueeze", "Squeeze", "Flatten", "Transpose", "Expand", "Tile", "Pad"),
        *("Slice", "Split", "Gather", "GatherND", "GatherElements", "Compress"),
    }
)
PRODUCTS = frozenset(
    {
        *("MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm", "MatMulNBits"),
        *("MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
        *("Conv", "ConvTranspose", "FusedConv", "ConvInteger", "QLinearConv"),
    }
)
_KEEP_SHAPE = frozenset({"Cast", "CastLike", "Identity", "DequantizeLinear", "QuantizeLinear"})
_KEEP_VALUES = frozenset({"Cast", "CastLike", "Identity", "Unsqueeze", "Squeeze", "Reshape"})


def weight_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    node = value.producer() if value is not None else None
    if node is not None and node.op_type == "Reshape" and stored_weight(node.inputs[0]) is not None:
        sizes = small_constant(operand(node, 1))
        return tuple(sizes.tolist()) if sizes is not None and (sizes > 0).all() else None
    tensor = stored_weight(value)
    return None if tensor is None else tuple(tensor.shape.numpy())


def stored_weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A stored tensor, seen through casts and quantization."""
    return _stored_tensor(value, _KEEP_SHAPE)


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


def stored_tensors(graph: ir.Graph) -> Iterator[ir.TensorProtocol]:
    for each in (graph, *graph.subgraphs()):
        weights = (value.const_value for value in each.initializers.values())
        constants = map(constant_tensor, each)
        yield from (tensor for tensor in (*weights, *constants) if tensor is not None)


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


def made_from(
    graph: ir.Graph, sources: Iterable[ir.Value], passes: Callable[[ir.Node], bool]
) -> set[ir.Value]:
    """The sources, and the values that they reach through nodes that `passes` allows."""
    found = set(sources)
    for node in graph:
        if passes(node) and any(value in found for value in values_read(node)):
            found.update(node.outputs)
            for body in subgraphs(node):
                found |= made_from(body, found | set(body.inputs), passes)
    return found


def data_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on the elements of an input, and not only on its shape."""
    fed = (v for v in graph.inputs if v.const_value is None and 0 not in (v.shape or ()))
    return made_from(graph, fed, lambda node: node.op_type not in SHAPE_READERS)


def sources_of(values: Iterable[ir.Value], stop: Iterable[ir.Value] = ()) -> set[ir.Value]:
    """The values, and all whose elements they are made from, short of those in `stop`."""
    found, pending, ends = set(), list(values), set(stop)
    while pending:
        value = pending.pop()
        if value not in found and value not in ends:
            found.add(value)
            node = value.producer()
            if node is not None and node.op_type not in SHAPE_READERS:
                pending += values_read(node)
    return found


def append_node(
    graph: ir.Graph, name: str, op_type: str, *inputs: ir.Value | Array, **attributes: Any
) -> ir.Value:
    """Add a node at the end, with a Constant for each array. Its result is called `name`."""
    operands = [
        each
        if isinstance(each, ir.Value)
        else append_node(graph, f"{name}.{slot}", "Constant", value=ir.tensor(each))
        for slot, each in enumerate(inputs)
    ]
    graph.append(node := ir.node(op_type, operands, attributes, outputs=[ir.val(name)], name=name))
    return node.outputs[0]


def inline_functions(model: ir.Model) -> None:
    """Inline local functions where that is possible. What stays is treated as an unknown op."""
    if model.functions:
        try:
            inline_calls(model, list(model.functions))
        except (PassError, ValueError):
            return


def node_label(node: ir.Node) -> str:
    return node.name or f"{node.op_type} -> {node.outputs[0].name}"
