"""Moves the unevenness of an input's channels into the weights that multiply them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, array_of
from onnxfuse.graph.nodes import attribute, kind, operands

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
_DEEPEST = 6

Scaled = Callable[[Builder], ir.Value]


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
    array = array_of(factors)
    assert array is not None
    scaled = _scaled(x, array, _DEEPEST) if x.graph is node.graph else None
    return scaled(build) if scaled else None


def _scaled(value: ir.Value, factors: Array, depth: int) -> Scaled | None:
    if (array := array_of(value)) is not None:
        if array.size > max(factors.size, 1) and array.ndim > 1:
            return None
        return lambda build: build.stored(array * factors, f"{value.name}_smoothed")
    node = value.producer()
    if not depth or node is None or links.use_count(value) > 1 or value.is_graph_output():
        return None
    if value is not node.outputs[0]:
        return None
    for indices in _SCALED_INPUTS.get(kind(node), ()):
        inner = {
            index: _scaled(x, _as_read_by(node, index, factors), depth - 1)
            for index, x in enumerate(node.inputs)
            if index in indices and x is not None
        }
        if all(inner.values()) and _keeps_shapes(node, inner, factors):
            return lambda build: _copy(node, inner, build)
    return None


def _as_read_by(node: ir.Node, index: int, factors: Array) -> Array:
    if kind(node) == "ms.MatMulNBits" and index == 2:
        return factors.repeat(-(-attribute(node, "K") // attribute(node, "block_size")))
    return factors


def _keeps_shapes(node: ir.Node, indices: dict[int, Scaled | None], factors: Array) -> bool:
    """Arithmetic broadcasts, but a kernel wants its constants in the shapes that they have."""
    return kind(node) in ("Mul", "Add", "Relu") or all(
        (array := array_of(node.inputs[index])) is not None
        and array.shape == _as_read_by(node, index, factors).shape
        for index in indices
    )


def _copy(node: ir.Node, scaled: dict[int, Scaled | None], build: Builder) -> ir.Value:
    inputs = [make(build) if (make := scaled.get(i)) else x for i, x in enumerate(node.inputs)]
    return build.copy(node, inputs).outputs[0]
