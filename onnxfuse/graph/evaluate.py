"""Computes the outputs of a node whose inputs are all constant."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.graph.facts import Array, Facts, fixed
from onnxfuse.graph.movement import MOVING, REARRANGING, move, slices, take_slices
from onnxfuse.graph.nodes import attribute, operands
from onnxfuse.graph.schemas import first_opset

# A rearranged weight above this size is computed only when it is written.
_LAZY_BYTES = 1 << 16
_PLAIN_KINDS = "fiub"

# numpy and onnxruntime agree on these to the last bit, and numpy needs no session.
_EXACT: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
}


def evaluate(node: ir.Node, facts: Facts) -> list[ir.TensorProtocol] | None:
    """The output tensors, whose shapes must be fixed, or None if they cannot be computed."""
    tensors = [value.const_value for value in operands(node) if value.const_value is not None]
    shapes = [fixed(facts.shape(value)) or () for value in node.outputs]
    dtypes = [facts.dtype(value) or ir.DataType.UNDEFINED for value in node.outputs]
    if any(dtype.bitwidth < 8 for dtype in dtypes):
        return None

    # The node will have lost its inputs by the time a large weight is written.
    cuts = slices(node, facts) if node.op_type == "Slice" else None

    def compute() -> list[Array] | None:
        arrays = [tensor.numpy() for tensor in tensors]
        if cuts is not None:
            return [take_slices(arrays[0], cuts)]
        if node.op_type in MOVING:
            return move(node, arrays, shapes, facts)
        with np.errstate(all="ignore"):
            result = _with_numpy(node, arrays, shapes[0], dtypes[0].numpy())
        return _with_runtime(node, arrays, facts) if result is None else [np.asarray(result)]

    certain = node.op_type in REARRANGING and (node.op_type != "Slice" or cuts is not None)
    if certain and tensors[0].nbytes > _LAZY_BYTES:

        def output(index: int) -> ir.TensorProtocol:
            return ir.Tensor(np.ascontiguousarray((compute() or [])[index]), dtypes[index])

        return [
            ir.LazyTensor(partial(output, index), dtypes[index], ir.Shape(shape))
            for index, shape in enumerate(shapes)
        ]
    try:
        results = compute()
    except (ValueError, IndexError):
        return None
    expected = [(shape, dtype.numpy()) for shape, dtype in zip(shapes, dtypes, strict=True)]
    if results is None or [(result.shape, result.dtype) for result in results] != expected:
        return None
    return [ir.Tensor(np.array(result, order="C")) for result in results]


def _with_numpy(node: ir.Node, arrays: list[Array], shape: tuple[int, ...], dtype: Any) -> Any:
    op = node.op_type
    if op in ("Div", "Mod") and dtype.kind != "f" and np.isin(arrays[1], (0, -1)).any():
        raise ValueError("this integer division can trap")
    if any(each.kind not in _PLAIN_KINDS for each in (dtype, *(array.dtype for array in arrays))):
        return None
    if op in _EXACT:
        return _EXACT[op](*arrays)
    if op == "Div" and dtype.kind == "f":
        return arrays[0] / arrays[1]
    if op == "Cast" and (arrays[0].dtype.kind != "f" or dtype.kind == "f"):
        return arrays[0].astype(dtype)
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return np.full(shape, 0 if fill is None else fill.numpy().item(), dtype)
    return None


def _with_runtime(node: ir.Node, arrays: list[Array], facts: Facts) -> list[Array] | None:
    import onnxruntime as ort

    names = ["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)]
    feed = dict(zip(filter(None, names), arrays, strict=True))
    outputs = [f"o{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    inputs = [
        onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    results = list(map(onnx.helper.make_empty_tensor_value_info, outputs))
    opset = onnx.helper.make_opsetid("", first_opset(node.op_type, facts.opset) or facts.opset)
    model = onnx.helper.make_model(
        onnx.helper.make_graph([proto], "fold", inputs, results),
        opset_imports=[opset],
        ir_version=8,
    )
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return list(session.run(None, feed))
    except Exception:  # onnxruntime's errors share no base class
        return None
