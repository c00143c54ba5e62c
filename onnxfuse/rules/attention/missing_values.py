"""Tells whether a NaN in the queries or keys could be cleared by a guard or a mask.

It cannot where the values then hold one too, since even a weight of 0 passes that on. That is so in
self-attention, whose values are a product of the same tokens.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.graph.facts import FLOATS, Facts, scalar_of, tensor_of
from onnxfuse.graph.movement import MOVING
from onnxfuse.graph.nodes import attribute, kind, operands
from onnxfuse.ops import DEQUANTIZE, NORMS, WEIGHT_PRODUCTS

# These make no NaN of their own, and lose none.
_PASSING = MOVING | {"Tile", "Cast", "Neg", "Add", "Sub", "Sum", "Mul"}
# They give angles' tables, and what integers stand for.
_FINITE = DEQUANTIZE | {"Sin", "Cos", "DynamicQuantizeLinear", "ConstantOfShape"}
_MAX_VALUES = 200


class MissingValues:
    def __init__(self, values: ir.Value, facts: Facts) -> None:
        self._facts = facts
        behind = self._behind(values, through_products=False)
        products = (node for x in behind if (node := x.producer()) and _is_product(node))
        self._tokens = {operands(node)[0] for node in products}
        self._has_cache = any(map(_is_cache, behind))

    def reach_values(self, x: ir.Value) -> bool:
        """Whether the values hold a NaN whenever these queries or keys do."""
        return all(
            each in self._tokens or (self._has_cache and _is_cache(each))
            for each in self._behind(x, through_products=True)
        )

    def _behind(self, x: ir.Value, *, through_products: bool) -> list[ir.Value]:
        """The nearest values that a NaN in `x` may start at."""
        found, pending = [], [x]
        for value in pending:
            if self._is_finite(value):
                continue
            is_end = len(pending) > _MAX_VALUES or (through_products and value in self._tokens)
            sources = [] if is_end else list(_sources(value, through_products=through_products))
            found += [] if sources else [value]
            pending += (each for each in dict.fromkeys(sources) if each not in pending)
        return found

    def _is_finite(self, value: ir.Value) -> bool:
        node, dtype = value.producer(), self._facts.dtype(value)
        is_whole = dtype is not None and dtype not in FLOATS
        return is_whole or tensor_of(value) is not None or bool(node and kind(node) in _FINITE)


def _sources(value: ir.Value, *, through_products: bool) -> Iterator[ir.Value]:
    node = value.producer()
    if node is None:
        return
    op, is_scaled = kind(node), kind(node) == "Div" and bool(scalar_of(node.inputs[1]))
    if op in _PASSING or is_scaled or (op in NORMS and attribute(node, "epsilon", 1) > 0):
        yield from operands(node)
    elif op == "private.Rotary":
        yield operands(node)[0]
    elif through_products and _is_product(node):
        yield from operands(node)


def _is_product(node: ir.Node) -> bool:
    return kind(node) in WEIGHT_PRODUCTS


def _is_cache(value: ir.Value) -> bool:
    """An input that grows and is given back. It holds keys and values that were made in pairs."""
    return value.is_graph_input() and any(
        kind(reader) == "Concat" and _is_returned(reader.outputs[0]) for reader in value.consumers()
    )


def _is_returned(value: ir.Value) -> bool:
    aliases = (each.outputs[0] for each in value.consumers() if kind(each) in ("Identity", "Cast"))
    return any(each.is_graph_output() for each in (value, *aliases))
