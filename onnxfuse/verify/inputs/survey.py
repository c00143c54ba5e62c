"""Gathers all that inventing inputs needs to know, so that the graph can be let go."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.verify.comparison import Array, is_float
from onnxfuse.verify.graphs import SMALL_CONSTANT, scalar_constant
from onnxfuse.verify.inputs.geometry import cache_axis, refine_shape, strides, table_sizes
from onnxfuse.verify.inputs.roles import COMPARISONS, Role, find_role
from onnxfuse.verify.interface import Dim, Interface, Port


@dataclass(frozen=True)
class Input:
    port: Port
    role: Role
    shape: tuple[Dim, ...] | None  # as declared, and narrowed by the weights that read it
    cache_axis: int | None
    default: Array | None  # of an overridable initializer that is small enough to feed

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
    thresholds: list[float]  # that conditions of If nodes compare with


def survey_inputs(model: ir.Model, interface: Interface) -> Survey:
    inputs, signals = [], []
    for value in model.graph.inputs:
        if (port := interface.inputs.get(value.name or "")) is None:
            continue
        shape = refine_shape(value, port.shape)
        stored = value.const_value
        small = stored is not None and stored.size <= SMALL_CONSTANT
        default = np.array(stored.numpy()) if stored is not None and small else None
        role = find_role(value, port)
        inputs.append(Input(port, role, shape, cache_axis(value, shape or ()), default))
        dense = port.dtype is not None and (is_float(port.dtype) or port.dtype == np.uint8)
        if dense and port.required and role.kind == "data":
            signals.append(value)
    stride_of = strides(model.graph, signals)
    return Survey(
        inputs,
        max(stride_of.values(), default=1),
        table_sizes(model.graph, stride_of),
        _thresholds(model.graph),
    )


def _thresholds(graph: ir.Graph) -> list[float]:
    pending = [node.inputs[0] for node in graph.all_nodes() if node.op_type == "If"]
    found, seen = [], set()
    while pending:
        value = pending.pop()
        if value is None or (node := value.producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type in COMPARISONS:
            found += [t for t in map(scalar_constant, node.inputs) if t and np.isfinite(t)]
        elif node.op_type in ("Cast", "Not", "And", "Or", "Squeeze", "Reshape", "Identity"):
            pending += node.inputs
    return list(dict.fromkeys(found))
