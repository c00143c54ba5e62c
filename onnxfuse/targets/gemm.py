"""Lowers a product with its bias and activation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, in_place_of, rule
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.definition import Results
from onnxfuse.ops.products import GELU_FORMS, Linear
from onnxfuse.targets.activation import gelu, gelu_op


def check_kernel(linear: Linear, build: Builder, *, spill: bool) -> None:
    """Decline if the target has nothing better for this than its parts."""
    target, dtype = build.target, build.facts.dtype(linear.b)
    if linear.activation in GELU_FORMS:
        target.choose(dtype, gelu_op(target, GELU_FORMS[linear.activation]))
    if target.functions:
        return
    if linear.activation in GELU_FORMS:
        target.choose(dtype, "ms.BiasGelu")
        if spill or not linear.has_bias_row(build):
            raise DeclinedError("BiasGelu takes only a 1-D bias, and keeps no pre-activation")
        return
    target.choose(dtype, "ms.FusedGemm" if linear.activation else "Gemm")
    if not linear.is_gemm(build):
        raise DeclinedError(f"--target {target.name} has a kernel for this at rank 2 only")


def _product(linear: Linear, build: Builder) -> ir.Value:
    # The CPU runs a float16 Gemm in float32, as it does MatMul.
    dtype = build.facts.dtype(linear.b)
    runs = dtype == ir.DataType.FLOAT16 or build.target.runs("Gemm", dtype)
    if linear.settings or (linear.is_gemm(build) and runs):
        return linear.as_node("Gemm", build).outputs[0]
    return build.op("Add", build.op("MatMul", linear.a, linear.b), linear.bias)


def _kernels(linear: Linear, build: Builder, *, spill: bool) -> Sequence[ir.Value]:
    form = GELU_FORMS.get(linear.activation)
    kernel = "ms.BiasGelu" if form == "none" else "ms.FastGelu"
    takes_bias = linear.has_bias_row(build) and build.target.runs(
        kernel, build.facts.dtype(linear.b)
    )
    if form and takes_bias and not spill:
        return [build.op(kernel, build.op("MatMul", linear.a, linear.b), linear.bias)]
    biased = _product(linear, build)
    if not linear.activation:
        return [biased]
    activated = gelu(build, biased, form) if form else build.op(linear.activation, biased)
    return [activated, biased] if spill else [activated]


def body(call: ir.Node, build: Builder, *inputs: ir.Value) -> Results:
    linear = replace(Linear.of(call), a=inputs[0], b=inputs[1], bias=inputs[2])
    return _kernels(linear, build, spill=len(call.outputs) > 1)


@rule("lower-gemm", "private.Linear", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    linear, target, spill = Linear.of(node), build.target, len(node.outputs) > 1
    if target.functions and (linear.is_foldable or not linear.activation):
        linear = linear.plain(build)
    has_kernel = linear.is_gemm(build) and target.runs("ms.FusedGemm", build.facts.dtype(linear.b))
    # Outside onnxruntime, FusedGemm means Relu of a plain product, whatever its attributes say.
    portable = linear.activation == "Relu" and not linear.settings
    simple = linear.activation and linear.activation not in GELU_FORMS
    if has_kernel and simple and (portable or not target.functions):
        return linear.as_node("ms.FusedGemm", build, activation=linear.activation).outputs[0]
    if not target.functions:
        return in_place_of(node, _kernels(linear, build, spill=spill))
    if linear.activation not in GELU_FORMS or spill or not linear.has_bias_row(build):
        build.workspace.journal.only_wrapped(node)
    op = f"onnxfuse.MatMulBias{linear.activation}" if linear.activation else "ms.FusedMatMulBias"
    return in_place_of(node, linear.as_node(op, build, len(node.outputs)).outputs)
