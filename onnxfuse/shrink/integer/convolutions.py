"""Convolutions in int8, on maps in uint8 whose range is fixed from real inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array, array_of
from onnxfuse.graph.nodes import attribute, kind, label, operand, operands
from onnxfuse.ops import OPS
from onnxfuse.ops.definition import Results, Trait
from onnxfuse.shrink.integer.bridges import result_of, telling_range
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
    """The nodes that apply one weight. They share its integers, and each has its own bias."""

    def __init__(self, nodes: Sequence[ir.Node], maps: Mapping[str, FeatureMap]) -> None:
        first, weight = nodes[0], operands(nodes[0])[1]
        self.nodes, self.weight = nodes, weight
        self.name = f"{weight.name} (in {label(first)})"
        ends = [x for node in nodes for x in (operands(node)[0], result_of(node))]
        self._maps = {x: maps[x.name or ""] for x in ends}
        self.ranges = {
            x: Range.spanning(float(each.low.min()), float(each.high.max()), telling_range(x))
            for x, each in self._maps.items()
        }
        self._stored = Stored(weight.name or "")
        self._groups = attribute(first, "group", 1)
        matrix = self._matrix()
        self.work = matrix.size * sum(self._maps[result_of(node)].positions for node in nodes)
        error = sum(self._error(node, matrix) for node in nodes)
        self.choices = [Choice(INT8, _SAVING * self.work, 3 * matrix.size, error + 1e-12)]

    def _error(self, node: ir.Node, matrix: Array) -> float:
        x, result = operands(node)[0], result_of(node)
        of_input = self.ranges[x].step ** 2 * np.square(matrix).sum(axis=0).mean()
        power = len(matrix) * self._maps[x].power.mean()
        of_weights = np.square(self._steps(matrix)).mean() * power
        # After an activation, the next convolution counts the rounding as that of its input.
        of_result = self.ranges[result].step ** 2 * (result is node.outputs[0])
        total = of_input + _UNCANCELLED * of_weights + of_result
        return float(total / 12 / self._maps[result].power.mean())

    @property
    def _weights(self) -> Array:
        weights = array_of(self.weight)
        assert weights is not None
        return weights

    def _bias(self, node: ir.Node) -> Array:
        bias = array_of(operand(node, 2))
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
        for node in self.nodes:
            room = self.ranges[operands(node)[0]].step * LARGEST_BIAS / 2
            steps = np.maximum(steps, np.abs(self._bias(node)) / room)
        return np.asarray(steps, np.float32)

    def _patches(self, node: ir.Node) -> Array | None:
        kernel = self._weights.shape[2:]
        dilations = list(attribute(node, "dilations", [1] * len(kernel)))
        return self._maps[operands(node)[0]].patches(kernel, dilations)

    @cached_property
    def _encoded(self) -> tuple[Array, Array, dict[ir.Node, Array]]:
        """The integers, their steps, and each bias less the mean error that they cause."""
        matrix, (outputs, channels, *kernel) = self._matrix(), self._weights.shape
        steps, biases = self._steps(matrix), {node: self._bias(node) for node in self.nodes}
        means, rows = {}, []
        for node in self.nodes:
            if (patches := self._patches(node)) is not None:
                means[node] = patches.mean(axis=0).reshape(-1, self._groups, channels)
                rows.append(patches[:: len(self.nodes)].copy())
        correlation = Correlation(np.concatenate(rows)) if rows and self._groups == 1 else None
        integers = rounded_by_column(matrix, steps, correlation)
        for node, mean in means.items():
            errors = (matrix - integers * steps).reshape(len(mean), channels, self._groups, -1)
            biases[node] = biases[node] + np.einsum("pgc,pcgo->go", mean, errors).ravel()
        return np.moveaxis(integers.T.reshape(outputs, *kernel, channels), -1, 1), steps, biases

    def on(
        self, node: ir.Node, x: ir.Value, span: Range, copy: ir.Node, build: Builder
    ) -> ir.Value:
        """One of its nodes, in place of its copy, on an input that is rounded to this range."""
        integers, steps, biases = self._encoded
        sums = integers.reshape(len(integers), -1).sum(axis=1) * steps
        bias = integer_bias(biases[node] + span.shortfall * sums, span.step * steps, build)
        stored = self._stored(integers, "int8", build), self._stored(steps, "scales", build)
        return build.copy(copy, [x, dequantized(*stored, 0, build), bias]).outputs[0]

    def rewritten(self, choice: str, node: ir.Node, build: Builder) -> Results:
        own = next(each for each in self.nodes if each.outputs[0].name == node.outputs[0].name)
        span, result = self.ranges[operands(own)[0]], result_of(own)
        y = self.on(own, span.rounded(operands(node)[0], build), span, node, build)
        return self.ranges[result].rounded(y, build) if result is own.outputs[0] else y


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
    by_weight = defaultdict(list)
    for node in (node for node in nodes if maps.keys() >= {*ends[node]}):
        by_weight[node.inputs[1], attribute(node, "group", 1)].append(node)
    return (Convolution(own, maps) for own in by_weight.values())
