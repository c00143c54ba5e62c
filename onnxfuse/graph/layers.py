"""The names by which a user can point at a layer: of its node, its op, its results and weights."""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.graph.facts import constant_tensor, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import made_by, operands, root_graphs, walk

# Layers that have nothing in common share numbers and vectors up to this size.
_SMALL_BYTES = 512
_MAX_STEPS = 4


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for graph in root_graphs(model) for node in walk(graph))


def layer_names(model: ir.Model) -> set[str]:
    return {name for node in all_nodes(model) for name in names_of(node)}


def names_of(node: ir.Node) -> Iterator[str]:
    """With those that it may share with other layers: of its op, and of its small weights."""
    stored = (value.name for value in operands(node) if value.is_initializer())
    return filter(None, (node.op_type, *own_names(node), *stored))


def own_names(node: ir.Node) -> Iterator[str]:
    """A weight that a rewrite computed also goes by the name of its source."""
    weights = [weight.name or "" for weight in weights_of(node)]
    stems = (re.sub(r"/folded_\d+$", "", name) for name in weights)
    return filter(None, (node.name, *(value.name for value in node.outputs), *weights, *stems))


def weights_of(node: ir.Node) -> Iterator[ir.Value]:
    for value in operands(node):
        for _ in range(_MAX_STEPS):
            if step := made_by(value, *LAYOUT, "Identity", "Cast"):
                value = operands(step)[0]
        tensor = tensor_of(value) or constant_tensor(value.producer())
        if tensor is None or tensor.dtype == ir.DataType.STRING:
            continue
        if tensor.nbytes > _SMALL_BYTES or sum(size != 1 for size in tensor.shape) > 1:
            yield value
