"""Makes the CPU provider round as a float16 device does.

It computes chains of float16 nodes in float32 and drops the Casts between them, which hides both
rounding and overflow. So the rounding is spelt in float32 arithmetic, which it cannot drop.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import dims_of, lazy, tensor_of
from onnxfuse.graph.nodes import kind, walk
from onnxfuse.ops.inference import infer_model
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.float16.policy import MOVEMENT
from onnxfuse.targets.inline import inline_functions

_SPLITTER = 2.0**13 + 1  # Veltkamp's splitting then keeps 11 of float32's 24 bits
_COARSE = 0.75  # a float32 near it has steps of 2⁻²⁴, as a subnormal float16 has
_SMALLEST_NORMAL = 2.0**-14
_OVERFLOW = 65520.0


def rounded(x: ir.Value, build: Builder) -> ir.Value:
    """The nearest float16 to each element of a float32 tensor, as float32."""
    if (tensor := tensor_of(x)) is not None:
        # Stored as float16, so that there is no rounding left for the runtime to drop.
        stored = build.stored(lazy(tensor.numpy, ir.DataType.FLOAT16, dims_of(tensor)), "rounded")
        return build.cast(stored, ir.DataType.FLOAT)
    splitter, coarse, smallest_normal, overflow, infinity = (
        build.const(number, ir.DataType.FLOAT)
        for number in (_SPLITTER, _COARSE, _SMALLEST_NORMAL, _OVERFLOW, np.inf)
    )
    op, size = build.op, build.op("Abs", x)
    spread = op("Mul", x, splitter)
    normal = op("Sub", spread, op("Sub", spread, x))
    subnormal = op("Sub", op("Add", x, coarse), coarse)
    finite = op("Where", op("Less", size, smallest_normal), subnormal, normal)
    return op("Where", op("Less", size, overflow), finite, op("Mul", x, infinity))


def _round_results(node: ir.Node, build: Builder) -> Replacement:
    half = ir.DataType.FLOAT16
    return {
        value: build.cast(rounded(build.op("Cast", value, to=int(ir.DataType.FLOAT)), build), half)
        for value in node.outputs
        if build.facts.dtype(value) == half
    }


def force_rounding(model: ir.Model) -> None:
    """Round every float16 result, in place. What a kernel does inside itself stays unseen."""
    inline_functions(model)
    workspace = Workspace(model, Target())
    infer_model(model.graph, workspace.facts)
    for node in list(walk(model.graph)):
        if kind(node) not in MOVEMENT | {"Constant"} and workspace.is_alive(node):
            driver.edit(node, _round_results, workspace)
    workspace.tidy(reorder=True)
