"""What a graph does between its last product and an output."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.graph.dataflow import MOVERS, PRODUCTS, weight_shape
from onnxfuse.graph.nodes import attribute, operand, subgraphs

# These leave each channel on its axis.
_IN_PLACE = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Identity", "Cast", "CastLike", "Clip", "Min", "Max"),
        *("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Relu", "Where", "Dropout", "Pad", "Slice"),
        *("Resize", "Upsample", "GlobalAveragePool", "AveragePool", "MaxPool"),
        *("BatchNormalization", "QuantizeLinear", "DequantizeLinear"),
    }
)
_PASSING = _IN_PLACE | MOVERS | {"ReduceMean", "ReduceSum", "ReduceMax", "Concat", "If"}
_NORMS = ("LayerNormalization", "RMSNormalization", "LpNormalization")
_ROOTS = frozenset({"Sqrt", "ReduceL2"})
_AFTER_A_ROOT = MOVERS | {"Clip", "Max", "Add", "Reciprocal", "Div"}
_SQUASHING = frozenset({"Sigmoid", "HardSigmoid", "Softmax"})
_LONGEST_PATH, _MOST_NODES, _MOST_STEPS_TO_A_ROOT = 32, 128, 4


@dataclass(frozen=True)
class Ending:
    op: str = ""  # the product, "norm", or the op before which nothing more is known
    channel_axis: int | None = None  # where the product's channels are in the output
    channels: int | None = None
    is_squashed: bool = False  # A Sigmoid or a Softmax comes after the last product.

    @property
    def is_product(self) -> bool:
        return self.op in PRODUCTS


def find_ending(output: ir.Value, data: set[ir.Value]) -> Ending:
    path = list(_way_back(output, data))
    if not path:
        return Ending()
    if _normalizes(last := path.pop(), data):
        return Ending("norm")
    if last.op_type not in PRODUCTS:
        return Ending(last.op_type, is_squashed=_is_squashed(output))
    axis: int | None = 1 if "Conv" in last.op_type else -1
    for node in reversed(path):
        if axis is not None and node.op_type == "Transpose" and (order := attribute(node, "perm")):
            axis = list(order).index(axis % len(order))
        elif node.op_type not in _IN_PLACE | {"If"}:
            axis = None
    axis = None if last.op_type == "Einsum" else axis
    return Ending(last.op_type, axis, _channels(last), _is_squashed(output))


def _is_squashed(output: ir.Value) -> bool:
    """On any way back, since a head joins its scores to its boxes."""
    nodes = [node] if (node := output.producer()) else []
    for node in nodes:
        if node.op_type in _SQUASHING or attribute(node, "activation") in _SQUASHING:
            return True
        if node.op_type in _PASSING and len(nodes) < _MOST_NODES:
            inner = (value for body in subgraphs(node) for value in body.outputs)
            makers = (value.producer() for value in (*node.inputs, *inner) if value)
            nodes += [each for each in dict.fromkeys(makers) if each and each not in nodes]
    return False


def _way_back(value: ir.Value | None, data: set[ir.Value]) -> Iterator[ir.Node]:
    for _ in range(_LONGEST_PATH):
        if value is None or (node := value.producer()) is None:
            return
        yield node
        if node.op_type not in _PASSING or _normalizes(node, data):
            return
        if node.op_type == "If":
            value = attribute(node, "then_branch").outputs[value.index()]
        else:
            read = node.inputs[1:] if node.op_type == "Where" else node.inputs
            value = next((each for each in read if each in data), None)


def _normalizes(node: ir.Node, data: set[ir.Value]) -> bool:
    """As one op, or as a division by a root of the data."""
    if node.op_type.endswith(_NORMS):
        return True
    value = operand(node, 1) if node.op_type in ("Div", "Mul") else None
    for _ in range(_MOST_STEPS_TO_A_ROOT):
        maker = value.producer() if value is not None and value in data else None
        if maker is None or maker.op_type not in _AFTER_A_ROOT:
            return maker is not None and maker.op_type in _ROOTS
        value = next((each for each in maker.inputs if each in data), None)
    return False


def _channels(product: ir.Node) -> int | None:
    op = product.op_type
    if op == "MatMulNBits":
        return int(attribute(product, "N"))
    shape = weight_shape(operand(product, 3 if op.startswith("QLinear") else 1))
    if not shape or op == "Einsum":
        return None
    if op == "ConvTranspose":
        return shape[1] * int(attribute(product, "group", 1))
    return shape[0 if "Conv" in op or attribute(product, "transB") else -1]
