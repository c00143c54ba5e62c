"""Names, types and shapes, as the file states them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.files.tensors import stored_size
from onnxfuse.graph.facts import constant_tensor
from onnxfuse.graph.nodes import graphs_in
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
    if declared is None or not declared.dtype:
        return "unknown"
    return "string" if declared.dtype == ir.DataType.STRING else declared.dtype.numpy().name


def largest_weights(model: ir.Model) -> list[TensorInfo]:
    largest = heapq.nlargest(_LARGEST, _weights(model), key=lambda each: stored_size(each[1]))
    return [
        TensorInfo(name, _type_name(ir.TensorType(t.dtype)), [*t.shape.numpy()], stored_size(t))
        for name, t in largest
    ]


def _weights(model: ir.Model) -> Iterator[tuple[str, ir.TensorProtocol]]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in graphs_in(root):
            for name, value in graph.initializers.items():
                if value.const_value is not None:
                    yield name, value.const_value
            for node in graph:
                if (tensor := constant_tensor(node)) is not None:
                    yield node.outputs[0].name or "", tensor
