"""Counts a model's nodes and weights."""

from __future__ import annotations

from collections import Counter
from graphlib import TopologicalSorter

import onnx_ir as ir

from onnxfuse.files import stand_ins
from onnxfuse.files.tensors import dtype_name, stored_size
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
    for graph in [root, *root.subgraphs()]:
        tensors = [value.const_value for value in graph.initializers.values()]
        for node in graph:
            op = _op(node)
            if op == _CONSTANT:
                tensors += [node.attributes["value"].value] if "value" in node.attributes else []
            else:
                counts[op] += 1
        for tensor in tensors:
            if tensor is not None:
                weight_bytes[dtype_name(tensor.dtype)] += stored_size(tensor)
    return counts


def _op(node: ir.Node) -> _Op:
    """The op that `node` is saved as."""
    if node.domain != stand_ins.DOMAIN:
        return node.op_identifier()
    original = stand_ins.original_of(node)
    return original.domain, original.op_type, original.overload


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
