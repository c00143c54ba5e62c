"""Names, types and shapes, as the file states them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.files.tensors import dtype_name, stored_size
from onnxfuse.graph.facts import constant_tensor
from onnxfuse.graph.nodes import graphs_in, root_graphs
from onnxfuse.report.inspection import TensorInfo

_LARGEST = 10


def describe(value: ir.Value) -> TensorInfo:
    shape = None if value.shape is None else [_size(dim) for dim in value.shape]
    return TensorInfo(value.name or "", _type_name(value.type), shape)


def _size(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else "?"
    return dim.value or "?"


def _type_name(declared: ir.TypeProtocol | None) -> str:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        container = "sequence" if isinstance(declared, ir.SequenceType) else "optional"
        return f"{container} of {_type_name(declared.elem_type)}"
    return "unknown" if declared is None or not declared.dtype else dtype_name(declared.dtype)


def largest_weights(model: ir.Model) -> list[TensorInfo]:
    weights = (
        TensorInfo(name, dtype_name(tensor.dtype), [*tensor.shape.numpy()], stored_size(tensor))
        for name, tensor in _weights(model)
    )
    return heapq.nlargest(_LARGEST, weights, key=lambda weight: weight.bytes or 0)


def _weights(model: ir.Model) -> Iterator[tuple[str, ir.TensorProtocol]]:
    for root in root_graphs(model):
        for graph in graphs_in(root):
            for name, value in graph.initializers.items():
                if value.const_value is not None:
                    yield name, value.const_value
            for node in graph:
                if (tensor := constant_tensor(node)) is not None:
                    yield node.outputs[0].name or "", tensor
