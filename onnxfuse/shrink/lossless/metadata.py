"""Drops what only a person who debugs the model reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfuse.graph.nodes import STANDARD_DOMAINS, graphs_in, root_graphs
from onnxfuse.targets.bodies import SIGNATURE
from onnxfuse.targets.shapes import has_own_names


def strip(model: ir.Model) -> int:
    """Drop doc strings, metadata and inner shapes in place, and return the bytes that went.

    The model's own metadata stays, since programs keep labels and sample rates there.
    """
    saved = _drop_doc_string(model)
    for root in root_graphs(model):
        for graph in graphs_in(root):
            saved += sum(map(_drop_notes, _parts(graph)))
    return saved + _drop_shapes(model.graph)


def _drop_shapes(graph: ir.Graph) -> int:
    """onnx infers these again. It cannot after a contrib op, so there they stay."""
    standard = (node for node in graph if node.domain in STANDARD_DOMAINS)
    saved = 0
    for value in (each for node in standard for each in node.outputs):
        is_needed = value.is_graph_output() or has_own_names(value)
        if isinstance(value.type, ir.TensorType) and not is_needed:
            saved += ir.serde.serialize_value(value).ByteSize()
            value.type = value.shape = None
    return saved


def _parts(graph: ir.Graph) -> Iterator[Any]:
    yield graph
    for value in (*graph.inputs, *graph.initializers.values()):
        yield value
        if value.const_value is not None:
            yield value.const_value
    for node in graph:
        yield node
        yield from node.outputs
        for found in node.attributes.values():
            yield found
            if found.type is ir.AttributeType.TENSOR and not found.is_ref():
                yield found.value


def _drop_notes(part: Any) -> int:
    notes = getattr(part, "metadata_props", {})
    size = sum(_size(key) + _size(text) for key, text in notes.items())
    notes.clear()
    return size + _drop_doc_string(part)


def _drop_doc_string(part: Any) -> int:
    text = part.doc_string
    if not text or text == SIGNATURE:
        return 0
    if isinstance(part, ir.serde.TensorProtoTensor):
        part.raw.ClearField("doc_string")  # its property is read-only
    else:
        part.doc_string = None
    return _size(text)


def _size(text: str | bytes) -> int:
    return len(text if isinstance(text, bytes) else text.encode(errors="replace"))
