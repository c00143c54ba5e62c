"""Carries what onnx_ir drops or rejects from load to save, out of the optimizer's way."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxfuse.files import protos, stand_ins
from onnxfuse.files.structure import function_id
from onnxfuse.files.weights import WeightFiles

# In the main graph's `meta`, which a clone keeps and a file does not.
META_KEY = "onnxfuse.carried"


@dataclass
class Carried:
    """The parts of a model that have no place in its graph."""

    rest: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    opsets: dict[str, int] = field(default_factory=dict)  # those that hidden parts may need
    # Values that the carried parts name. Listing them in the interface keeps them as they are.
    added_inputs: list[str] = field(default_factory=list)
    added_outputs: list[str] = field(default_factory=list)
    trained_values: set[str] = field(default_factory=set)


def take_out(model: onnx.ModelProto, weights: WeightFiles) -> Carried:
    """Leaves in `model` only what onnx_ir holds faithfully, and returns the rest."""
    carried = Carried()
    carried.rest.MergeFromString(_unknown_fields(model))
    carried.rest.graph.MergeFromString(_unknown_fields(model.graph))
    bodies = protos.bodies([model.graph, *model.functions])
    if _functions_are_entangled(model, bodies):
        weights.bring_all_inline(protos.tensors(model.functions))
        carried.rest.functions.extend(model.functions)
        del model.functions[:]
        bodies = protos.bodies([model.graph])
    _take_named_values(model, bodies, carried, weights)

    has_stand_ins = False
    for body in bodies:
        has_stand_ins |= _put_stand_ins(body, weights)
    if has_stand_ins or carried.rest.functions or carried.rest.training_info:
        carried.opsets = {opset.domain: opset.version for opset in model.opset_import}
    if has_stand_ins:
        for imports in [model.opset_import, *(f.opset_import for f in model.functions)]:
            imports.add(domain=stand_ins.DOMAIN, version=1)
    return carried


def put_back(model: ir.Model, proto: onnx.ModelProto) -> None:
    """Undoes `take_out` on `proto`, which was serialized from `model`."""
    carried: Carried | None = model.graph.meta.get(META_KEY)
    if carried is None:
        return
    graph = proto.graph
    present = {value.name for value in [*graph.input, *graph.output]}
    protos.remove_named(graph.input, set(carried.added_inputs))
    protos.remove_named(graph.output, set(carried.added_outputs))

    rest = onnx.ModelProto()
    rest.CopyFrom(carried.rest)
    # What names a value that the caller has cut from the model can no longer be used.
    if not carried.trained_values <= present:
        del rest.training_info[:]
    gone = set(carried.added_outputs) - present
    for index in reversed(range(len(rest.graph.quantization_annotation))):
        if gone.intersection(_annotated(rest.graph.quantization_annotation[index])):
            del rest.graph.quantization_annotation[index]
    proto.MergeFrom(rest)
    for domain, version in carried.opsets.items():
        if domain not in model.opset_imports:
            proto.opset_import.add(domain=domain, version=version)


def _unknown_fields(message: onnx.ModelProto | onnx.GraphProto) -> bytes:
    """The fields of `message` that come from a newer version of ONNX."""
    if not stand_ins.has_unknown_fields(message):
        return b""
    copy = type(message)()
    copy.MergeFromString(message.SerializeToString())
    for descriptor, _ in message.ListFields():
        copy.ClearField(descriptor.name)
    return bytes(copy.SerializeToString())


def _functions_are_entangled(model: onnx.ModelProto, bodies: list[protos.Body]) -> bool:
    """Whether a function cannot be read, or may be called from where the optimizer cannot see."""
    if not model.functions:
        return False
    defaults = [default for function in model.functions for default in function.attribute_proto]
    if model.training_info or not all(map(stand_ins.is_supported, defaults)):
        return True
    # onnx-ir's walks fail on a graph that is passed by reference.
    settings = (each for body in bodies for node in body.node for each in node.attribute)
    if any(each.ref_attr_name and each.type in (each.GRAPH, each.GRAPHS) for each in settings):
        return True
    functions = set(map(function_id, model.functions))
    return any(
        (node.domain, node.op_type, node.overload) in functions and stand_ins.needs_stand_in(node)
        for body in bodies
        for node in body.node
    )


def _put_stand_ins(body: protos.Body, weights: WeightFiles) -> bool:
    """Returns whether any node now stands in for something."""
    hidden = [node for node in body.node if stand_ins.needs_stand_in(node)]
    for node in hidden:
        stand_ins.hide_node(node, weights)
    for info in body.value_info:
        stand_ins.hide_type(info)
    if isinstance(body, onnx.FunctionProto):
        return bool(hidden)
    for info in [*body.input, *body.output]:
        stand_ins.hide_type(info)
    if body.sparse_initializer:
        hidden += _replace_sparse_initializers(body, weights)
    return bool(hidden)


def _replace_sparse_initializers(
    graph: onnx.GraphProto, weights: WeightFiles
) -> list[onnx.NodeProto]:
    described = {info.name for info in graph.value_info}
    nodes = []
    for tensor in graph.sparse_initializer:
        nodes.append(stand_ins.sparse_initializer_node(tensor, weights))
        if (name := tensor.values.name) not in described:
            dtype, dims = tensor.values.data_type, list(tensor.dims)
            graph.value_info.append(onnx.helper.make_tensor_value_info(name, dtype, dims))
    del graph.sparse_initializer[:]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    return nodes


def _take_named_values(
    model: onnx.ModelProto, bodies: list[protos.Body], carried: Carried, weights: WeightFiles
) -> None:
    """Takes out the parts that refer to values of the main graph by name, and pins those values."""
    graph, rest = model.graph, carried.rest
    inputs = {info.name for info in graph.input}
    for index in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[index].values.name in inputs:
            rest.graph.sparse_initializer.insert(0, graph.sparse_initializer.pop(index))

    annotated = {
        name
        for body in bodies
        if isinstance(body, onnx.GraphProto)
        for annotation in body.quantization_annotation
        for name in _annotated(annotation)
    }
    trained = _names_in_training(model)
    weights.bring_all_inline(protos.tensors(protos.training_graphs(model)))
    rest.graph.quantization_annotation.extend(graph.quantization_annotation)
    rest.training_info.extend(model.training_info)
    del graph.quantization_annotation[:], model.training_info[:]
    if not annotated and not trained:
        return

    infos = {name: onnx.ValueInfoProto(name=name) for node in graph.node for name in node.output}
    infos.update((info.name, info) for info in graph.value_info if info.name in infos)
    for sparse in graph.sparse_initializer:
        infos[sparse.values.name] = onnx.ValueInfoProto(name=sparse.values.name)
    for tensor in graph.initializer:
        info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
        infos[tensor.name] = info
        # Training changes a weight, so the optimizer must not take it for a constant.
        if tensor.name in trained and tensor.name not in inputs:
            carried.added_inputs.append(tensor.name)
            graph.input.append(info)
    infos.update((info.name, info) for info in graph.input)
    infos.pop("", None)
    carried.trained_values = trained & infos.keys()
    outputs = {info.name for info in graph.output}
    carried.added_outputs = sorted(((annotated | trained) & infos.keys()) - outputs)
    graph.output.extend(infos[name] for name in carried.added_outputs)


def _annotated(annotation: onnx.TensorAnnotation) -> list[str]:
    parameters = [entry.value for entry in annotation.quant_parameter_tensor_names]
    return [annotation.tensor_name, *parameters]


def _names_in_training(model: onnx.ModelProto) -> set[str]:
    names: set[str] = set()
    for body in protos.bodies(protos.training_graphs(model)):
        names.update(name for node in body.node for name in node.input)
        names.update(info.name for info in body.output if not isinstance(info, str))
    for info in model.training_info:
        for binding in [*info.initialization_binding, *info.update_binding]:
            names.update((binding.key, binding.value))
    return names
