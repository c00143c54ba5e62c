"""Stand-ins for the nodes, initializers and types that onnx_ir cannot hold.

Each is an opaque node or type that has the original inside it, so it can be renamed, moved,
cloned or deleted like any other.
"""

from __future__ import annotations

import base64

import onnx
import onnx_ir as ir
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxfuse.files import protos
from onnxfuse.files.declared import ELEMENT_TYPES
from onnxfuse.files.weights import WeightFiles

DOMAIN = "onnxfuse.carried"

_SPARSE_INITIALIZER = "onnxfuse.SparseInitializer"
_ORIGINAL = "onnxfuse.original"  # the attribute that holds what was taken out of a node
_Attribute = onnx.AttributeProto
_UNSUPPORTED_KINDS = {_Attribute.UNDEFINED, _Attribute.SPARSE_TENSOR, _Attribute.SPARSE_TENSORS}
_KEPT_FIELDS = ("input", "output", "name", "doc_string", "metadata_props", "device_configurations")


def has_unknown_fields(message: Message) -> bool:
    return len(UnknownFieldSet(message)) > 0


def is_supported(attribute: onnx.AttributeProto) -> bool:
    """Whether onnx_ir reads `attribute` and writes it back the same."""
    kind = attribute.type
    if attribute.ref_attr_name or kind in (_Attribute.GRAPH, _Attribute.GRAPHS):
        return True
    if kind in _UNSUPPORTED_KINDS or has_unknown_fields(attribute):
        return False
    if kind in (_Attribute.STRING, _Attribute.STRINGS):
        texts = [attribute.s, *attribute.strings]
        return all(text.decode(errors="ignore").encode() == text for text in texts)
    if kind in (_Attribute.TYPE_PROTO, _Attribute.TYPE_PROTOS):
        return all(map(_is_supported_type, attribute.type_protos or [attribute.tp]))
    return True


def needs_stand_in(node: onnx.NodeProto) -> bool:
    return (
        not all(map(is_supported, node.attribute))
        or has_unknown_fields(node)
        or node.domain == DOMAIN
    )


def hide_node(node: onnx.NodeProto, weights: WeightFiles) -> None:
    """Turns `node` into its stand-in. Its subgraphs stay visible, as they read outer values."""
    original = onnx.NodeProto()
    original.CopyFrom(node)
    for field in _KEPT_FIELDS:
        original.ClearField(field)
    for index in reversed(range(len(node.attribute))):
        is_graph = node.attribute[index].type in (_Attribute.GRAPH, _Attribute.GRAPHS)
        # A reference stays too, so that inlining a function resolves it.
        stays = is_graph or node.attribute[index].ref_attr_name
        del (original if stays else node).attribute[index]
    weights.bring_all_inline(protos.attribute_tensors(original.attribute))
    node.domain = DOMAIN
    node.ClearField("overload")
    node.attribute.add(name=_ORIGINAL, type=_Attribute.STRING, s=_encode(original).encode())


def original_of(stand_in: ir.Node) -> onnx.NodeProto:
    """What `hide_node` took out."""
    original = onnx.NodeProto()
    original.ParseFromString(base64.b64decode(stand_in.attributes[_ORIGINAL].value))
    return original


def restore_node(node: onnx.NodeProto) -> None:
    index = [attribute.name for attribute in node.attribute].index(_ORIGINAL)
    original = base64.b64decode(node.attribute[index].s)
    del node.attribute[index]
    node.ClearField("domain")
    node.MergeFromString(original)


def sparse_initializer_node(tensor: onnx.SparseTensorProto, weights: WeightFiles) -> onnx.NodeProto:
    """A stand-in that is restored as a Constant, and marked as having been an initializer."""
    node = onnx.helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor)
    hide_node(node, weights)
    node.op_type = _SPARSE_INITIALIZER
    return node


def is_sparse_initializer(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type == _SPARSE_INITIALIZER


def _is_supported_type(kind: onnx.TypeProto) -> bool:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    if which in ("tensor_type", "sparse_tensor_type"):
        return getattr(kind, which).elem_type in ELEMENT_TYPES
    return which == "opaque_type" and kind.opaque_type.domain != DOMAIN


def hide_type(info: onnx.ValueInfoProto) -> None:
    """Replaces a type that onnx_ir cannot hold, such as a map, by an opaque one."""
    kind = info.type
    which = kind.WhichOneof("value")
    # Many exporters leave an element type out, for the runtime to infer.
    if which == "tensor_type" and not kind.tensor_type.elem_type:
        kind.tensor_type.ClearField("elem_type")
    elif which and not _is_supported_type(kind):
        stand_in = onnx.TypeProto.Opaque(domain=DOMAIN, name=_encode(kind))
        kind.CopyFrom(onnx.TypeProto(opaque_type=stand_in))


def restore_type(kind: onnx.TypeProto) -> None:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    if which == "opaque_type" and kind.opaque_type.domain == DOMAIN:
        kind.ParseFromString(base64.b64decode(kind.opaque_type.name))


def _encode(message: onnx.NodeProto | onnx.TypeProto) -> str:
    return base64.b64encode(message.SerializeToString()).decode()
