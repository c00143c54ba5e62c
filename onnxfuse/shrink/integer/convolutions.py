"""Convolutions in int8, on maps in uint8 whose range is fixed from real inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, array_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.ops import OPS
from onnxfuse.ops.definition import Results, Trait
from onnxfuse.shrink.integer.encoding import Stored
from onnxfuse.shrink.integer.feature_maps import FeatureMap, watch_maps
from onnxfuse.shrink.integer.layer import Choice, Layer
from onnxfuse.shrink.integer.qdq import LARGEST_BIAS, Range, dequantized, integer_bias
from onnxfuse.shrink.integer.rounding import Correlation, column_steps, rounded_by_column
from onnxfuse.shrink.observe import Observer

INT8 = "int8 calibrated"
_SAVING = 0.55
# About what is left of the weights' squared error once they are rounded to cancel it.
_UNCANCELLED = 0.4


class Convolution(Layer):
    def __init__(self, node: ir.Node, maps: Mapping[str, FeatureMap]) -> None:
        self.nodes, self.weight = [node], operands(node)[1]
        self.name = f"{self.weight.name} (in {node.name or node.outputs[0].name})"
        self.input, self.result = operands(node)[0], result_of(node)
        self._map, after = maps[self.input.name or ""], maps[self.result.name or ""]
        self.input_range = Range.of(self._map.low, self._map.high)
        self.result_range = Range.of(after.low, after.high)
        self._stored = Stored(self.weight.name or "")
        self._groups = attribute(node, "group", 1)
        matrix = self._matrix()
        self.work = matrix.size * after.positions
        of_input = self.input_range.step**2 * np.square(matrix).sum(axis=0).mean()
        of_weights = np.square(self._steps(matrix)).mean() * len(matrix) * self._map.power.mean()
        # After an activation, the next convolution counts the rounding as that of its input.
        of_result = self.result_range.step**2 * (self.result is node.outputs[0])
        error = (of_input + _UNCANCELLED * of_weights + of_result) / 12 / after.power.mean()
        self.choices = [Choice(INT8, _SAVING * self.work, 3 * matrix.size, float(error) + 1e-12)]

    @property
    def _weights(self) -> Array:
        weights = array_of(self.weight)
        assert weights is not None
        return weights

    @property
    def _bias(self) -> Array:
        bias = array_of(operand(self.nodes[0], 2))
        return np.zeros(len(self._weights), np.float32) if bias is None else bias

    def _matrix(self) -> Array:
        """By place in the kernel and then by channel, which is how the kernels pair its rows."""
        weights = np.moveaxis(self._weights, 1, -1)
        return np.ascontiguousarray(weights.reshape(len(weights), -1).T)

    def _steps(self, matrix: Array) -> Array:
        steps, channels = column_steps(matrix), self._weights.shape[1]
        if channels % 2 and (channels > 1 or self._groups == 1):
            # Runtimes pair an odd number of channels in different ways, so any two must fit.
            steps = np.maximum(np.abs(matrix).max(axis=0) / 63, 1e-30)
        for_bias = np.abs(self._bias) / (self.input_range.step * LARGEST_BIAS / 2)
        return np.asarray(np.maximum(steps, for_bias), np.float32)

    @cached_property
    def _encoded(self) -> tuple[Array, Array, Array]:
        """The integers, their steps, and the bias less the mean error that they cause."""
        matrix, (outputs, channels, *kernel) = self._matrix(), self._weights.shape
        steps, bias = self._steps(matrix), self._bias
        dilations = list(attribute(self.nodes[0], "dilations", [1] * len(kernel)))
        patches = self._map.patches(tuple(kernel), dilations)
        is_dense = patches is not None and self._groups == 1
        integers = rounded_by_column(matrix, steps, Correlation(patches) if is_dense else None)  # type: ignore[arg-type]
        if patches is not None:
            means = patches.mean(axis=0).reshape(-1, self._groups, channels)
            errors = (matrix - integers * steps).reshape(len(means), channels, self._groups, -1)
            bias = bias + np.einsum("pgc,pcgo->go", means, errors).ravel()
        return np.moveaxis(integers.T.reshape(outputs, *kernel, channels), -1, 1), steps, bias

    def on(self, x: ir.Value, span: Range, node: ir.Node, build: Builder) -> ir.Value:
        """A copy of its node, on an input that is rounded to this range."""
        integers, steps, bias = self._encoded
        stored = self._stored(integers, "int8", build), self._stored(steps, "scales", build)
        inputs = [x, dequantized(*stored, 0, build), integer_bias(bias, span.step * steps, build)]
        return build.copy(node, inputs).outputs[0]

    def rewritten(self, choice: str, node: ir.Node, build: Builder) -> Results:
        x = self.input_range.rounded(operands(node)[0], build)
        y = self.on(x, self.input_range, node, build)
        is_activated = self.result is not self.nodes[0].outputs[0]
        return y if is_activated else self.result_range.rounded(y, build)


def result_of(node: ir.Node) -> ir.Value:
    """Its output after a Relu or a Clip, which the range of uint8 then stands in for."""
    reader = links.only_reader(node.outputs[0])
    if reader is None or reader.graph is not node.graph or kind(reader) not in ("Relu", "Clip"):
        return node.outputs[0]
    is_fixed = all(tensor_of(bound) is not None for bound in operands(reader)[1:])
    return reader.outputs[0] if is_fixed else node.outputs[0]


def heads(graph: ir.Graph) -> set[ir.Node]:
    """The convolutions that no other weights follow, so that their error is the output's."""
    followed: set[ir.Value] = set()
    found = set()
    for node in reversed(graph):
        is_followed = not followed.isdisjoint(node.outputs)
        if kind(node) == "Conv" and not is_followed:
            found.add(node)
        traits = OPS[kind(node)].traits if kind(node) in OPS else Trait(0)
        if is_followed or "Conv" in node.op_type or Trait.PRODUCT in traits:
            followed.update(operands(node))
    return found


def find_convolutions(
    wide: Workspace, nodes: list[ir.Node], observer: Observer
) -> Iterator[Convolution]:
    ends = {node: (operands(node)[0].name or "", result_of(node).name or "") for node in nodes}
    ranks = {name: len(wide.facts.shape(n.inputs[1]) or ()) for n in nodes for name in ends[n]}
    maps = watch_maps(wide, ranks, {first for first, _ in ends.values()}, observer)
    return (Convolution(node, maps) for node in nodes if maps.keys() >= {*ends[node]})
