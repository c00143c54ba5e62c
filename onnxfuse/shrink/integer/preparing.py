"""Brings layers to the one form that has integer kernels: float32, with the weight on the right."""

from __future__ import annotations

from collections.abc import Collection, Container
from contextlib import suppress

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.workspace import SHARED_BYTES, Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import dims_of, lazy, tensor_of
from onnxfuse.graph.nodes import kind, made_by, operands, walk
from onnxfuse.ops import ELEMENTWISE, NORMS, DeclinedError, unhandled_part
from onnxfuse.ops.products import EPILOGUES, Linear
from onnxfuse.rules.simplify import layout, transposes
from onnxfuse.shrink.integer.bridges import MOVING
from onnxfuse.shrink.integer.matrices import PRODUCTS, stored_matrix
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.shrink.readers import is_quantized
from onnxfuse.shrink.storage.mode import MIN_ELEMENTS
from onnxfuse.targets import expand

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_ALL_PRODUCTS = PRODUCTS | {"ms.FusedMatMul"}
# These stay in float32 after a layer, which saves two Casts. The CPU computes them so anyway.
_FOLLOWING = (ELEMENTWISE | NORMS | MOVING | {"Concat", "GlobalAveragePool"}) - {"Cast", "Identity"}


def _is_open(node: ir.Node, wide: Workspace) -> bool:
    is_known = kind(node) == "LSTM" or not unhandled_part(node, wide.facts.opset)
    return is_known and not (is_kept(node) or is_quantized(node))


def _large_weight(value: ir.Value | None) -> ir.Value | None:
    swap = made_by(value, "Transpose")
    value = swap.inputs[0] if swap else value
    tensor = tensor_of(value)
    is_large = tensor is not None and len(tensor.shape) > 1 and tensor.size >= MIN_ELEMENTS
    return value if is_large else None


def widen_layers(wide: Workspace, ops: Container[str]) -> bool:
    """Let the float16 products, and the layers among `ops`, compute in float32."""
    dtype = wide.facts.dtype
    halves = {n for n in walk(wide.graph) if {*map(dtype, n.outputs)} - {None} == {FLOAT16}}
    layers = {node for node in halves if _is_layer(node, ops) and _is_open(node, wide)}
    widener = _Widener(layers)
    for node in list(walk(wide.graph)) if layers else ():
        if not wide.is_alive(node):
            continue
        if kind(node) == "Cast":
            driver.edit(node, widener.without_cast, wide)
        elif node in layers or (node in halves and widener.follows(node) and _is_open(node, wide)):
            driver.edit(node, widener.rewrite, wide)
    wide.tidy(reorder=bool(layers))
    return bool(layers)


def _is_layer(node: ir.Node, ops: Container[str]) -> bool:
    if kind(node) not in _ALL_PRODUCTS and kind(node) not in ops:
        return False
    is_stored_conv = kind(node) == "Conv" and tensor_of(node.inputs[1]) is not None
    return is_stored_conv or any(map(_large_weight, node.inputs[:3]))


class _Widener:
    def __init__(self, layers: Collection[ir.Node]) -> None:
        self._layers = layers
        self._weights = {_large_weight(x) for node in layers for x in node.inputs} - {None}
        # For some values in float16, the same in float32.
        self._constants: dict[ir.Value, ir.Value] = {}
        self._results: dict[ir.Value, ir.Value] = {}

    def follows(self, node: ir.Node) -> bool:
        if kind(node) == "Gather":  # A table that is tied to a product is then stored once.
            return node.inputs[0] in self._weights
        return kind(node) in _FOLLOWING and any(x in self._results for x in node.inputs)

    def without_cast(self, node: ir.Node, build: Builder) -> Replacement:
        """An op without a float16 kernel already stands between two Casts."""
        x, y = operands(node)[0], node.outputs[0]
        if (build.facts.dtype(x), build.facts.dtype(y)) == (FLOAT, FLOAT16) and not tensor_of(x):
            self._results[y] = x
        is_undone = build.facts.dtype(y) == FLOAT and not y.is_graph_output()
        return self._results.get(x) if is_undone else None

    def rewrite(self, node: ir.Node, build: Builder) -> Replacement:
        inputs = [x and self._widened(x, node, build) for x in node.inputs]
        pairs = zip(node.outputs, build.copy(node, inputs).outputs, strict=True)
        results = {old: new for old, new in pairs if links.is_used(old)}
        self._results |= results
        return {old: build.op("Cast", new, to=int(FLOAT16)) for old, new in results.items()}

    def _widened(self, x: ir.Value, reader: ir.Node, build: Builder) -> ir.Value:
        if build.facts.dtype(x) != FLOAT16:
            return x
        if found := self._results.get(x) or self._constants.get(x):
            return found
        tensor, swap = tensor_of(x), made_by(x, "Transpose")
        if swap and _large_weight(x) in self._weights:
            return build.copy(swap, [self._widened(operands(swap)[0], reader, build)]).outputs[0]
        is_weight = reader in self._layers or x in self._weights
        if tensor is None or not (is_weight or tensor.nbytes <= SHARED_BYTES):
            return build.cast(x, FLOAT)
        wide = lazy(tensor.numpy, FLOAT, dims_of(tensor))
        return self._constants.setdefault(x, build.stored(wide, f"{x.name}_fp32"))


def turn_products(wide: Workspace) -> None:
    """Spell each product with a weight as rows times that weight, with no factor or transA."""
    for node in [each for each in walk(wide.graph) if _is_odd(each, wide)]:
        if kind(node) not in ("MatMul", "Gemm"):
            with suppress(DeclinedError):
                driver.edit(node, expand.parts_of, wide)
    wide.tidy(reorder=True)
    odd = [each for each in walk(wide.graph) if kind(each) in ("MatMul", "Gemm")]
    odd = [each for each in odd if _is_odd(each, wide)]
    has_left = any(_is_matrix(operands(node)[0]) for node in odd)
    for node in odd:
        with suppress(DeclinedError):
            driver.edit(node, _turned, wide)
    wide.tidy(reorder=bool(odd))
    if has_left:
        driver.run(wide, [layout.layout_chain, transposes.undone_transpose])


def _is_matrix(value: ir.Value) -> bool:
    return bool(_large_weight(value) and stored_matrix(value, False))


def _is_odd(node: ir.Node, wide: Workspace) -> bool:
    if kind(node) not in _ALL_PRODUCTS or not _is_open(node, wide):
        return False
    linear = Linear.of(node)
    left, right = map(_is_matrix, (linear.a, linear.b))
    is_plain = linear.settings.keys() <= {"transB"} and linear.activation in ("", *EPILOGUES)
    return left != right and (left or not is_plain or kind(node) not in PRODUCTS)


def _turned(node: ir.Node, build: Builder) -> Replacement:
    """W·x is (xᵀ·Wᵀ)ᵀ."""
    linear, is_left = Linear.of(node), _is_matrix(operands(node)[0])
    if is_left:
        matrix = stored_matrix(linear.a, not linear.transposed_a)
        x, swaps = linear.b, not linear.transposed_b and len(build.shape(linear.b)) > 1
    else:
        matrix = stored_matrix(linear.b, bool(linear.transposed_b))
        x, swaps = linear.a, bool(linear.transposed_a)
    assert matrix is not None
    weight, factor, tensor = matrix.weight, linear.alpha, matrix.tensor
    if factor != 1 and links.only_reader(weight) is node:
        weight, factor = build.weight(lambda: tensor.numpy() * linear.alpha, weight), 1
    x, weight = build.swap(x) if swaps else x, build.swap(weight) if matrix.transposed else weight
    bias = linear.bias if linear.beta else None
    if bias is not None and linear.beta != 1:
        stored = tensor_of(bias)
        bias = (
            build.op("Mul", bias, build.like(linear.beta, bias))
            if stored is None
            else build.like(stored.numpy() * linear.beta, bias)
        )
    if bias is not None and factor == 1 and not is_left:
        return build.op("Gemm", x, weight, bias)
    y = build.op("MatMul", x, weight)
    y = y if factor == 1 else build.op("Mul", y, build.like(factor, y))
    y = build.swap(y) if is_left and len(build.shape(x)) > 1 else y
    return y if bias is None else build.op("Add", y, bias)
