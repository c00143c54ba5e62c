"""What each private op means, in plain arithmetic.

A target with no kernel falls back on these, and each rewrite is checked against them.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.nodes import attribute, operand, operands


def norm(
    build: Builder,
    inputs: list[ir.Value | None],
    axes: tuple[int, ...],
    epsilon: float,
    *,
    centred: bool,
) -> ir.Value:
    x, scale, bias = [*inputs, None, None][:3]
    assert x is not None
    dtype = build.facts.dtype(x)
    # The squares of a narrow type overflow early.
    wide = build.cast(x, dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT)
    if centred:
        wide = build.op("Sub", wide, build.reduce("ReduceMean", wide, *axes))
    power = build.reduce("ReduceMean", build.op("Mul", wide, wide), *axes)
    deviation = build.op("Sqrt", build.op("Add", power, build.like(epsilon, wide)))
    y = build.cast(build.op("Div", wide, deviation), dtype)
    y = y if scale is None else build.op("Mul", y, scale)
    return y if bias is None else build.op("Add", y, bias)


def gelu(build: Builder, x: ir.Value, approximate: str) -> ir.Value:
    if approximate == "tanh":
        cubic = build.op("Mul", build.op("Pow", x, build.like(3, x)), build.like(0.044715, x))
        angle = build.op("Mul", build.op("Add", x, cubic), build.like(math.sqrt(2 / math.pi), x))
        gate = build.op("Tanh", angle)
    else:
        gate = build.op("Erf", build.op("Div", x, build.like(math.sqrt(2), x)))
    gated = build.op("Mul", x, build.op("Add", gate, build.like(1, x)))
    return build.op("Mul", gated, build.like(0.5, x))


def quick_gelu(build: Builder, x: ir.Value, alpha: float) -> ir.Value:
    scaled = x if alpha == 1 else build.op("Mul", x, build.like(alpha, x))
    return build.op("Mul", x, build.op("Sigmoid", scaled))


def hard_swish(build: Builder, x: ir.Value) -> ir.Value:
    return build.op("Mul", x, build.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def exp_sub_scale(build: Builder, x: ir.Value, y: ir.Value, s: ir.Value) -> ir.Value:
    return build.op("Mul", build.op("Sub", build.op("Exp", x), y), s)


def repeat_heads(build: Builder, x: ir.Value, groups: int) -> ir.Value:
    if groups == 1:
        return x
    batch, heads, length, size = build.shape(x)
    spread = build.expand(build.unsqueeze(x, 2), (groups, 1, 1))
    return build.reshape(spread, (batch, heads * groups, length, size), x)


def attention(
    build: Builder,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None,
    scale: float,
    groups: int = 1,
) -> ir.Value:
    k, v = repeat_heads(build, k, groups), repeat_heads(build, v, groups)
    scores = build.op("Mul", build.op("MatMul", q, build.swap(k)), build.like(scale, q))
    scores = scores if mask is None else build.op("Add", scores, mask)
    return build.op("MatMul", build.op("Softmax", scores, axis=len(build.shape(scores)) - 1), v)


def rotary(build: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: int) -> ir.Value:
    shape = build.shape(x)
    half = build.shape(cos)[-1]
    assert isinstance(half, int)
    cuts = ((0, 2 * half, 2), (1, 2 * half, 2)) if interleaved else ((0, half), (half, 2 * half))
    a, b = (build.slice(x, -1, *cut) for cut in cuts)
    parts = [
        build.op("Sub", build.op("Mul", a, cos), build.op("Mul", b, sin)),
        build.op("Add", build.op("Mul", b, cos), build.op("Mul", a, sin)),
    ]
    if not interleaved:
        return build.op("Concat", *parts, axis=3)
    stacked = build.op("Concat", *(build.unsqueeze(part, 4) for part in parts), axis=4)
    return build.reshape(stacked, shape, x)


@rule(
    "primitives",
    "private.LayerNorm private.RMSNorm private.Gelu private.QuickGelu private.HardSwish",
    "private.ExpSubScale private.Attention private.Rotary",
    role="lowering",
)
def expand(node: ir.Node, build: Builder) -> Replacement:
    """A private op becomes standard arithmetic."""
    inputs = operands(node)
    match node.op_type:
        case "LayerNorm" | "RMSNorm":
            axes, epsilon = tuple(attribute(node, "axes")), attribute(node, "epsilon")
            return norm(build, [*node.inputs], axes, epsilon, centred=node.op_type == "LayerNorm")
        case "Gelu":
            return gelu(build, inputs[0], attribute(node, "approximate"))
        case "QuickGelu":
            return quick_gelu(build, inputs[0], attribute(node, "alpha"))
        case "HardSwish":
            return hard_swish(build, inputs[0])
        case "ExpSubScale":
            return exp_sub_scale(build, *inputs)
        case "Rotary":
            return rotary(build, inputs[0], inputs[1], inputs[2], attribute(node, "interleaved"))
    scale, groups = attribute(node, "scale"), attribute(node, "groups", 1)
    return attention(build, inputs[0], inputs[1], inputs[2], operand(node, 3), scale, groups)
