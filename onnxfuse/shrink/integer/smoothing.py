"""Moves the unevenness of an input's channels into the weights that multiply them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.graph import links
from onnxfuse.graph.dims import padded
from onnxfuse.graph.facts import Array, Facts, array_of, fixed
from onnxfuse.graph.movement import RESHAPES, permutation
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.graph.views import inverse
from onnxfuse.ops import unhandled_part
from onnxfuse.targets.attention_rows import is_plain_kernel, value_table

# The powers of a channel's size and of its weights' size that are tried.
_POWERS = ((0.25, 0.25), (0.5, 0.0), (0.5, 0.5), (0.75, 0.25), (0.75, 0.75), (1.0, 0.5))
# The inputs of each op that, all scaled, scale the channels of its result.
_SCALED_INPUTS = {
    **dict.fromkeys(("LayerNormalization", "ms.LayerNormalization"), ((1, 2),)),
    **dict.fromkeys(
        ("RMSNormalization", "SimplifiedLayerNormalization", "onnxfuse.RMSNorm"), ((1,),)
    ),
    "ms.MatMulIntegerToFloat": ((3, 6),),
    "ms.MatMulNBits": ((2, 5),),
    "Mul": ((1,), (0,)),
    "Add": ((0, 1),),
    "Relu": ((0,),),
}
_DEEPEST = 20

Scaled = Callable[[], ir.Value]


def candidates(sizes: Array, weight_sizes: Array) -> Iterator[Array]:
    """Divisors for the input's channels, around 1."""
    # A channel that was quiet on these inputs may be loud on others, so it counts as half usual.
    sizes = np.maximum(sizes / (np.median(sizes[sizes > 0]) if sizes.any() else 1), 0.5)
    usual = np.median(weight_sizes[weight_sizes > 0]) if weight_sizes.any() else 1
    weight_sizes = np.maximum(weight_sizes / usual, 1e-3)
    for of_input, of_weights in _POWERS:
        yield np.asarray(sizes**of_input / weight_sizes**of_weights, np.float32)


def fold(node: ir.Node, build: Builder) -> Replacement:
    """Put the factors of a smoothing Mul into the constants of the nodes before it."""
    x, factors = operands(node)
    array, folding = array_of(factors), _Folding(build)
    assert array is not None
    scaled = folding.scaled(x, array, _DEEPEST) if x.graph is node.graph else None
    if scaled is None:
        return None
    result = scaled()
    return folding.captured | {node.outputs[0]: result}


class _Folding:
    """Finds the whole way first, and gives a function that builds it."""

    def __init__(self, build: Builder) -> None:
        self.build, self.facts = build, build.facts
        # The values that a subgraph reads, each with its scaled form. The subgraph stays as it is.
        self.captured: dict[ir.Value, ir.Value] = {}

    def scaled(self, value: ir.Value, factors: Array, depth: int) -> Scaled | None:
        """`factors` broadcast against `value`."""
        if (array := array_of(value)) is not None:
            if array.size > max(factors.size, 1) and array.ndim > 1:
                return None
            return lambda: self.build.stored(array * factors, f"{value.name}_smoothed")
        return None if links.use_count(value) > 1 else self._computed(value, factors, depth)

    def _computed(self, value: ir.Value, factors: Array, depth: int) -> Scaled | None:
        node = value.producer()
        if not depth or node is None or value.is_graph_output() or value is not node.outputs[0]:
            return None
        if node.graph is not self.build.graph:
            return None
        if (table := value_table(node, self.facts)) and factors.ndim == 1:
            inner = self._computed(table, factors, depth - 1)
            return inner and partial(self._capture, table, inner, value)
        for passed in self._ways(node, factors):
            made = {i: self.scaled(x, passed[i], depth - 1) for i, x in _inputs(node, passed)}
            if all(made.values()):
                return partial(self._copy, node, made)
        return None

    def _ways(self, node: ir.Node, factors: Array) -> Iterator[dict[int, Array]]:
        """For each way to scale the node's result, the factors of each input."""
        for indices in _SCALED_INPUTS.get(kind(node), ()):
            passed = {index: _as_read_by(node, index, factors) for index in indices}
            if _keeps_shapes(node, passed):
                yield passed
        if not unhandled_part(node) and (moved := _moved(node, factors, self.facts)):
            yield moved

    def _capture(self, table: ir.Value, scaled: Scaled, result: ir.Value) -> ir.Value:
        self.captured[table] = scaled()
        return result

    def _copy(self, node: ir.Node, scaled: dict[int, Scaled | None]) -> ir.Value:
        inputs = [make() if (make := scaled.get(i)) else x for i, x in enumerate(node.inputs)]
        return self.build.copy(node, inputs).outputs[0]


def _inputs(node: ir.Node, indices: Container[int]) -> list[tuple[int, ir.Value]]:
    return [(i, x) for i, x in enumerate(node.inputs) if i in indices and x is not None]


def _as_read_by(node: ir.Node, index: int, factors: Array) -> Array:
    if kind(node) == "ms.MatMulNBits" and index == 2:
        return factors.repeat(-(-attribute(node, "K") // attribute(node, "block_size")))
    return factors


def _keeps_shapes(node: ir.Node, factors: dict[int, Array]) -> bool:
    """Arithmetic broadcasts, but a kernel wants its constants in the shapes that they have."""
    return kind(node) in ("Mul", "Add", "Relu") or all(
        (array := array_of(x)) is not None and array.shape == factors[index].shape
        for index, x in _inputs(node, factors)
    )


def _moved(node: ir.Node, factors: Array, facts: Facts) -> dict[int, Array] | None:
    """Through an op that only moves channels, or through attention, which averages each alone."""
    op, shape = kind(node), facts.shape(node.outputs[0])
    index = 2 if op in ("ms.FusedAttention", "ms.MultiHeadAttention") else 0
    source = facts.shape(operand(node, index))
    if source is None or shape is None or len(shape) < factors.ndim:
        return None
    if any(
        own not in (1, size) for own, size in zip(factors.shape[::-1], shape[::-1], strict=False)
    ):
        return None  # The factors would stretch it.
    if op == "Transpose":
        full = factors.reshape((1,) * (len(shape) - factors.ndim) + factors.shape)
        moved = full.transpose(inverse(permutation(node, len(shape))))
        first = next((axis for axis, size in enumerate(moved.shape) if size > 1), -1)
        return {0: moved.reshape(moved.shape[first:])}
    if op in RESHAPES and factors.shape == shape[-factors.ndim :]:
        tails = (fixed(source[-count:]) for count in range(1, len(source) + 1))
        tail = next((each for each in tails if each and math.prod(each) == factors.size), None)
        return {0: factors.reshape(tail)} if tail else None
    if op == "Gather":
        is_across = attribute(node, "axis", 0) % len(source) < len(source) - factors.ndim
        return {0: factors} if is_across else None
    if op == "ms.MultiHeadAttention":
        return {2: factors} if is_plain_kernel(node, facts) and factors.ndim == 1 else None
    if op == "ms.FusedAttention" and len(source) == len(shape) == 4:
        is_by_channel = padded(factors.shape, 4)[::2] == (1, 1) and source[1] == shape[1]
        return {2: factors} if is_by_channel else None
    return None
