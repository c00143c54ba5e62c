"""Reads a model into onnx_ir, with its large weights left on disk."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnxfuse.errors import InputError
from onnxfuse.files import carried, protos, structure, wire
from onnxfuse.files.opening import OpenedModel, open_source
from onnxfuse.files.tensors import LARGE_BYTES, FileTensor
from onnxfuse.files.weights import is_external
from onnxfuse.files.write import inline_size
from onnxfuse.options import StrPath

_SOURCE_FILES_KEY = "onnxfuse.source_files"


@dataclass(frozen=True)
class LoadedModel:
    """A model, and how it was stored."""

    model: ir.Model
    size: int  # bytes on disk, weights included
    external: bool  # whether it had external data
    label: str  # the path as it was given, or "<model>"


@dataclass(frozen=True)
class SourceFiles:
    """The files that a model was loaded from."""

    path: Path | None = None
    weights: tuple[Path, ...] = ()  # real paths


def source_files(model: ir.Model) -> SourceFiles:
    """Where `model`, or the model that it was cloned from, was loaded from."""
    sources: SourceFiles = model.graph.meta.get(_SOURCE_FILES_KEY, SourceFiles())
    return sources


def load_model(source: StrPath | onnx.ModelProto) -> LoadedModel:
    """Loads and checks a model, and sorts its graphs. A ModelProto is left unchanged."""
    with open_source(source) as opened:
        proto = opened.proto
        _spell_default_domain_one_way(proto)
        structure.check_and_sort(proto)
        if proto.ir_version < 4:
            _unlist_initializers(proto)
        rest = carried.take_out(proto, opened.weights)
        model = _deserialize(opened)
    model.graph.meta[carried.META_KEY] = rest

    files = opened.weights.external
    if opened.file is None:
        assert isinstance(source, onnx.ModelProto)
        return LoadedModel(model, _size_in_memory(source, model), False, opened.label)
    model.graph.meta[_SOURCE_FILES_KEY] = SourceFiles(opened.file.path, tuple(files))
    size = opened.file.size + sum(file.size for file in files.values())
    return LoadedModel(model, size, bool(files), opened.label)


def _spell_default_domain_one_way(proto: onnx.ModelProto) -> None:
    """onnx_ir turns "ai.onnx" into "" in nodes, but not in imports."""
    for imports in [proto.opset_import, *(function.opset_import for function in proto.functions)]:
        for opset in imports:
            if opset.domain == "ai.onnx":
                opset.domain = ""


def _unlist_initializers(proto: onnx.ModelProto) -> None:
    """IR 3 has to list initializers as inputs, but a caller cannot override them."""
    for graph in protos.bodies([proto.graph]):
        assert isinstance(graph, onnx.GraphProto)
        protos.remove_named(graph.input, {tensor.name for tensor in graph.initializer})


def _deserialize(source: OpenedModel) -> ir.Model:
    proto = source.proto
    on_disk = _number_tensors_on_disk(source)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"the model is malformed: {' '.join(str(cause).split())[:200]}") from error
    for root in [model.graph, *(function.graph for function in model.functions.values())]:
        for graph in [root, *root.subgraphs()]:
            _attach_tensors(graph, on_disk)

    # onnx_ir lets an output overwrite the input of the same name, and skips function inputs.
    for info, value in zip(proto.graph.input, model.graph.inputs, strict=True):
        if value.is_graph_output():
            ir.serde.deserialize_value_info_proto(info, value)
    for function_proto, function in zip(proto.functions, model.functions.values(), strict=True):
        infos = {info.name: info for info in function_proto.value_info}
        for value in function.inputs:
            if value.name in infos:
                ir.serde.deserialize_value_info_proto(infos[value.name], value)
    return model


def _number_tensors_on_disk(source: OpenedModel) -> list[FileTensor]:
    """Makes the location of each large external tensor its index in the returned list."""
    on_disk: list[FileTensor] = []
    for function in source.proto.functions:
        defaults = function.attribute_proto
        source.weights.bring_all_inline(protos.attribute_tensors(defaults))
        source.weights.bring_all_inline(protos.tensors(protos.subgraphs(defaults)))
    for tensor in filter(is_external, source.tensors()):
        span = source.weights.span(tensor)
        if span.length < LARGE_BYTES:
            source.weights.bring_inline(tensor)
        else:
            wire.point_at(tensor, str(len(on_disk)), 0, span.length)
            on_disk.append(FileTensor(span, tensor))
    return on_disk


def _attach_tensors(graph: ir.Graph, on_disk: list[FileTensor]) -> None:
    """Swaps onnx_ir's memory-mapped tensors, whose pages stay resident once read, for ours."""

    def ours(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            return on_disk[int(str(tensor.location))]
        return tensor

    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = tensor = ours(value.const_value)
        # A stale value_info must not overrule the tensor itself.
        if not (value.is_graph_input() or value.is_graph_output()):
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for node in graph if on_disk else ():
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                held: object = ours(attribute.value)
            elif attribute.type == ir.AttributeType.TENSORS:
                held = [ours(tensor) for tensor in attribute.value]
            else:
                continue
            node.attributes[name] = ir.Attr(
                name, attribute.type, held, doc_string=attribute.doc_string
            )


def _size_in_memory(proto: onnx.ModelProto, model: ir.Model) -> int:
    try:
        return int(proto.ByteSize())
    except EncodeError:  # past 2 GB
        return inline_size(model)
