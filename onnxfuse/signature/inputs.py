"""What a graph says about each of its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dataflow import SMALL_CONSTANT, sources_of, values_read
from onnxfuse.graph.interface import Dim, Interface, Port
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.run.values import Array
from onnxfuse.signature.cache import cache_axis
from onnxfuse.signature.geometry import refine_shape
from onnxfuse.signature.roles import Role, find_role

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


def read_inputs(graph: ir.Graph, interface: Interface) -> list[Input]:
    inputs, setting_work = [], sources_of(_work_settings(graph))
    for value in graph.inputs:
        if (port := interface.inputs.get(value.name or "")) is None:
            continue
        shape = refine_shape(value, port.shape)
        stored = value.const_value
        small = stored is not None and stored.size <= SMALL_CONSTANT
        default = np.array(stored.numpy()) if stored is not None and small else None
        role = find_role(value, port)
        cached = cache_axis(value, shape or ())
        inputs.append(Input(port, role, shape, cached, default, value in setting_work))
    return inputs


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
