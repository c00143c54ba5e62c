"""Lowers activations."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.nodes import attribute, operands
from onnxfuse.runtimes.target import Target


def gelu_op(target: Target, approximate: str) -> str:
    contrib = "ms.FastGelu" if approximate == "tanh" else "ms.Gelu"
    return contrib if target.contrib else "Gelu"


def gelu(build: Builder, x: ir.Value, approximate: str) -> ir.Value:
    kernel = build.target.choose(build.facts.dtype(x), gelu_op(build.target, approximate))
    return build.op(kernel, x, approximate=approximate if kernel == "Gelu" else None)


@rule("lower-gelu", "private.Gelu", role="lowering")
def lower_gelu(node: ir.Node, build: Builder) -> Replacement:
    return gelu(build, operands(node)[0], attribute(node, "approximate"))


@rule("lower-quick-gelu", "private.QuickGelu", role="lowering")
def lower_quick_gelu(node: ir.Node, build: Builder) -> Replacement:
    kernel = build.target.choose(build.facts.dtype(node.inputs[0]), "ms.QuickGelu")
    return build.op(kernel, node.inputs[0], alpha=attribute(node, "alpha"))


@rule("lower-hard-swish", "private.HardSwish", role="lowering")
def lower_hard_swish(node: ir.Node, build: Builder) -> Replacement:
    # onnxruntime runs the standard op as HardSigmoid and Mul, so it is no kernel of its own.
    kernels_only = build.target.contrib and not build.target.functions
    if kernels_only or not build.target.runs("HardSwish", build.facts.dtype(node.inputs[0])):
        return None
    return build.op("HardSwish", node.inputs[0])


@rule("lower-exp-sub-scale", "private.ExpSubScale", role="lowering")
def lower_exp_sub_scale(node: ir.Node, build: Builder) -> Replacement:
    call = build.op("onnxfuse.ExpSubScale", *node.inputs)
    build.workspace.journal.only_wrapped(node)
    return call


RULES = (lower_gelu, lower_quick_gelu, lower_hard_swish, lower_exp_sub_scale)
