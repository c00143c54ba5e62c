"""Counts a model's nodes and weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

import onnx_ir as ir

from onnxfuse.files.tensors import packed_size
from onnxfuse.report.optimization import ModelStats

_Op = ir.OperatorIdentifier
_CONSTANT: _Op = ("", "Constant", "")


def model_stats(model: ir.Model, size: int) -> ModelStats:
    """The figures of `model`, which takes `size` bytes on disk."""
    weight_bytes: Counter[str] = Counter()
    counts = _count(model.graph, weight_bytes)
    bodies = {op: _count(function.graph, weight_bytes) for op, function in model.functions.items()}
    calls = {op: body.keys() & bodies.keys() for op, body in bodies.items()}
    inlined: dict[_Op, int] = {}

    def once_inlined(body: Counter[_Op]) -> int:
        return sum(count * inlined.get(op, 1) for op, count in body.items())

    for op in TopologicalSorter(calls).static_order():
        inlined[op] = once_inlined(bodies[op])

    ops: Counter[str] = Counter()
    for (domain, op_type, _overload), count in counts.items():
        ops[f"{domain}::{op_type}" if domain else op_type] += count
    return ModelStats(
        nodes=counts.total(),
        inlined_nodes=once_inlined(counts),
        bytes=size,
        opset=model.opset_imports.get("", 0),
        ir_version=model.ir_version,
        ops=_largest_first(ops),
        weight_bytes=_largest_first(weight_bytes),
    )


def _count(root: ir.Graph, weight_bytes: Counter[str]) -> Counter[_Op]:
    """Counts the nodes in and under `root`, and adds its weights to `weight_bytes`."""
    counts: Counter[_Op] = Counter()
    graphs = [root]
    for graph in graphs:
        tensors = [value.const_value for value in graph.initializers.values()]
        for node in graph:
            op = node.op_identifier()
            if op == _CONSTANT:
                tensors += _values(node.attributes.values(), ir.AttributeType.TENSOR)
            elif node.domain != "onnxfuse.carried":
                counts[op] += 1
                graphs += subgraphs_of(node)
        for tensor in tensors:
            if tensor is not None:
                weight_bytes[_type_name(tensor.dtype)] += _stored_bytes(tensor)
    return counts


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.value


def _values(attributes: Iterable[ir.Attr], kind: ir.AttributeType) -> list[ir.TensorProtocol]:
    return [attribute.value for attribute in attributes if attribute.type == kind]


def _type_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def _stored_bytes(tensor: ir.TensorProtocol) -> int:
    if tensor.dtype == ir.DataType.STRING:
        return sum(map(len, tensor.numpy().flat))
    return packed_size(tensor.dtype, tuple(tensor.shape.numpy()))


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
