"""Edits a model to compute in float64 wherever onnxruntime has a kernel for that."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.dataflow import MOVERS, inline_functions
from onnxfuse.graph.nodes import attribute
from onnxfuse.signature.precision import float_types

# onnxruntime has no float64 Conv or Erf, so those keep their rounding.
_WIDE_OPS = (MOVERS - {"Cast", "CastLike", "OptionalGetElement", "SequenceAt", "Pad"}) | {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Neg", "Abs", "Reciprocal", "Sqrt", "Concat"),
    *("Exp", "Log", "Tanh", "Sigmoid", "Sin", "Relu", "Where", "CumSum"),
    *("MatMul", "Gemm", "Einsum", "Softmax", "LogSoftmax", "STFT"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSumSquare"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
}
_SKIP_NORMS = {"SkipLayerNormalization": 2, "SkipSimplifiedLayerNormalization": 1}  # parameters
_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_FIRST_OPSET = 9  # Few float64 kernels are older.


def widen(model: ir.Model) -> bool:
    """Each result gets a float64 twin. The value itself is that twin rounded, for other readers."""
    inline_functions(model)
    graph = model.graph
    for node in [each for each in graph if each.op_type in _SKIP_NORMS]:
        _split_skip_norm(graph, node)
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


def _split_skip_norm(graph: ir.Graph, node: ir.Node) -> None:
    """These have no float64 form, and the norms without the sum do."""
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:3]):
        return
    end, name = 2 + _SKIP_NORMS[node.op_type], node.outputs[0].name
    terms = [*node.inputs[:2], *filter(None, node.inputs[end:])]
    total = ir.node("Sum", terms, outputs=[ir.val(f"{name}.sum")])
    settings = {"epsilon": attribute(node, "epsilon", 1e-12)}
    norm = ir.node(
        node.op_type.removeprefix("Skip"), [*total.outputs, *node.inputs[2:end]], settings
    )
    node.prepend([total, norm])
    for old, new in zip(node.outputs[::3], (*norm.outputs, *total.outputs), strict=False):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, new.type = old.name or new.name, old.type
    graph.remove(node, safe=True)


def _cast(value: ir.Value | None, dtype: ir.DataType, name: str) -> ir.Node:
    result = ir.val(name, dtype)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=f"{name}.cast")
