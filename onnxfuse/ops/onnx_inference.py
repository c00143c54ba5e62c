"""onnx's own inference, one node at a time, for the ops that have no symbolic function here."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import MAX_DATA, Fact, Facts, fixed, tensor_of
from onnxfuse.graph.nodes import subgraphs
from onnxfuse.graph.schemas import first_opset, schema_at
from onnxfuse.ops.definition import need

# onnx's sizes are tested against onnxruntime's for these ops.
TRUSTED = frozenset(
    [
        "ArgMax",
        "ArgMin",
        "BatchNormalization",
        "Bernoulli",
        "CastLike",
        "Compress",
        "Constant",
        "ConvInteger",
        "DepthToSpace",
        "DequantizeLinear",
        "Dropout",
        "DynamicQuantizeLinear",
        "EyeLike",
        "GRU",
        "GlobalAveragePool",
        "GlobalLpPool",
        "GlobalMaxPool",
        "GridSample",
        "GroupNormalization",
        "Hardmax",
        "LRN",
        "LSTM",
        "LpNormalization",
        "MeanVarianceNormalization",
        "NonMaxSuppression",
        "NonZero",
        "OneHot",
        "QuantizeLinear",
        "RNN",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "ReverseSequence",
        "RoiAlign",
        "SpaceToDepth",
        "TopK",
    ]
)
# For these, only the batch and the channels are, or nothing but the rank.
_LEADING_TRUSTED = frozenset({"MaxPool", "AveragePool", "LpPool", "ConvTranspose", "QLinearConv"})
DISPUTED = _LEADING_TRUSTED | {"Resize", "Upsample", "STFT", "DFT", "QLinearMatMul"}


def _is_trusted(node: ir.Node, axis: int) -> bool:
    return node.op_type in TRUSTED or (node.op_type in _LEADING_TRUSTED and axis < 2)


def infer_standard(node: ir.Node, facts: Facts, *, trusting: bool = False) -> list[Fact]:
    opset = need(None if node.domain or subgraphs(node) else first_opset(node.op_type, facts.opset))
    schema = need(schema_at(node.op_type, opset))
    dims: dict[str, Dim] = {}
    types, data = {}, {}
    names = ["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)]
    for name, value in zip(names, node.inputs, strict=True):
        if value is None:
            continue
        fact, tensor = facts[value], tensor_of(value)
        dims.update((str(dim), dim) for dim in fact.shape or ())
        sizes = [dim if isinstance(dim, int) else str(dim) for dim in fact.shape or ()]
        shape = None if fact.shape is None else sizes
        types[name] = onnx.helper.make_tensor_type_proto(need(fact.dtype), shape)
        if tensor is not None and tensor.size <= MAX_DATA:
            data[name] = ir.serde.serialize_tensor(tensor)
        elif (numbers := facts.ints(value)) is not None:
            data[name] = onnx.helper.make_tensor(
                name, need(fact.dtype), need(fixed(fact.shape)), numbers
            )
    outputs = [f"o{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return []

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if not (trusting or _is_trusted(node, axis)):
            return facts.symbols.unknown()
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return dims[dim.dim_param] if dim.dim_param in dims else facts.symbols.unknown()

    results = []
    for name in outputs:
        found = inferred.get(name, onnx.TypeProto()).tensor_type
        known = tuple(size(*each) for each in enumerate(found.shape.dim))
        dtype = ir.DataType(found.elem_type) if found.elem_type else None
        ranked = found.HasField("shape") and (trusting or node.op_type in TRUSTED | DISPUTED)
        results.append(Fact(dtype, known if ranked else None))
    return results
