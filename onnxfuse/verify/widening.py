"""Edits a model to compute in float64 wherever onnxruntime has a kernel for that."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.verify.graphs import MOVERS, inline_functions
from onnxfuse.verify.outputs.precision import float_types

# onnxruntime has no float64 Conv or Erf, so those keep their rounding.
_WIDE_OPS = (MOVERS - {"Cast", "CastLike", "OptionalGetElement", "SequenceAt", "Pad"}) | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Neg", "Abs", "Reciprocal", "Sqrt", "Concat"),
    *("Exp", "Log", "Tanh", "Sigmoid", "Sin", "Relu", "Where", "CumSum"),
    *("MatMul", "Gemm", "Einsum", "Softmax", "LogSoftmax"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSumSquare"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_FIRST_OPSET = 9  # Few float64 kernels are older.


def widen(model: ir.Model) -> bool:
    """Each result gets a float64 twin. The value itself is that twin rounded, for other readers."""
    inline_functions(model)
    graph = model.graph
    types = {value: each for value, each in float_types(graph).items() if each in _NARROW}
    twins: dict[ir.Value, ir.Value] = {}
    for node in list(graph) if model.opset_imports.get("", 0) >= _FIRST_OPSET else ():
        used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        # Looking up rows of a table rounds nothing, and a wide copy of it would be large.
        moves_stored = node.op_type in MOVERS and node.inputs[0] not in twins
        if node.op_type not in _WIDE_OPS or moves_stored or any(v not in types for v in used):
            continue
        for slot, value in enumerate(node.inputs):
            if value in types:
                if value not in twins:
                    node.prepend(cast := _cast(value, ir.DataType.DOUBLE, f"{value.name}.wide"))
                    twins[value] = cast.outputs[0]
                node.replace_input_with(slot, twins[value])
        for value in used:
            name, value.name = value.name or "", f"{value.name}.wide"
            narrow = _cast(None, types[value], name).outputs[0]
            narrow.shape = value.shape
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
            value.dtype = ir.DataType.DOUBLE
            producer = narrow.producer()
            assert producer is not None
            producer.replace_input_with(0, value)
            node.append(producer)
            types[narrow], twins[narrow] = types[value], value
    return bool(twins)


def _cast(value: ir.Value | None, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.val(name, dtype)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=f"{name}.cast")
