"""Turns an onnx_ir model into a ModelProto that has placeholders for its large weights.

onnx_ir's own serializer reads every weight into the proto, renames tensors as it goes, and
repeats their metadata. It is used here only for the parts that hold neither tensors nor graphs.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, MutableSequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxfuse.files import carried, stand_ins
from onnxfuse.files.names import ValueNames, borrowed, reads_names, rename_equal_nodes
from onnxfuse.files.protos import Body
from onnxfuse.files.tensors import LARGE_BYTES, stored_size

_Kind = ir.AttributeType
_ANNOTATION_KEY = "quant_parameter_tensor_names"  # where onnx_ir keeps it in a value's `meta`


@dataclass(frozen=True)
class Weight:
    """A large tensor, and the TensorProto that waits for its data."""

    tensor: ir.TensorProtocol
    size: int
    header: onnx.TensorProto


class Skeleton:
    """`proto` is the model, but the raw data of each of `weights` is a placeholder."""

    def __init__(self, model: ir.Model) -> None:
        self.proto = onnx.ModelProto()
        self.weights: list[Weight] = []
        # Random, so that no model holds it. It never reaches a file.
        self.placeholder_prefix = os.urandom(16)
        self._ir_version = model.ir_version
        self._names = ValueNames()
        self._model(model)

    def _model(self, model: ir.Model) -> None:
        proto = self.proto
        fields = "ir_version", "producer_name", "producer_version", "domain", "model_version"
        _copy(proto, model, *fields)
        _copy_notes(proto, model)
        _copy_opsets(proto.opset_import, model.opset_imports)
        proto.configuration.extend(
            map(serde.serialize_model_configuration, model.device_configurations)
        )
        self._graph(proto.graph, model.graph, fixed_interface=True)
        for function in model.functions.values():
            self._function(proto.functions.add(), function)
        carried.put_back(model, proto)

    def _graph(self, proto: onnx.GraphProto, graph: ir.Graph, *, fixed_interface: bool) -> None:
        proto.name = graph.name or "graph"  # the checker wants one
        _copy_notes(proto, graph)
        with self._names.scope(graph, fixed_interface=fixed_interface):
            for value in graph.inputs:
                self._value(proto.input.add(), value)
            for value in graph.initializers.values():
                self._initializer(proto, value)
            self._nodes(proto, graph, describe_values=True)
            for value in graph.outputs:
                self._value(proto.output.add(), value)
            self._annotations(proto, graph)
        # Older onnxruntimes pass no outer types into the subgraphs of contrib ops.
        for value in borrowed(graph) if fixed_interface else ():
            name, tensor = self._names[value], value.const_value
            if tensor is not None and not value.is_graph_input():
                dims = tensor.shape.numpy()
                proto.value_info.append(
                    onnx.helper.make_tensor_value_info(name, tensor.dtype, dims)
                )
            elif value.type is not None:
                self._value(proto.value_info.add(), value)

    def _function(self, proto: onnx.FunctionProto, function: ir.Function) -> None:
        _copy(proto, function, "name", "domain", "overload")
        _copy_notes(proto, function)
        _copy_opsets(proto.opset_import, function.opset_imports)
        describe_values = self._ir_version >= 10
        with self._names.scope(function.graph, fixed_interface=False):
            proto.input.extend(self._names[value] for value in function.inputs)
            proto.output.extend(self._names[value] for value in function.outputs)
            for attribute in function.attributes.values():
                if attribute.value is None:
                    proto.attribute.append(attribute.name)
                else:
                    self._attribute(proto.attribute_proto.add(), attribute, fixed_interface=False)
            # A function has no initializers.
            for value in function.graph.initializers.values():
                assert value.const_value is not None
                node = proto.node.add(op_type="Constant", output=[self._names[value]])
                held = node.attribute.add(name="value", type=onnx.AttributeProto.TENSOR)
                self._tensor(held.t, value.const_value, value.name)
            if describe_values:
                self._describe(proto, function.inputs)
            self._nodes(proto, function.graph, describe_values=describe_values)

    def _initializer(self, graph: onnx.GraphProto, value: ir.Value) -> None:
        tensor, name = value.const_value, self._names[value]
        assert tensor is not None, f"initializer {name!r} has no data"
        self._tensor(graph.initializer.add(), tensor, name)
        if value.is_graph_input():
            return
        if self._ir_version < 4:
            dims = tensor.shape.numpy()
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.dtype, dims))
        elif value.doc_string or value.metadata_props:
            self._describe(graph, [value])

    def _nodes(self, body: Body, graph: ir.Graph, *, describe_values: bool) -> None:
        for node in graph:
            self._node(body.node.add(), node)
            described = node.outputs if describe_values else ()
            if stand_ins.is_sparse_initializer(node) and isinstance(body, onnx.GraphProto):
                body.sparse_initializer.append(body.node.pop().attribute[0].sparse_tensor)
                body.sparse_initializer[-1].values.name = self._names[node.outputs[0]]
                # A dense type was for the optimizer only: ONNX's own inference would reject it.
                described = [out for out in described if isinstance(out.type, ir.SparseTensorType)]
            self._describe(body, described)
        rename_equal_nodes(body.node)

    def _node(self, proto: onnx.NodeProto, node: ir.Node) -> None:
        names = self._names
        proto.input.extend([names[value] for value in node.inputs])
        proto.output.extend([names[value] for value in node.outputs])
        _copy(proto, node, "op_type", "name", "domain", "overload")
        _copy_notes(proto, node)
        for attribute in node.attributes.values():
            self._attribute(proto.attribute.add(), attribute, fixed_interface=reads_names(node))
        for configuration in node.device_configurations:
            proto.device_configurations.append(
                serde.serialize_node_device_configuration(configuration)
            )
        if node.domain == stand_ins.DOMAIN:
            stand_ins.restore_node(proto)

    def _attribute(
        self, proto: onnx.AttributeProto, attribute: ir.Attr, *, fixed_interface: bool
    ) -> None:
        kind, value = attribute.type, attribute.value
        if attribute.is_ref():
            serde.serialize_reference_attribute_into(proto, attribute)
            return
        if kind == _Kind.TENSOR:
            self._tensor(proto.t, value, value.name)
        elif kind == _Kind.TENSORS:
            for tensor in value:
                self._tensor(proto.tensors.add(), tensor, tensor.name)
        elif kind == _Kind.GRAPH:
            self._graph(proto.g, value, fixed_interface=fixed_interface)
        elif kind == _Kind.GRAPHS:
            for graph in value:
                self._graph(proto.graphs.add(), graph, fixed_interface=fixed_interface)
        else:
            serde.serialize_attribute_into(proto, attribute)
            return
        _copy(proto, attribute, "name", "doc_string")
        proto.type = kind.value  # type: ignore[assignment]

    def _tensor(self, proto: onnx.TensorProto, tensor: ir.TensorProtocol, name: str | None) -> None:
        size = 0 if tensor.dtype == ir.DataType.STRING else stored_size(tensor)
        if isinstance(tensor, serde.TensorProtoTensor) and (
            size < LARGE_BYTES or _is_coded(tensor)
        ):
            proto.CopyFrom(tensor.raw)
            for field in "name", "doc_string", "metadata_props":
                proto.ClearField(field)
        else:
            proto.data_type = tensor.dtype.value
            proto.dims.extend(tensor.shape.numpy())
            if tensor.dtype == ir.DataType.STRING:
                proto.string_data.extend(map(bytes, tensor.numpy().flat))
            elif size < LARGE_BYTES:
                proto.raw_data = tensor.tobytes()
            else:
                proto.raw_data = self.placeholder_prefix + len(self.weights).to_bytes(8)
                self.weights.append(Weight(tensor, size, proto))
        if name:
            proto.name = name
        _copy_notes(proto, tensor)

    def _describe(self, body: Body, values: Iterable[ir.Value]) -> None:
        for value in values:
            if value.type is not None and value.name and not value.is_graph_output():
                self._value(body.value_info.add(), value)

    def _value(self, proto: onnx.ValueInfoProto, value: ir.Value) -> None:
        proto.name = self._names[value]
        _copy_notes(proto, value)
        if value.type is not None:
            serde.serialize_type_into(proto.type, value.type)
        elif value.shape is not None:
            proto.type.tensor_type.SetInParent()
        if value.shape is not None and (value.type is None or value.dtype is not None):
            serde.serialize_shape_into(proto.type, value.shape)
        if value.dtype is None:
            stand_ins.restore_type(proto.type)

    def _annotations(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        """A subgraph's quantization annotations. Those of the main graph are carried whole."""
        if carried.META_KEY in graph.meta:
            return
        outputs = (value for node in graph for value in node.outputs)
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]):
            parameters = value.meta.get(_ANNOTATION_KEY)
            if parameters and all(map(self._names.is_visible, parameters.values())):
                annotation = proto.quantization_annotation.add(tensor_name=self._names[value])
                for key, name in parameters.items():
                    annotation.quant_parameter_tensor_names.add(key=key, value=name)


def _is_coded(tensor: serde.TensorProtoTensor) -> bool:
    """Whether it is stored as variable-length integers, which raw data could only enlarge."""
    return bool(tensor.raw.int64_data or tensor.raw.uint64_data) or (
        tensor.dtype == ir.DataType.INT32 and bool(tensor.raw.int32_data)
    )


def _copy(proto: Any, source: object, *fields: str) -> None:
    for field in fields:
        if value := getattr(source, field):
            setattr(proto, field, value)


def _copy_notes(proto: Any, source: Any) -> None:
    if source.doc_string:
        proto.doc_string = source.doc_string
    for key, value in source.metadata_props.items():
        proto.metadata_props.add(key=key, value=value)


def _copy_opsets(
    protos: MutableSequence[onnx.OperatorSetIdProto], opsets: Mapping[str, int]
) -> None:
    for domain, version in opsets.items():
        if domain != stand_ins.DOMAIN:
            protos.append(onnx.helper.make_opsetid(domain, version))
