"""Edits a model so that the quantizers of its activations no longer round.

Such rounding turns the last digit of a value into a whole step, and that noise hides real faults.
"""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import (
    MOVERS,
    append_node,
    computed_values,
    inline_functions,
    weight_shape,
)
from onnxfuse.graph.nodes import attribute, operand

INT8_ACCURACY = 4  # MatMulNBits then quantizes its other operand as it runs
_FLOAT = ir.DataType.FLOAT
_ROUNDING = ("QuantizeLinear", "QLinear", "DynamicQuantize", "QAttention", "QGemm", "QEmbed")
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_FIRST_OPSET = 10


class _UnknownFormError(Exception):
    """Some rounding would be left."""


def unround(model: ir.Model) -> bool:
    """False if the model has no such quantizer, or one whose rounding cannot be taken out."""
    inline_functions(model)
    graphs, computed = [model.graph, *model.graph.subgraphs()], computed_values(model.graph)
    numbers, changed = count(), False
    try:
        for graph in graphs if model.opset_imports.get("", 0) >= _FIRST_OPSET else ():
            changed |= _Unrounder(graph, computed, numbers).run()
    except _UnknownFormError:
        return False
    model.graph.sort()
    return changed


class _Unrounder:
    def __init__(self, graph: ir.Graph, computed: set[ir.Value], numbers: count[int]) -> None:
        self._graph, self._computed, self._numbers = graph, computed, numbers
        self._twins: dict[ir.Value, ir.Value] = {}  # for whole numbers, the floats before rounding

    def run(self) -> bool:
        changed = False
        for node in list(self._graph):
            if node.op_type == "MatMulNBits" and attribute(node, "accuracy_level") == INT8_ACCURACY:
                del node.attributes["accuracy_level"]
                changed = True
            elif node.op_type == "DynamicQuantizeMatMul":
                weight = self._dequantized(node, 1, 2, 3)
                self._replace(
                    node, self._biased(self._op("MatMul", node.inputs[0], weight), node, 4)
                )
                changed = True
            elif any(value in self._twins for value in node.inputs):
                self._read_twins(node)
            elif node.op_type.startswith(_ROUNDING) and node.inputs[0] in self._computed:
                self._twins[node.outputs[0]] = self._unrounded(node)
        if any(
            value.is_graph_output() or any(n.graph is not self._graph for n in value.consumers())
            for value in self._twins
        ):
            raise _UnknownFormError
        return changed or bool(self._twins)

    def _unrounded(self, node: ir.Node) -> ir.Value:
        if node.op_type == "DynamicQuantizeLinear":
            _, scale, zero = node.outputs
            return self._op("Add", self._op("Div", node.inputs[0], scale), self._floats(zero))
        point = operand(node, 2)
        dtype = point.dtype if point else attribute(node, "output_dtype") or ir.DataType.UINT8
        if point and dtype is None and (maker := point.producer()) and maker.op_type == "Constant":
            dtype = attribute(maker, "value").dtype
        if node.op_type != "QuantizeLinear" or dtype not in _BYTES:
            raise _UnknownFormError
        # With its axes reversed, a value lines up with a scale for each of its rows.
        turned = partial(self._op, "Transpose") if attribute(node, "axis") == 0 else lambda x: x
        steps = self._op("Div", turned(self._floats(node.inputs[0])), self._scale_of_all(node))
        steps = turned(self._op("Add", steps, self._floats(point)) if point else steps)
        limits = np.iinfo(ir.DataType(dtype).numpy())
        low, high = (np.array(n, np.float32) for n in (limits.min, limits.max))
        return self._op("Min", self._op("Max", steps, low), high)

    def _read_twins(self, node: ir.Node) -> None:
        op, result = node.op_type, node.outputs[0]
        settings = {name: found.value for name, found in node.attributes.items()}
        if op == "Cast" and attribute(node, "to") in (_FLOAT, ir.DataType.FLOAT16):
            node.replace_input_with(0, self._floats(node.inputs[0]))
        elif op == "DequantizeLinear":
            scaled = self._op("Mul", self._centred(node, 0, 2), self._scale_of_all(node))
            scale = node.inputs[1]
            self._replace(node, self._op("Cast", scaled, to=int((scale and scale.dtype) or _FLOAT)))
        elif op == "QuantizeLinear" and node.inputs[0] not in self._twins:
            self._twins[result] = self._unrounded(node)  # Only its zero points were rounded.
        elif op == "MatMulInteger":
            operands = self._centred(node, 0, 2), self._centred(node, 1, 3)
            self._twins[result] = self._op("MatMul", *operands)
        elif op == "ConvInteger" and (weight_shape(operand(node, 3)) or ()) in ((), (1,)):
            operands = self._centred(node, 0, 2), self._centred(node, 1, 3)
            self._twins[result] = self._op("Conv", *operands, **settings)
        elif op == "MatMulIntegerToFloat":
            operands = self._dequantized(node, 0, 2, 4), self._dequantized(node, 1, 3, 5)
            self._replace(node, self._biased(self._op("MatMul", *operands), node, 6))
        elif op in MOVERS - {"Cast", "CastLike", "Pad", "Split"} and node.inputs[0] in self._twins:
            moved = self._floats(node.inputs[0]), *node.inputs[1:]
            self._twins[result] = self._op(op, *moved, **settings)
        elif op != "Shape":
            raise _UnknownFormError

    def _scale_of_all(self, node: ir.Node) -> ir.Value:
        if weight_shape(node.inputs[1]) not in ((), (1,)) and node.inputs[1] not in self._computed:
            raise _UnknownFormError
        return self._floats(node.inputs[1])

    def _centred(self, node: ir.Node, slot: int, zero: int) -> ir.Value:
        value, point = self._floats(node.inputs[slot]), operand(node, zero)
        return self._op("Sub", value, self._floats(point)) if point else value

    def _dequantized(self, node: ir.Node, slot: int, scale: int, zero: int) -> ir.Value:
        return self._op("Mul", self._centred(node, slot, zero), self._floats(node.inputs[scale]))

    def _biased(self, product: ir.Value, node: ir.Node, slot: int) -> ir.Value:
        return self._op("Add", product, bias) if (bias := operand(node, slot)) else product

    def _floats(self, value: ir.Value | None) -> ir.Value:
        assert value is not None
        return self._twins.get(value) or self._op("Cast", value, to=int(_FLOAT))

    def _op(self, op_type: str, *inputs: Any, **settings: Any) -> ir.Value:
        name = f"onnxfuse.unrounded.{next(self._numbers)}"
        return append_node(self._graph, name, op_type, *inputs, **settings)

    def _replace(self, node: ir.Node, new: ir.Value) -> None:
        old = node.outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
