"""Gathers all that inventing inputs needs to know, so that the graph can be let go."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.verify.comparison import Array, is_float
from onnxfuse.verify.graphs import SMALL_CONSTANT, sources_of, stored_tensors, values_read
from onnxfuse.verify.inputs.geometry import cache_axis, refine_shape, strides, table_sizes
from onnxfuse.verify.inputs.landmarks import Landmarks, find_landmarks
from onnxfuse.verify.inputs.roles import Role, find_role
from onnxfuse.verify.interface import Dim, Interface, Port

_WORK_SLOTS = {
    **dict.fromkeys(["Expand", "Tile", "Reshape", "TopK", "OneHot", "Pad", "Upsample"], (1,)),
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Resize": (1, 2, 3),
    "Loop": (0, 1),
}


@dataclass(frozen=True)
class Input:
    port: Port
    role: Role
    shape: tuple[Dim, ...] | None  # as declared, and narrowed by the weights that read it
    cache_axis: int | None
    default: Array | None  # of an overridable initializer that is small enough to feed
    sets_work: bool  # a large value may make a run endless, or exhaust the memory

    @property
    def name(self) -> str:
        return self.port.name

    @property
    def is_mask(self) -> bool:
        return self.role.kind in ("mask", "bias")


@dataclass(frozen=True)
class Survey:
    inputs: list[Input]
    stride: int  # how far convolutions shrink an image or a signal
    table_sizes: list[int]
    landmarks: Landmarks
    weight_bytes: int


def survey_inputs(model: ir.Model, interface: Interface) -> Survey:
    inputs, signals = [], []
    setting_work = sources_of(_work_settings(model.graph))
    for value in model.graph.inputs:
        if (port := interface.inputs.get(value.name or "")) is None:
            continue
        shape = refine_shape(value, port.shape)
        stored = value.const_value
        small = stored is not None and stored.size <= SMALL_CONSTANT
        default = np.array(stored.numpy()) if stored is not None and small else None
        role = find_role(value, port)
        cached = cache_axis(value, shape or ())
        inputs.append(Input(port, role, shape, cached, default, value in setting_work))
        dense = port.dtype is not None and (is_float(port.dtype) or port.dtype == np.uint8)
        if dense and port.required and role.kind == "data":
            signals.append(value)
    stride_of = strides(model.graph, signals)
    return Survey(
        inputs,
        max(stride_of.values(), default=1),
        table_sizes(model.graph, stride_of),
        find_landmarks(model.graph),
        sum(tensor.nbytes for tensor in stored_tensors(model.graph)),
    )


def _work_settings(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that say how large a result is, or how long a Loop runs."""
    for node in graph.all_nodes():
        read = [
            node.inputs[slot] for slot in _WORK_SLOTS.get(node.op_type, ()) if operand(node, slot)
        ]
        yield from filter(None, read)
        if node.op_type == "Loop":
            body = attribute(node, "body")
            if not sources_of(body.outputs[:1]).isdisjoint(body.inputs[2:]):
                yield from values_read(node)
            yield body.outputs[0]
