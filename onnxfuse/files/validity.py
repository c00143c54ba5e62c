"""onnx's full check, which reads no large weight here."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxfuse.files import protos, wire
from onnxfuse.files.serialize import Skeleton
from onnxfuse.files.write import belongs_outside

_COMPLAINTS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def full_check(model: ir.Model) -> str | None:
    """What onnx's checker and its strict shape inference hold against the model, if anything."""
    proto = _without_weights(model)
    nodes = (node for body in protos.bodies([proto.graph]) for node in body.node)
    if not all(node.domain or onnx.defs.has(node.op_type) for node in nodes):
        return None  # It refuses such an op of the input, or prints a warning that we cannot stop.
    try:
        onnx.checker.check_model(proto, full_check=True)
    except _COMPLAINTS as error:
        return " ".join(str(error).split())[:300]
    return None


def relax_interface(model: ir.Model) -> list[str]:
    """Drop the declared sizes that onnx's inference contradicts. Returns the names they were on.

    It takes -1 for a size, and it sees further in a simpler graph than it did in the input.
    """
    interface = dict.fromkeys([*model.graph.inputs, *model.graph.outputs])
    before = {value: value.shape for value in interface}
    for value in (each for each in interface if each.shape is not None):
        value.shape = ir.Shape([None if _is_negative(dim) else dim for dim in value.shape or ()])
    proto = _without_weights(model)
    for output in proto.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_shapes(proto).graph.output
    except _COMPLAINTS:
        inferred = proto.graph.output
    for value, info in zip(model.graph.outputs, inferred, strict=True):
        found = ir.serde.deserialize_type_proto_for_shape(info.type)
        if found is None or value.shape is None:
            continue
        pairs = zip(value.shape, found, strict=False)
        sizes = [
            None if isinstance(a, int) and isinstance(b, int) and a != b else a for a, b in pairs
        ]
        value.shape = ir.Shape(sizes if len(found) == len(value.shape) else [None] * len(found))
    return [value.name or "" for value in interface if str(value.shape) != str(before[value])]


def _is_negative(dim: object) -> bool:
    return isinstance(dim, int) and dim < 0


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    skeleton = Skeleton(model)
    for weight in skeleton.weights:
        if belongs_outside(weight.header, weight.size):
            # The checker looks for no file whose name starts with "#".
            wire.point_at(weight.header, "#weights", 0, weight.size)
        else:
            weight.header.raw_data = weight.tensor.tobytes()
    return skeleton.proto
