"""int8-dynamic: products of int8 weights and inputs that are quantized at run time.

The nodes are standard ONNX, in the pattern that onnxruntime fuses into DynamicQuantizeMatMul or
MatMulIntegerToFloat.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import Array
from onnxfuse.graph.nodes import attribute, kind, operand, operands, walk
from onnxfuse.shrink.editing import Cursor, Editor, lazy
from onnxfuse.shrink.mode import Form, Item, Mode, Selection
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.products import Matrix, exposed_product, weight_matrix
from onnxfuse.shrink.storage import HALF, Storage
from onnxfuse.shrink.switches import Switchboard

INTEGER = "int8 product"
# This mode is for speed, so the budget goes to products first: their gain is 1 for each byte.
_WORTH_OF_STORAGE = 0.05
_HALF_NOISE = 0.01
# An input is smoothed if its largest channel is this many times the median one.
_UNEVEN = 2.0
_REDUCE_AXES_INPUT_OPSET = 18


class _Quantized:
    """A matrix in int8 with a scale for each column."""

    def __init__(self, matrix: Matrix, peaks: Array | None) -> None:
        """`peaks` holds the largest magnitude that was seen in each channel of the input."""
        self.matrix = matrix
        self.smoothing = None if peaks is None else _smoothing(peaks)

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


def _smoothing(peaks: Array) -> Array | None:
    """Factors for the input's channels, which move half of their unevenness into the weights.

    An input has one scale for all its elements, so a few large channels would drown the rest.
    """
    usual = float(np.median(peaks))
    if not (np.isfinite(peaks).all() and 0 < usual * _UNEVEN < peaks.max()):
        return None
    # A channel that was quiet on these inputs may be loud on others, so none is amplified.
    return np.asarray(np.sqrt(usual / np.maximum(peaks, usual)), np.float32)


class _Writer:
    """Rewrites products in one model, sharing what they have in common."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._weights: dict[_Quantized, tuple[ir.Value, ir.Value]] = {}
        self._inputs: dict[Hashable, Sequence[ir.Value]] = {}

    def rewrite(self, quantized: _Quantized, node: ir.Node) -> None:
        product = exposed_product(node, self._editor)
        at = self._editor.before(product)
        x, x_scale, x_zero = self._input(product, quantized.smoothing, at)
        weights, scales = self._weight(quantized)
        sums = at.cast(at.op("MatMulInteger", x, weights, x_zero), ir.DataType.FLOAT)
        result = at.op("Mul", sums, at.op("Mul", x_scale, scales))
        if (bias := operand(product, 2)) is not None:
            result = at.op("Add", result, bias)
        if activation := attribute(product, "activation"):
            result = at.op(activation, result)
        self._editor.replace_node(product, [result])

    def _input(self, product: ir.Node, smoothing: Array | None, at: Cursor) -> Sequence[ir.Value]:
        x = operands(product)[0]
        key = product.graph, x, None if smoothing is None else smoothing.tobytes()
        if key not in self._inputs:
            if smoothing is not None:
                x = at.op("Mul", x, self._editor.constant(smoothing, "smoothing"))
            self._inputs[key] = at.node("DynamicQuantizeLinear", [x], 3).outputs
        return self._inputs[key]

    def _weight(self, quantized: _Quantized) -> tuple[ir.Value, ir.Value]:
        if quantized not in self._weights:
            name, constant = quantized.matrix.weight.name, self._editor.constant
            stored = lazy(quantized.integers, ir.DataType.INT8, quantized.matrix.dims)
            pair = constant(stored, f"{name}_int8"), constant(quantized.scales, f"{name}_scales")
            self._weights[quantized] = pair
        return self._weights[quantized]


class IntegerProducts(Mode):
    """Weights that take part in no integer product are stored narrow, as far as the budget goes."""

    # A batch shares one scale, so the error grows on batches larger than those searched.
    spent_share = 0.75

    def __init__(self, model: ir.Model, observer: Observer | None) -> None:
        super().__init__(model)
        self._storage = Storage(model, int8=True, worth=_WORTH_OF_STORAGE)
        self.excluded = self._storage.excluded
        stored = {item.name: item for item in self._storage.items}
        products: dict[Matrix, list[ir.Node]] = defaultdict(list)
        for node in walk(model.graph):
            if (matrix := weight_matrix(node, model)) and matrix.weight.name in stored:
                products[matrix].append(node)
        peaks = _input_peaks(model, products, observer) if observer else {}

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

    def build(self, selection: Selection) -> ir.Model:
        editor = Editor(self.model.clone())
        copies = dict(zip(walk(self.model.graph), walk(editor.graph), strict=True))
        chosen = {
            node: self._quantized[item]
            for item, form in selection.items()
            if form.name == INTEGER
            for node in item.readers
        }
        writer = _Writer(editor)
        for node, copy in copies.items():  # in order, since siblings share their quantized input
            if node in chosen:
                writer.rewrite(chosen[node], copy)
        editor.drop_unused_weights()
        stored = {item.name: form.name for item, form in selection.items() if form.name != INTEGER}
        self._storage.apply(stored, editor)
        _drop_uncalled_functions(editor.model)
        return editor.model

    def wire(self, board: Switchboard) -> None:
        writer, switched = _Writer(board.editor), set()
        for item, quantized in self._quantized.items():
            for node in item.readers:
                switched.add(board.copies[node])
                board.switch(board.copies[node], item, partial(writer.rewrite, quantized))
        self._storage.wire(board, switched)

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
    model: ir.Model, products: dict[Matrix, list[ir.Node]], observer: Observer
) -> dict[Matrix, Array]:
    """The largest magnitude in each channel, over all inputs that a matrix multiplies."""
    names = {m: [operands(node)[0].name or "" for node in nodes] for m, nodes in products.items()}
    widths = {name: matrix.dims[0] for matrix, own in names.items() for name in own}

    def channel_peaks(at: Cursor, x: ir.Value) -> ir.Value:
        shape = at.editor.constant(np.array([-1, widths[x.name or ""]], np.int64), "rows")
        rows = at.op("Abs", at.op("Reshape", x, shape))
        if at.editor.opset < _REDUCE_AXES_INPUT_OPSET:
            return at.op("ReduceMax", rows, axes=[0], keepdims=0)
        return at.op(
            "ReduceMax", rows, at.editor.constant(np.zeros(1, np.int64), "axes"), keepdims=0
        )

    seen = observer.largest(model, widths, channel_peaks)
    return {
        matrix: np.max([seen[name] for name in own], axis=0)
        for matrix, own in names.items()
        if all(name in seen for name in own)
    }


def _drop_uncalled_functions(model: ir.Model) -> None:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    called = {node.op_identifier() for graph in graphs for node in walk(graph)}
    for identifier in model.functions.keys() - called:
        del model.functions[identifier]
