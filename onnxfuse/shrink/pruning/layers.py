"""Products and convolutions alike: each result is a sum over channels, times stored weights."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Array, array_of, dims_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.ops import unhandled_part
from onnxfuse.shrink.integer.channels import is_stored_conv
from onnxfuse.shrink.integer.matrices import Matrix, weight_matrix

_DERIVED = re.compile(r"(/folded|/pruned|_even)_\d+")


def stem_of(weight: str) -> str:
    """The name of the user's weight that this one was computed from."""
    return _DERIVED.sub("", weight)


def stored_like(array: Array, source: ir.Value, build: Builder) -> ir.Value:
    return build.stored(np.ascontiguousarray(array), f"{stem_of(source.name or '')}/pruned")


class Dense(ABC):
    """`axis` holds the channels of its input and of its result."""

    axis: int

    def __init__(self, node: ir.Node, weight: ir.Value, shape: Sequence[int]) -> None:
        self.node, self.weight = node, weight
        # The input's channels, the places of a window, and the result's channels.
        self.channels, self.places, self.results = shape

    @property
    def size(self) -> int:
        return self.channels * self.places * self.results

    @abstractmethod
    def weights(self) -> Array:
        """[channels, places, results]"""

    def bias(self) -> Array | None:
        bias = array_of(operand(self.node, 2))
        return None if bias is None else bias.ravel()

    @abstractmethod
    def applied(self, x: ir.Value, weights: Array, bias: Array | None, build: Builder) -> ir.Value:
        """The same op with other weights, which are laid out as `weights` gives them."""

    @abstractmethod
    def rows(self, x: Array, picked: Array | None = None) -> Array:
        """[positions of the result, channels × places]: what each is a weighted sum of."""

    def result_rows(self, y: Array) -> Array:
        return np.moveaxis(y, self.axis, -1).reshape(-1, y.shape[self.axis])

    def shaped_like(self, rows: Array, y: Array) -> Array:
        """The reverse of `result_rows`."""
        return np.moveaxis(rows.reshape(np.moveaxis(y, self.axis, -1).shape), -1, self.axis)


class _Product(Dense):
    axis = -1

    def __init__(self, node: ir.Node, matrix: Matrix) -> None:
        super().__init__(node, matrix.weight, (matrix.dims[0], 1, matrix.dims[1]))
        self._matrix = matrix

    def weights(self) -> Array:
        return self._matrix.numpy()[:, None]

    def applied(self, x: ir.Value, weights: Array, bias: Array | None, build: Builder) -> ir.Value:
        matrix = stored_like(weights[:, 0], self.weight, build)
        own = None if bias is None else build.stored(bias, "bias")
        if kind(self.node) == "Gemm":
            return build.copy(self.node, [x, matrix, own], transB=None).outputs[0]
        y = build.copy(self.node, [x, matrix]).outputs[0]
        return y if own is None else build.op("Add", y, own)

    def rows(self, x: Array, picked: Array | None = None) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        return rows if picked is None else rows[picked]


class _Convolution(Dense):
    axis = 1

    def __init__(self, node: ir.Node, weight: ir.Value, tensor: ir.TensorProtocol) -> None:
        results, channels, *self._window = dims_of(tensor)
        super().__init__(node, weight, (channels, int(np.prod(self._window)), results))
        self._tensor = tensor

    def weights(self) -> Array:
        return np.moveaxis(self._tensor.numpy().reshape(self.results, self.channels, -1), 0, -1)

    def applied(self, x: ir.Value, weights: Array, bias: Array | None, build: Builder) -> ir.Value:
        kernel = np.moveaxis(weights, -1, 0).reshape(-1, len(weights), *self._window)
        own = None if bias is None else build.stored(bias, "bias")
        return build.copy(self.node, [x, stored_like(kernel, self.weight, build), own]).outputs[0]

    def rows(self, x: Array, picked: Array | None = None) -> Array:
        rank = len(self._window)
        strides, gaps = (attribute(self.node, n, [1] * rank) for n in ("strides", "dilations"))
        spans = [(size - 1) * gap + 1 for size, gap in zip(self._window, gaps, strict=True)]
        pads = self._pads(x.shape[2:], spans, strides)
        padded = np.pad(x, [(0, 0), (0, 0), *pads]) if np.any(pads) else x
        windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
        steps = (slice(None, None, step) for step in (1, 1, *strides, *gaps))
        by_position = np.moveaxis(windows[tuple(steps)], 1, 1 + rank)
        if picked is not None:
            by_position = by_position[np.unravel_index(picked, by_position.shape[: 1 + rank])]
        return np.asarray(by_position.reshape(-1, x.shape[1] * self.places))

    def _pads(self, sizes: Sequence[int], spans: list[int], strides: list[int]) -> Array:
        """[axis, before and after]"""
        mode = attribute(self.node, "auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return np.reshape(attribute(self.node, "pads", [0] * 2 * len(sizes)), (2, -1)).T
        lacking = np.maximum(np.subtract(spans, 1 + (np.array(sizes) - 1) % strides), 0)
        before = (lacking + (mode == "SAME_LOWER")) // 2
        return np.stack([before, lacking - before], axis=1)


def dense_of(node: ir.Node | None) -> Dense | None:
    """Only in float32, and with any bias stored as one number for each result."""
    if node is None or unhandled_part(node):
        return None
    found: Dense
    if kind(node) in ("MatMul", "Gemm") and (matrix := weight_matrix(node)):
        found = _Product(node, matrix)
    elif is_stored_conv(node) and attribute(node, "group", 1) == 1:
        weight = operands(node)[1]
        found = _Convolution(node, weight, tensor_of(weight))  # type: ignore[arg-type]
    else:
        return None
    bias = tensor_of(operand(node, 2))
    is_row = bias is not None and dims_of(bias) in ((found.results,), (1, found.results))
    return found if is_row or operand(node, 2) is None else None
