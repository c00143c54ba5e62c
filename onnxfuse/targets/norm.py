"""Lowers LayerNorm and RMSNorm."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.targets import primitives
from onnxfuse.targets.functions import call_function


@rule("lower-norm", "private.LayerNorm private.RMSNorm", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    x, scale, bias = operands(node)[0], operand(node, 1), operand(node, 2)
    axes, epsilon = attribute(node, "axes"), attribute(node, "epsilon")
    shape = build.facts.shape(x) or build.shape(scale)
    # The kernels normalise the last axes.
    order = sorted(range(len(shape)), key=lambda axis: axis - len(shape) in axes)
    sizes = tuple(shape[axis] for axis in axes)
    x = build.transpose(x, order)
    if scale is None:
        scale = (
            build.expand(build.like(1, x), sizes, x)
            if fixed(sizes) is None
            else build.like(np.ones(fixed(sizes) or ()), x)
        )
    scale, bias = (value and build.reshape(value, sizes) for value in (scale, bias))

    stored = float(np.float32(epsilon))
    if build.facts.dtype(x) == ir.DataType.DOUBLE and stored != epsilon:
        # The attribute is a float32. Scaling x makes up for the digits that it drops.
        # The factor is about 2, since onnxruntime would remove one that rounds to 1.
        stored = float(np.float32(4 * epsilon))
        if not stored or math.isinf(stored):
            return None
        x = build.op("Mul", x, build.like(math.sqrt(stored / epsilon), x))
    settings = {"axis": -len(axes), "epsilon": stored}
    if node.op_type == "RMSNorm":
        build.target.choose(build.facts.dtype(x), "RMSNormalization")
        y = build.op("RMSNormalization", x, scale, **settings, stash_type=1)
    else:
        y = _layer_norm(build, x, scale, bias, -len(axes), stored)
    return build.transpose(y, [order.index(axis) for axis in range(len(order))])


def _layer_norm(
    build: Builder,
    x: ir.Value,
    scale: ir.Value | None,
    bias: ir.Value | None,
    axis: int,
    epsilon: float,
) -> ir.Value:
    has_kernel = build.target.runs("LayerNormalization", build.facts.dtype(x))

    def body(inner: Builder, *inputs: ir.Value | None) -> ir.Value:
        if not has_kernel:
            return primitives.norm(inner, [*inputs], tuple(range(axis, 0)), epsilon, centred=True)
        # onnxruntime crashes on a body that leaves stash_type to its default.
        return inner.op("LayerNormalization", *inputs, axis=axis, epsilon=epsilon, stash_type=1)

    if build.target.name != "fused":
        return body(build, x, scale, bias)
    build.workspace.journal.wrappers["layernorm"] += not has_kernel
    inputs = {"X": x, "Scale": scale, "B": bias}
    return call_function(build, "ms.LayerNormalization", inputs, body, axis=axis, epsilon=epsilon)[
        0
    ]
