"""A digest of what a model computes and how, whatever its nodes' names and order."""

from __future__ import annotations

from hashlib import blake2b

import onnx_ir as ir

from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import COMMUTATIVE

# A larger weight is told by its name, which no rewrite gives to other numbers.
_READ_BYTES = 4096


def fingerprint(model: ir.Model) -> bytes:
    functions = {key: _graph(each.graph, {}, {}) for key, each in model.functions.items()}
    interface = [(v.name, v.shape) for v in (*model.graph.inputs, *model.graph.outputs)]
    main = _graph(model.graph, {}, functions)
    return _digest(main, interface, model.opset_imports.get(""), len(model.graph.initializers))


def _digest(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(errors="replace"), digest_size=16).digest()


def _tensor(tensor: ir.TensorProtocol, name: str | None) -> object:
    small = tensor.dtype != ir.DataType.STRING and tensor.nbytes <= _READ_BYTES
    return tensor.dtype, tensor.shape, bytes(tensor.tobytes()) if small else name


def _stored(found: ir.Attr) -> bytes:
    """The attribute as a file holds it, with floats rounded to 32 bits."""
    return bytes(ir.serde.serialize_attribute(found).SerializeToString())


def _graph(
    graph: ir.Graph,
    known: dict[ir.Value | None, bytes],
    functions: dict[ir.OperatorIdentifier, bytes],
    depth: int = 0,
) -> bytes:
    def value_digest(value: ir.Value | None) -> bytes:
        if value not in known:
            tensor = tensor_of(value)
            known[value] = _digest(value and tensor and _tensor(tensor, value.name))
        return known[value]

    def setting(found: ir.Attr) -> object:
        if found.is_ref() or found.type not in (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR):
            return (
                ir.serde.serialize_reference_attribute(found) if found.is_ref() else _stored(found)
            )
        if found.type is ir.AttributeType.TENSOR:
            return _tensor(found.value, None)
        return _graph(found.value, known, functions, depth + 1)

    known.update({value: _digest(depth, index) for index, value in enumerate(graph.inputs)})
    nodes = []
    for node in graph:
        inputs = [value_digest(value) for value in node.inputs]
        settings = [(name, setting(found)) for name, found in sorted(node.attributes.items())]
        ordered = sorted(inputs) if node.op_type in COMMUTATIVE else inputs
        own = _digest(
            node.domain, node.op_type, functions.get(node.op_identifier()), ordered, settings
        )
        known.update({value: own + b"%d" % index for index, value in enumerate(node.outputs)})
        nodes.append(own)
    return _digest(sorted(nodes), [value_digest(value) for value in graph.outputs])
