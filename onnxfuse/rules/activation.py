"""Activations, recognised from their formulas."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.formula import call, number, variable
from onnxfuse.engine.matching import Match, formula_rule
from onnxfuse.ops import DeclinedError
from onnxfuse.targets import activation as lowering

X, Y, S, ALPHA = variable("x"), variable("y"), variable("s"), number("alpha")

ERF = call("erf", X / math.sqrt(2))
TANH = call("tanh", math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))
SIGMOID = call("sigmoid", X)
SCALED_SIGMOID = call("sigmoid", ALPHA * X)
SATURATED = call("saturate", X / 6 + 0.5)
EXP = call("exp", X)


def _with_kernel(kernel: str, op: str, x: ir.Value, build: Builder, **settings: Any) -> ir.Value:
    """onnxruntime's CPU provider computes the parts in float32 too, where they are float16."""
    target, dtype = build.target, build.facts.dtype(x)
    if dtype == ir.DataType.FLOAT16 and target.is_tuned_for_cpu and not target.runs(kernel, dtype):
        x = build.cast(x, ir.DataType.FLOAT)
    target.choose(build.facts.dtype(x), kernel)
    return build.cast(build.op(op, x, **settings), dtype)


@formula_rule("gelu", (ERF, [0.5 * X * (1 + ERF)]), (TANH, [0.5 * X * (1 + TANH)]))
def gelu(match: Match, build: Builder) -> ir.Value:
    """0.5·x·(1 + erf(x/√2)) → Gelu, and the tanh form → FastGelu."""
    approximate = "tanh" if match.get(TANH) else "none"
    kernel = lowering.gelu_op(build.target, approximate)
    return _with_kernel(kernel, "private.Gelu", match[X], build, approximate=approximate)


@formula_rule("silu", (SIGMOID, [X * SIGMOID]))
def silu(match: Match, build: Builder) -> ir.Value:
    """x·sigmoid(x) → QuickGelu with alpha 1."""
    return _with_kernel("ms.QuickGelu", "private.QuickGelu", match[X], build, alpha=1.0)


@formula_rule("quick-gelu", (SCALED_SIGMOID, [X * SCALED_SIGMOID]))
def quick_gelu(match: Match, build: Builder) -> ir.Value | None:
    """x·sigmoid(αx) → QuickGelu."""
    if match.number(ALPHA) == 1:
        return None
    alpha = match.number(ALPHA)
    return _with_kernel("ms.QuickGelu", "private.QuickGelu", match[X], build, alpha=alpha)


@formula_rule("hard-swish", (SATURATED, [X * SATURATED]))
def hard_swish(match: Match, build: Builder) -> ir.Value | None:
    """x·clip(x/6 + 1/2, 0, 1) → HardSwish."""
    build.target.choose(build.facts.dtype(match[X]), "HardSigmoid")
    return build.op("private.HardSwish", match[X])


@formula_rule("exp-sub-scale", (EXP, [(EXP - Y) * S]), scalars=True)
def exp_sub_scale(match: Match, build: Builder) -> ir.Value:
    """(exp(x) − y)·s → one node."""
    if not build.target.functions:
        raise DeclinedError(f"--target {build.target.name} has no kernel for it")
    return build.op("private.ExpSubScale", match[X], match[Y], match[S])


RULES = (gelu, silu, quick_gelu, hard_swish, exp_sub_scale)
