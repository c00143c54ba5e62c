"""int8-dynamic: products of int8 weights and inputs that are quantized at run time.

The nodes are standard ONNX, in the pattern that onnxruntime fuses into DynamicQuantizeMatMul or
MatMulIntegerToFloat.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import replacing
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, lazy
from onnxfuse.graph.nodes import kind, operands, walk
from onnxfuse.ops.definition import Results
from onnxfuse.ops.products import Linear
from onnxfuse.shrink.items import Copies, Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.products import Matrix, weight_matrix
from onnxfuse.shrink.storage import HALF, Storage
from onnxfuse.shrink.switches import Switchboard

INTEGER = "int8 product"
# This mode is for speed, so the budget goes to products first: their gain is 1 for each byte.
_WORTH_OF_STORAGE = 0.05
_HALF_NOISE = 0.01
# An input is smoothed if its largest channel is this many times the median one.
_UNEVEN = 2.0


class _Quantized:
    """A matrix in int8 with a scale for each column."""

    def __init__(self, matrix: Matrix, peaks: Array | None) -> None:
        """`peaks` holds the largest magnitude that was seen in each channel of the input."""
        self.matrix = matrix
        self.smoothing = None if peaks is None else _smoothing(peaks)
        # The integers and their scales in the model that was last written to.
        self._stored: tuple[ir.Value, ir.Value] | None = None

    def _smoothed(self) -> Array:
        weights = self.matrix.numpy()
        return weights if self.smoothing is None else weights / self.smoothing[:, None]

    @cached_property
    def scales(self) -> Array:
        # Without VNNI, x86 adds the products of two neighbouring rows in 16 bits, and saturates.
        # Bounding each pair's sum prevents that, and keeps more precision than 7-bit weights do.
        weights = self._smoothed()
        pairs = weights[:-1:2] + weights[1::2]
        peaks = np.maximum(np.abs(weights).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
        return np.asarray(np.maximum(peaks / 127, 1e-30), np.float32)

    def integers(self) -> Array:
        return np.asarray(np.rint(self._smoothed() / self.scales))

    def product(self, node: ir.Node, build: Builder) -> Results:
        """Products on one input share its quantization, since the builder reuses equal nodes."""
        linear, name = Linear.of(node), self.matrix.weight.name
        x = linear.a
        if self.smoothing is not None:
            x = build.op("Mul", x, build.stored(self.smoothing, "smoothing"))
        x, x_scale, x_zero = build.node("DynamicQuantizeLinear", [x], outputs=3).outputs
        if self._stored is None or self._stored[0].graph is not build.workspace.graph:
            weights = lazy(self.integers, ir.DataType.INT8, self.matrix.dims)
            self._stored = (
                build.stored(weights, f"{name}_int8"),
                build.stored(self.scales, f"{name}_scales"),
            )
        sums = build.cast(build.op("MatMulInteger", x, self._stored[0], x_zero), ir.DataType.FLOAT)
        y = build.op("Mul", sums, build.op("Mul", x_scale, self._stored[1]))
        y = y if linear.bias is None else build.op("Add", y, linear.bias)
        return linear.activated(y, build), y


def _smoothing(peaks: Array) -> Array | None:
    """Factors for the input's channels, which move half of their unevenness into the weights.

    An input has one scale for all its elements, so a few large channels would drown the rest.
    """
    usual = float(np.median(peaks))
    if not (np.isfinite(peaks).all() and 0 < usual * _UNEVEN < peaks.max()):
        return None
    # A channel that was quiet on these inputs may be loud on others, so none is amplified.
    return np.asarray(np.sqrt(usual / np.maximum(peaks, usual)), np.float32)


class IntegerProducts(Mode):
    """Weights that take part in no integer product are stored narrow, as far as the budget goes."""

    # A batch shares one scale, so the error grows on batches larger than those searched.
    spent_share = 0.75

    def __init__(self, wide: Workspace, observer: Observer | None) -> None:
        super().__init__(wide)
        self._storage = Storage(wide, int8=True, worth=_WORTH_OF_STORAGE)
        self.excluded = self._storage.excluded
        stored = {item.name: item for item in self._storage.items}
        products: dict[Matrix, list[ir.Node]] = defaultdict(list)
        for node in walk(wide.graph):
            if (matrix := weight_matrix(node)) and matrix.weight.name in stored:
                products[matrix].append(node)
        peaks = _input_peaks(wide, products, observer) if observer else {}

        self._quantized: dict[Item, _Quantized] = {}
        for matrix, nodes in products.items():
            name, size = matrix.weight.name or "", matrix.tensor.nbytes
            forms: tuple[Form, ...] = (Form(INTEGER, size * len(nodes)),)
            if _is_read_only_by(matrix.weight, nodes):
                del stored[name]
                forms = (Form(HALF, size * _WORTH_OF_STORAGE / 2, _HALF_NOISE), *forms)
            else:
                name = f"{name} (as {'transposed ' * matrix.transposed}matrix)"
            self._quantized[Item(name, forms, tuple(nodes))] = _Quantized(matrix, peaks.get(matrix))
        self._storage.items = list(stored.values())
        self.items = [*self._quantized, *stored.values()]

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        for item in (item for item, form in selection.items() if form.name == INTEGER):
            for node in item.readers:
                driver.edit(copies[node], replacing(self._quantized[item].product), workspace)
        workspace.tidy(reorder=True)
        stored = {item: form for item, form in selection.items() if form.name != INTEGER}
        self._storage.narrow(stored, workspace, copies)

    def wire(self, board: Switchboard) -> None:
        for item, quantized in self._quantized.items():
            for node in item.readers:
                board.switch(node, item, quantized.product)
        self._storage.wire(board, {node for item in self._quantized for node in item.readers})

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        total = sum(len(item.readers) for item in self._quantized)
        done = sum(len(item.readers) for item, form in selection.items() if form.name == INTEGER)
        stored = {item: form for item, form in selection.items() if form.name != INTEGER}
        note = f"{done} of {total} weight products run in integers"
        note += "." if done else ", so the model is smaller but no faster."
        return [note, *(self._storage.notes(stored, result) if stored else ())]


def _is_read_only_by(weight: ir.Value, nodes: Sequence[ir.Node]) -> bool:
    return all(
        node in nodes or (kind(node) == "Transpose" and _is_read_only_by(node.outputs[0], nodes))
        for node in links.readers(weight)
    )


def _input_peaks(
    wide: Workspace, products: dict[Matrix, list[ir.Node]], observer: Observer
) -> dict[Matrix, Array]:
    """The largest magnitude in each channel, over all inputs that a matrix multiplies."""
    names = {m: [operands(node)[0].name or "" for node in nodes] for m, nodes in products.items()}
    widths = {name: matrix.dims[0] for matrix, own in names.items() for name in own}

    def channel_peaks(build: Builder, x: ir.Value) -> ir.Value:
        rows = build.op("Reshape", x, build.const([-1, widths[x.name or ""]]))
        return build.reduce("ReduceMax", build.op("Abs", rows), 0, keep=False)

    seen = observer.largest(wide, widths, channel_peaks)
    return {
        matrix: np.max([seen[name] for name in own], axis=0)
        for matrix, own in names.items()
        if all(name in seen for name in own)
    }
