"""Lowers LayerNorm, RMSNorm and GroupNorm."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import Results
from onnxfuse.ops.norms import GROUP_NORM_SINCE, in_arithmetic
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.target import Target

KERNELS = {"LayerNorm": "LayerNormalization", "RMSNorm": "RMSNormalization"}


def check_kernel(
    op: str, dtype: ir.DataType | None, target: Target, *, may_be_parts: bool = True
) -> None:
    """Decline a norm that the target has neither a kernel nor another use for."""
    name = op.removeprefix("private.")
    # A function can hold the parts, and onnxruntime joins those of an RMSNorm at load.
    is_joined = may_be_parts and target.contrib and name == "RMSNorm"
    if dtype is None or not (target.functions or is_joined):
        target.choose(dtype, KERNELS[name])


def loses_digits(target: Target) -> bool:
    """Whether a kernel takes the variance as E[x²] − E[x]², which fails on rows like 1013 ± 1."""
    return not target.is_sure_of(Feature.CENTRED_LAYER_NORM)


def _centred(x: ir.Value, count: int, build: Builder) -> ir.Value:
    """A LayerNorm ignores any shift, so the mean of the last axes need only be about right."""
    axes, sizes = range(-count, 0), fixed(build.shape(x)[-count:])
    if not sizes or 0 in sizes:
        return build.op("Sub", x, build.reduce("ReduceMean", x, *axes))
    total = build.reduce("ReduceSum", x, *axes)
    return build.op("Sub", x, build.op("Mul", total, build.like(1 / math.prod(sizes), x)))


def _filled(number: int, sizes: Shape, x: ir.Value, build: Builder) -> ir.Value:
    if (known := fixed(sizes)) is None:
        return build.expand(build.like(number, x), sizes, x)
    return build.like(np.full(known, number), x)


@rule("lower-norm", "private.LayerNorm private.RMSNorm", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    x, scale, bias = operands(node)[0], operand(node, 1), operand(node, 2)
    axes, epsilon = attribute(node, "axes"), float(np.float32(attribute(node, "epsilon")))
    shape = build.facts.shape(x) or build.shape(scale)
    # The kernels normalise the last axes.
    order = sorted(range(len(shape)), key=lambda axis: axis - len(shape) in axes)
    sizes = tuple(build.shape(scale or bias or x)[axis] for axis in axes)
    x = build.transpose(x, order)
    dtype = build.facts.dtype(x)
    if attribute(node, "centre"):
        # The kernels keep their statistics in float32, where a difference does not overflow.
        wide = dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        x, (scale, bias) = build.cast(x, wide), (y and build.cast(y, wide) for y in (scale, bias))
        x = _centred(x, len(axes), build)
    centred = node.op_type == "LayerNorm"
    scale = scale or _filled(1, sizes, x, build)
    # Old releases also die at load on a LayerNorm that has no bias and several readers.
    if centred and loses_digits(build.target):
        bias = bias or _filled(0, sizes, x, build)
    scale, bias = (value and build.reshape(value, sizes) for value in (scale, bias))

    settings = {"axis": -len(axes), "epsilon": epsilon}
    has_kernel = build.target.runs(KERNELS[node.op_type], build.facts.dtype(x))
    if build.target.functions and (centred or not has_kernel):
        op = "ms.LayerNormalization" if centred else "onnxfuse.RMSNorm"
        y = build.op(op, x, scale, bias, **settings)
    else:
        y = _kernel(build, [x, scale, bias], -len(axes), epsilon, centred=centred)
    if not has_kernel:
        build.workspace.journal.only_wrapped(node)
    y = build.cast(y, dtype) if attribute(node, "centre") else y
    return build.transpose(y, [order.index(axis) for axis in range(len(order))])


def lacking_group_norm(dtype: ir.DataType | None, target: Target) -> str | None:
    """Why GroupNormalization is not to be written. Without a kernel, runtimes only expand it."""
    # The installed onnxruntime can check it without one.
    deployed = replace(target, profiles=tuple(target.deployed))
    if target.ceiling < GROUP_NORM_SINCE:
        held = f"{target.ceiling_cause} holds it at {target.ceiling}"
        reason: str | None = f"GroupNormalization needs opset {GROUP_NORM_SINCE}, and {held}"
    else:
        reason = deployed.obstacle("GroupNormalization", dtype)
    if reason and target.on_cpu and any(p.has(Feature.TUNED_FOR_CPU) for p in deployed.profiles):
        return "onnxruntime has no GroupNormalization kernel on the CPU, and runs that op slower"
    return reason


@rule("lower-norm", "private.GroupNorm", role="lowering")
def lower_group_norm(node: ir.Node, build: Builder) -> Replacement:
    return build.node("GroupNormalization", node.inputs, node.attributes.values()).outputs[0]


def _kernel(
    build: Builder, inputs: list[ir.Value | None], axis: int, epsilon: float, *, centred: bool
) -> ir.Value:
    kernel = KERNELS["LayerNorm" if centred else "RMSNorm"]
    if not build.target.runs(kernel, build.facts.dtype(inputs[0])):
        return in_arithmetic(build, inputs, tuple(range(axis, 0)), epsilon, centred=centred)
    # onnxruntime crashes on a body that leaves stash_type to its default.
    return build.op(kernel, *inputs, axis=axis, epsilon=epsilon, stash_type=1)


def body(call: ir.Node, build: Builder, *inputs: ir.Value) -> Results:
    axis, epsilon = attribute(call, "axis", -1), attribute(call, "epsilon", 1e-5)
    if call.op_type == "RMSNorm":  # It is called only where there is no kernel.
        return in_arithmetic(build, [*inputs], tuple(range(axis, 0)), epsilon, centred=False)
    return _kernel(build, [*inputs], axis, epsilon, centred=True)
