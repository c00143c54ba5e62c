"""What the readers of a weight allow to be done to it."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import MICROSOFT, ONNXFUSE, PRIVATE, made_by
from onnxfuse.ops import DEQUANTIZE

_QUANTIZED_WORDS = (
    "Quant",
    "Dequant",
    "QLinear",
    "Integer",
    "NBits",
    "Bnb4",
    "QGemm",
    "QAttention",
    "QMoE",
)


def own_weights(graph: ir.Graph) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    """The initializers that are no part of the model's interface."""
    return [
        (value, tensor)
        for value in graph.initializers.values()
        if (tensor := tensor_of(value)) is not None
        and not value.is_graph_output()
        and links.is_used(value)
    ]


def is_quantized(node: ir.Node) -> bool:
    """Whether this is an integer op, or part of a group that a runtime turns into one."""
    return any(word in node.op_type for word in _QUANTIZED_WORDS) or any(
        made_by(value, *DEQUANTIZE) for value in node.inputs
    )


def may_be_computed(weight: ir.Value) -> bool:
    """Quantized groups and ops that we do not know may need the weight itself to be stored."""
    return all(
        node.domain in ("", MICROSOFT, ONNXFUSE, PRIVATE) and not is_quantized(node)
        for node in links.readers(weight)
    )
