"""Walks over the parts of a ModelProto, without recursion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence

import onnx

Body = onnx.GraphProto | onnx.FunctionProto
Tensor = onnx.TensorProto | onnx.SparseTensorProto

_Attribute = onnx.AttributeProto
_TENSOR_KINDS = {
    _Attribute.TENSOR,
    _Attribute.TENSORS,
    _Attribute.SPARSE_TENSOR,
    _Attribute.SPARSE_TENSORS,
}


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        kind = attribute.type
        if kind == _Attribute.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif kind == _Attribute.GRAPHS:
            yield from attribute.graphs


def bodies(roots: Iterable[Body]) -> list[Body]:
    """`roots` and every graph nested in them."""
    found = list(roots)
    for body in found:
        if isinstance(body, onnx.FunctionProto):
            found += subgraphs(body.attribute_proto)
        for node in body.node:
            if attributes := node.attribute:
                found += subgraphs(attributes)
    return found


def training_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [
        graph for info in model.training_info for graph in (info.initialization, info.algorithm)
    ]


def roots_of(model: onnx.ModelProto) -> list[Body]:
    """The bodies that no other holds."""
    return [model.graph, *model.functions, *training_graphs(model)]


def tensors(roots: Iterable[Body]) -> Iterator[Tensor]:
    """The initializers and tensor attributes in and under `roots`."""
    for body in bodies(roots):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            yield from body.sparse_initializer
        else:
            yield from attribute_tensors(body.attribute_proto)
        for node in body.node:
            if attributes := node.attribute:
                yield from attribute_tensors(attributes)


def attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[Tensor]:
    for attribute in attributes:
        if attribute.type in _TENSOR_KINDS and not attribute.ref_attr_name:
            if attribute.type == _Attribute.TENSOR:
                yield attribute.t
            elif attribute.type == _Attribute.SPARSE_TENSOR:
                yield attribute.sparse_tensor
            yield from attribute.tensors
            yield from attribute.sparse_tensors


def dense_parts(tensor: Tensor) -> list[onnx.TensorProto]:
    if isinstance(tensor, onnx.TensorProto):
        return [tensor]
    # A sparse tensor with no values may leave its indices out.
    return [tensor.values, tensor.indices] if tensor.HasField("indices") else [tensor.values]


def remove_named(values: MutableSequence[onnx.ValueInfoProto], names: set[str]) -> None:
    kept = [value for value in values if value.name not in names]
    if len(kept) < len(values):
        del values[:]
        values.extend(kept)


def describe(node: onnx.NodeProto) -> str:
    """A node as a message names it."""
    if node.name or not node.output:
        return f"node {node.name!r} ({node.op_type!r})"
    return f"the {node.op_type!r} node that writes {node.output[0]!r}"
