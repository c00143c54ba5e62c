"""Ops that work on each element alone: arithmetic, casts, activations and random draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxfuse.graph.bounds import COMPARISONS
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import Results, Trait, define, like_input, need, same_shape, shape_of
from onnxfuse.ops.spelling import DeclinedError, Speller

UNARY, BROADCASTING, HALF_SAFE = Trait.UNARY, Trait.BROADCASTING, Trait.HALF_SAFE
ACTIVATION = UNARY | Trait.ACTIVATION
# They matter only for types of eight bits or fewer, which no rule casts to.
_CAST_SETTINGS = "saturate round_mode"


def cast(node: ir.Node, facts: Facts) -> Fact:
    return Fact(ir.DataType(attribute(node, "to")), facts.shape(node.inputs[0]))


def predicate(node: ir.Node, facts: Facts) -> Fact:
    return Fact(ir.DataType.BOOL, facts.shape(node.inputs[0]))


def broadcasting(node: ir.Node, facts: Facts) -> Fact:
    values = operands(node)
    typed = {"Where": values[1:], "Pow": values[:1]}.get(node.op_type, values)
    dtype = next((found for value in typed if (found := facts.dtype(value))), None)
    shapes = [facts.shape(value) for value in values]
    shape = None if None in shapes else facts.symbols.broadcast_shapes(*map(need, shapes))
    return Fact(ir.DataType.BOOL if node.op_type in COMPARISONS else dtype, shape)


def gelu(node: ir.Node, build: Speller) -> Results:
    x = operands(node)[0]
    if attribute(node, "approximate") == "tanh":
        cubic = build.op("Mul", build.op("Pow", x, build.like(3, x)), build.like(0.044715, x))
        angle = build.op("Mul", build.op("Add", x, cubic), build.like(math.sqrt(2 / math.pi), x))
        gate = build.op("Tanh", angle)
    else:
        gate = build.op("Erf", build.op("Div", x, build.like(math.sqrt(2), x)))
    gated = build.op("Mul", x, build.op("Add", gate, build.like(1, x)))
    return build.op("Mul", gated, build.like(0.5, x))


def gated(node: ir.Node, build: Speller) -> Results:
    x, alpha = operands(node)[0], attribute(node, "alpha", 1.0)
    scaled = x if alpha == 1 else build.op("Mul", x, build.like(alpha, x))
    return build.op("Mul", x, build.op("Sigmoid", scaled))


def hard_swish(node: ir.Node, build: Speller) -> Results:
    x = operands(node)[0]
    return build.op("Mul", x, build.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def exp_sub_scale(node: ir.Node, build: Speller) -> Results:
    x, y, s = operands(node)
    return build.op("Mul", build.op("Sub", build.op("Exp", x), y), s)


def contrib_gelu(node: ir.Node, build: Speller) -> Results:
    inputs = operands(node)
    x = build.op("Add", *inputs) if len(inputs) > 1 else inputs[0]
    if node.op_type == "QuickGelu":
        return build.op("private.QuickGelu", x, alpha=attribute(node, "alpha", 1.702))
    return build.op("private.Gelu", x, approximate="tanh" if node.op_type == "FastGelu" else "none")


def halved(node: ir.Node, facts: Facts) -> Fact:
    """Unless it is given both halves, it cuts the last axis in two."""
    shape = shape_of(node, facts)
    if node.op_type == "SwiGLU" and operand(node, 1) is not None:
        return like_input(node, facts, shape)
    return like_input(node, facts, (*shape[:-1], facts.symbols.floor_divide(shape[-1], 2)))


def _halves(x: ir.Value, build: Speller) -> Sequence[ir.Value]:
    if not isinstance(width := build.shape(x)[-1], int):
        raise DeclinedError("the width of its input is not fixed")
    return build.split(x, -1, [width // 2] * 2)


def split_gelu(node: ir.Node, build: Speller) -> Results:
    value, gate = _halves(build.op("Add", *node.inputs), build)
    return build.op("Mul", value, build.op("private.Gelu", gate, approximate="none"))


def swiglu(node: ir.Node, build: Speller) -> Results:
    inputs = operands(node)
    gate, value = inputs if len(inputs) == 2 else _halves(inputs[0], build)
    alpha = attribute(node, "activation_alpha", attribute(node, "alpha", 1.0))
    return build.op("Mul", build.op("private.QuickGelu", gate, alpha=alpha), value)


define("Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Floor", same_shape, UNARY)
define("Not Round Sign Sin Sinh Tan", same_shape, UNARY)
define("Abs Neg Identity", same_shape, UNARY | Trait.MOVEMENT)
define("Exp Log Reciprocal Sqrt", same_shape, UNARY | Trait.STATISTIC)
define("Erf", same_shape, UNARY | HALF_SAFE)
define("Shrink", same_shape, UNARY, "bias lambd")
define("IsNaN IsInf", predicate, UNARY, "detect_negative detect_positive")
define("Cast", cast, UNARY, f"to {_CAST_SETTINGS}")
define("CastLike", attributes=_CAST_SETTINGS)

define(" ".join(COMPARISONS), broadcasting, BROADCASTING)
define("And Or Xor BitwiseAnd BitwiseOr BitwiseXor Mean", broadcasting, BROADCASTING)
define("BitShift Mod", broadcasting, BROADCASTING, "direction fmod")
define("Add Sub Mul Div Sum", broadcasting, BROADCASTING | HALF_SAFE)
define("Max Min Where", broadcasting, BROADCASTING | Trait.MOVEMENT)
define("Pow", broadcasting, BROADCASTING | Trait.STATISTIC)
define("private.ExpSubScale", broadcasting, BROADCASTING, expansion=exp_sub_scale)
define("onnxfuse.ExpSubScale", broadcasting, Trait.FUNCTION, expansion=exp_sub_scale)

define("Relu", same_shape, ACTIVATION | Trait.MOVEMENT)
define("Sigmoid Tanh", same_shape, ACTIVATION | HALF_SAFE)
define("Elu LeakyRelu HardSigmoid", same_shape, ACTIVATION | HALF_SAFE, "alpha beta")
define("Celu Selu ThresholdedRelu", same_shape, ACTIVATION, "alpha gamma")
define("Mish Softplus Softsign", same_shape, ACTIVATION)
define("Clip", same_shape, ACTIVATION, "min max", inputs=3)
define("PRelu", broadcasting, BROADCASTING | Trait.ACTIVATION | HALF_SAFE)
define("HardSwish private.HardSwish", same_shape, ACTIVATION | HALF_SAFE, expansion=hard_swish)
define("Swish private.QuickGelu", same_shape, ACTIVATION, "alpha", expansion=gated)
define(
    "Gelu private.Gelu",
    same_shape,
    ACTIVATION | HALF_SAFE,
    values={"approximate": ("none", "tanh")},
    expansion=gelu,
)
define("ms.Gelu", same_shape, ACTIVATION | HALF_SAFE, expansion=contrib_gelu)
define("ms.QuickGelu", same_shape, ACTIVATION | HALF_SAFE, "alpha", expansion=contrib_gelu)
define(
    "ms.BiasGelu ms.FastGelu",
    broadcasting,
    BROADCASTING | Trait.ROW_BIAS | Trait.ACTIVATION | HALF_SAFE,
    inputs=2,
    expansion=contrib_gelu,
)
define("ms.BiasSplitGelu", halved, HALF_SAFE, inputs=2, expansion=split_gelu)
define("SwiGLU", halved, HALF_SAFE, "alpha", expansion=swiglu)
define(
    "ms.SwiGLU",
    halved,
    HALF_SAFE,
    "activation_alpha round_activation",
    values={"activation_beta": (0,), "limit": (0,)},
    inputs=2,
    expansion=swiglu,
)

define("RandomNormal RandomNormalLike", None, Trait.RANDOM, "shape dtype seed mean scale")
define("RandomUniform RandomUniformLike", None, Trait.RANDOM, "shape dtype seed low high")
define("Bernoulli Multinomial", None, Trait.RANDOM, "dtype seed sample_size")
define("Dropout", None, Trait.RANDOM, "seed ratio", inputs=3, outputs=2)
