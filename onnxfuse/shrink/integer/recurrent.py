"""LSTMs on onnxruntime's integer kernel, which rounds the input and each state as it runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array, dims_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, label, operand, operands, walk
from onnxfuse.ops import OPS
from onnxfuse.ops.definition import Results
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.integer.columns import OneScale
from onnxfuse.shrink.integer.encoding import FEW_ROWS
from onnxfuse.shrink.integer.layer import Choice, Layer
from onnxfuse.shrink.integer.matrices import Matrix
from onnxfuse.shrink.integer.samples import Sample, sample_inputs
from onnxfuse.shrink.integer.siblings import Siblings
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.shrink.observe import Observer

KERNEL, INT8 = "ms.DynamicQuantizeLSTM", "int8 LSTM"
_SAVING, _USUAL_STEPS = 0.6, 32
# With fewer cells, rounding the state at each step takes longer than the product saves.
_FEWEST_CELLS = 64


class _Gates(Matrix):
    """The gates of both directions side by side."""

    @property
    def dims(self) -> tuple[int, ...]:
        *gates, height = dims_of(self.tensor)
        return height, math.prod(gates)

    def numpy(self) -> Array:
        return self.tensor.numpy().reshape(self.dims[::-1]).T


class Recurrent(Layer):
    def __init__(self, nodes: Sequence[ir.Node], sample: Sample | None) -> None:
        self.nodes, self.weight = nodes, operands(nodes[0])[1]
        self.name = f"{self.weight.name} (in {label(nodes[0])})"
        of_input, of_state = (_Gates(each, True) for each in self.weights)
        self._parts = {
            of_input: Siblings([of_input], sample, OneScale),
            of_state: Siblings([of_state], None, OneScale),
        }
        self._input = self._parts[of_input]
        size = sum(each.tensor.size for each in self._parts)
        self.work = (
            size * len(nodes) * max(sample.rows_per_run if sample else _USUAL_STEPS, FEW_ROWS)
        )
        error = sum(own.error(matrix, OneScale) for matrix, own in self._parts.items())
        self.choices = [Choice(INT8, _SAVING * self.work, 3 * size, error)]

    @property
    def weights(self) -> Sequence[ir.Value]:
        return operands(self.nodes[0])[1:3]

    def rewritten(self, choice: str, node: ir.Node, build: Builder) -> Results:
        x, tables, grids = operands(node)[0], [], []
        if (divisors := self._input.divisors) is not None:
            x = build.op("Mul", x, self._input.stored(1 / divisors, "factors", build))
        for matrix, own in self._parts.items():
            encoded, directions = own.encoded(matrix, OneScale), dims_of(matrix.tensor)[0]
            integers = encoded.integers.reshape(encoded.height, directions, -1).swapaxes(0, 1)
            steps = encoded.steps.reshape(directions, -1)
            tables.append(encoded.stored(integers, "int8", build))
            zeros = encoded.stored(np.zeros(steps.shape, np.int8), "zero_points", build)
            grids += [encoded.stored(steps, "scales", build), zeros]
        inputs = [x, *tables, *(operand(node, index) for index in range(3, 8)), *grids]
        settings = [each for name, each in node.attributes.items() if name != "layout"]
        return build.node(KERNEL, inputs, settings, 3).outputs


def has_kernel(target: Target) -> bool:
    return target.runs(KERNEL, ir.DataType.FLOAT)


def obstacle(node: ir.Node, target: Target) -> str | None:
    """Why a recurrent layer stays in float whatever the budget."""
    if kind(node) != "LSTM":
        return f"onnxruntime has no integer kernel for {node.op_type}"
    if node.attributes.keys() - OPS[KERNEL].attributes - {"layout"} or attribute(node, "layout"):
        return "the integer kernel takes its input by step, and no newer setting"
    if attribute(node, "hidden_size", 0) < _FEWEST_CELLS:
        return f"with fewer than {_FEWEST_CELLS} cells, the integer kernel is no faster"
    return target.obstacle(KERNEL, ir.DataType.FLOAT)


def recurrent_nodes(wide: Workspace) -> list[ir.Node]:
    return [n for n in walk(wide.graph) if kind(n) in ("LSTM", "GRU", "RNN") and not is_kept(n)]


def find_recurrent(
    wide: Workspace, states: Container[str | None], observer: Observer | None
) -> Iterator[Recurrent]:
    """The LSTMs whose weights for the state have one of these names."""
    by_weights = defaultdict(list)
    for node in (each for each in recurrent_nodes(wide) if not obstacle(each, wide.target)):
        of_input, of_state = operands(node)[1:3]
        tensor = tensor_of(of_input)
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or of_state.name not in states:
            continue
        if np.isfinite(tensor.numpy()).all():
            by_weights[of_input, of_state].append(node)
    widths = {
        operands(node)[0].name or "": _Gates(weight, True).dims[0]
        for (weight, _), nodes in by_weights.items()
        for node in nodes
    }
    samples = sample_inputs(wide, widths, observer) if observer and widths else {}
    for nodes in by_weights.values():
        names = (operands(node)[0].name or "" for node in nodes)
        seen = [samples[name] for name in names if name in samples]
        yield Recurrent(nodes, Sample.joined(seen) if seen else None)
