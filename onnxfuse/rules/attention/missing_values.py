"""Tells whether a NaN in the queries or keys could be cleared by a guard or a mask.

It cannot where the values then hold one too, since even a weight of 0 passes that on. That is so in
self-attention, whose values are a product of the same tokens.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import FLOATS, Facts, scalar_of, tensor_of
from onnxfuse.graph.movement import MOVING
from onnxfuse.graph.nodes import attribute, kind, operands
from onnxfuse.ops import DEQUANTIZE, NORMS, WEIGHT_PRODUCTS
from onnxfuse.ops.positions import operand_axes

# These make no NaN of finite numbers.
_PASSING = (
    MOVING | WEIGHT_PRODUCTS | {"Tile", "Cast", "Neg", "Add", "Sub", "Sum", "Mul", "private.Rotary"}
)
# They give what integers stand for.
_FINITE = DEQUANTIZE | {"DynamicQuantizeLinear", "ConstantOfShape"}
_MAX_VALUES = 400


class MissingValues:
    def __init__(self, values: ir.Value, facts: Facts) -> None:
        self._facts = facts
        # Each of these has all its tokens in the values, with their features mixed by a product.
        self._tokens: set[ir.Value] = set()
        self._has_cache = False
        pending = [(values, (facts.rank(values) or 0) - 2)]
        for value, axis in pending:
            self._has_cache |= _is_cache(value)
            if (node := value.producer()) is None or len(pending) > _MAX_VALUES:
                continue
            if kind(node) in WEIGHT_PRODUCTS:
                self._tokens.add(operands(node)[0])
            elif kind(node) == "Concat":
                pending += ((x, axis) for x in operands(node))
            elif _passes_on(node):
                axes = operand_axes(node, axis, facts, by_token=True) or {}
                pending += ((operands(node)[index], own) for index, own in axes.items())

    def reach_values(self, x: ir.Value) -> bool:
        """Whether the values hold a NaN whenever these queries or keys do."""
        pending = [x]
        for value in pending:
            if value in self._tokens or self._is_finite(value):
                continue
            node = value.producer()
            if node is None or not _passes_on(node) or len(pending) > _MAX_VALUES:
                if not (self._has_cache and _is_cache(value)):
                    return False
            else:
                pending += (each for each in dict.fromkeys(operands(node)) if each not in pending)
        return True

    def _is_finite(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is not None and kind(node) in ("Sin", "Cos"):
            return self._is_of_integers(value)  # A table of positions, however it is computed.
        return self._is_whole(value) or bool(node and kind(node) in _FINITE)

    def _is_whole(self, value: ir.Value) -> bool:
        dtype = self._facts.dtype(value)
        return (dtype is not None and dtype not in FLOATS) or tensor_of(value) is not None

    def _is_of_integers(self, x: ir.Value) -> bool:
        pending = [x]
        for value in (each for each in pending if not self._is_whole(each)):
            if (node := value.producer()) is None or len(pending) > _MAX_VALUES:
                return False
            pending += (each for each in dict.fromkeys(operands(node)) if each not in pending)
        return True


def _passes_on(node: ir.Node) -> bool:
    is_scaled = kind(node) == "Div" and bool(scalar_of(node.inputs[1]))
    is_normed = kind(node) in NORMS and attribute(node, "epsilon", 1) > 0
    return kind(node) in _PASSING or is_scaled or is_normed


def _is_cache(value: ir.Value) -> bool:
    """An input that grows and is given back. It holds keys and values that were made in pairs."""
    return value.is_graph_input() and any(
        kind(reader) == "Concat" and _is_returned(reader.outputs[0]) for reader in value.consumers()
    )


def _is_returned(value: ir.Value) -> bool:
    aliases = (each.outputs[0] for each in value.consumers() if kind(each) in ("Identity", "Cast"))
    return any(each.is_graph_output() for each in (value, *aliases))
