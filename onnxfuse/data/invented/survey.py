"""Gathers all that inventing inputs needs to know, so that the graph can be let go."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.data.invented.landmarks import Landmarks, find_landmarks
from onnxfuse.graph.dataflow import stored_tensors
from onnxfuse.run.values import is_float
from onnxfuse.signature.geometry import strides, table_sizes
from onnxfuse.signature.inputs import Input


@dataclass(frozen=True)
class Survey:
    inputs: list[Input]
    stride: int  # how far convolutions shrink an image or a signal
    table_sizes: list[int]
    landmarks: Landmarks
    weight_bytes: int


def survey_inputs(model: ir.Model, inputs: list[Input]) -> Survey:
    signals = {each.name for each in inputs if _is_signal(each)}
    stride_of = strides(model.graph, [v for v in model.graph.inputs if v.name in signals])
    return Survey(
        inputs,
        max(stride_of.values(), default=1),
        table_sizes(model.graph, stride_of),
        find_landmarks(model.graph),
        sum(tensor.nbytes for tensor in stored_tensors(model.graph)),
    )


def _is_signal(item: Input) -> bool:
    dtype = item.port.dtype
    is_dense = dtype is not None and (is_float(dtype) or dtype == np.uint8)
    return is_dense and item.port.required and item.role.kind == "data"
