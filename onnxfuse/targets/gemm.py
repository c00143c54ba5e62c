"""Lowers a product with its bias and activation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.targets import primitives
from onnxfuse.targets.activation import gelu, gelu_kernel
from onnxfuse.targets.functions import call_function

_GELU_FORMS = {"Gelu": "none", "FastGelu": "tanh"}


@dataclass(frozen=True)
class Linear:
    """activation(alpha·A·B + beta·bias). Only matrices are transposed or scaled."""

    a: ir.Value
    b: ir.Value
    bias: ir.Value | None
    activation: str = ""
    transposed_a: int = 0
    transposed_b: int = 0
    alpha: float = 1.0
    beta: float = 1.0

    @classmethod
    def of(cls, node: ir.Node) -> Linear:
        a, b = operands(node)[:2]
        flags = (attribute(node, name, 0) for name in ("transA", "transB"))
        factors = (attribute(node, name, 1.0) for name in ("alpha", "beta"))
        return cls(a, b, operand(node, 2), attribute(node, "activation", ""), *flags, *factors)

    @property
    def settings(self) -> dict[str, float]:
        """The attributes of Gemm that differ from their defaults."""
        flags = {"transA": self.transposed_a, "transB": self.transposed_b}
        factors = {"alpha": self.alpha, "beta": self.beta}
        return {k: v for k, v in flags.items() if v} | {k: v for k, v in factors.items() if v != 1}

    @property
    def is_foldable(self) -> bool:
        """Whether the transposes and factors can go into constants that nothing else reads."""
        needs = ((self.b, self.transposed_b or self.alpha != 1), (self.bias, self.beta != 1))
        changed = [value for value, needed in needs if needed and value is not None]
        own = all(tensor_of(value) is not None and links.use_count(value) == 1 for value in changed)
        return own and not self.transposed_a

    def private(self, build: Builder, outputs: int = 1) -> ir.Node:
        settings = {**self.settings, "activation": self.activation or None}
        attributes = ir.convenience.convert_attributes(settings)
        return build.node("private.Linear", (self.a, self.b, self.bias), attributes, outputs)

    def is_gemm(self, build: Builder) -> bool:
        return bool(self.settings) or build.facts.rank(self.a) == build.facts.rank(self.b) == 2

    def has_bias_row(self, build: Builder) -> bool:
        """Whether the bias is what BiasGelu takes: one number for each column."""
        columns = (build.facts.shape(self.b) or ())[1:][-1:]
        return bool(columns) and build.facts.shape(self.bias) == columns and not self.settings


def check_kernel(linear: Linear, build: Builder, *, spill: bool) -> None:
    """Decline if the target has nothing better for this than its parts."""
    target, dtype = build.target, build.facts.dtype(linear.b)
    if linear.activation in _GELU_FORMS:
        gelu_kernel(target, dtype, _GELU_FORMS[linear.activation])
    if target.name == "fused":
        return
    if linear.activation in _GELU_FORMS:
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
        return build.op("Gemm", linear.a, linear.b, linear.bias, **linear.settings)
    return build.op("Add", build.op("MatMul", linear.a, linear.b), linear.bias)


def _kernels(linear: Linear, build: Builder, *, spill: bool) -> Sequence[ir.Value]:
    form = _GELU_FORMS.get(linear.activation)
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


def _plain(linear: Linear, build: Builder) -> Linear:
    """The same product with its transposes and factors applied to the operands."""
    assert linear.bias is not None
    a = build.swap(linear.a) if linear.transposed_a else linear.a
    b = build.swap(linear.b) if linear.transposed_b else linear.b
    b, bias = (
        value if factor == 1 else build.op("Mul", value, build.like(factor, value))
        for value, factor in ((b, linear.alpha), (linear.bias, linear.beta))
    )
    return Linear(a, b, bias, linear.activation)


@rule("lower-gemm", "private.Linear", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    linear, target, spill = Linear.of(node), build.target, len(node.outputs) > 1
    if target.name == "fused" and (linear.is_foldable or not linear.activation):
        linear = _plain(linear, build)
    has_kernel = linear.is_gemm(build) and target.runs("ms.FusedGemm", build.facts.dtype(linear.b))
    # Outside onnxruntime, FusedGemm means Relu of a plain product, whatever its attributes say.
    portable = linear.activation == "Relu" and not linear.settings
    if (
        has_kernel
        and linear.activation in ("Relu", "Sigmoid", "Tanh")
        and (portable or target.name == "ort")
    ):
        inputs = linear.a, linear.b, linear.bias
        return build.op("ms.FusedGemm", *inputs, activation=linear.activation, **linear.settings)
    if target.name != "fused":
        return dict(zip(node.outputs, _kernels(linear, build, spill=spill), strict=True))

    def body(inner: Builder, a: ir.Value, b: ir.Value, bias: ir.Value) -> Sequence[ir.Value]:
        return _kernels(replace(linear, a=a, b=b, bias=bias), inner, spill=spill)

    op = f"onnxfuse.MatMulBias{linear.activation}" if linear.activation else "ms.FusedMatMulBias"
    results = call_function(build, op, {"A": linear.a, "B": linear.b, "bias": linear.bias}, body)
    origin = build.workspace.journal.origins.get(node)
    if origin and (linear.activation not in _GELU_FORMS or spill or not linear.has_bias_row(build)):
        build.workspace.journal.wrappers[origin.rule] += 1
    return dict(zip(node.outputs, results, strict=True))


@rule("primitives", "private.Linear", role="lowering")
def expand(node: ir.Node, build: Builder) -> Replacement:
    linear = _plain(Linear.of(node), build)
    result = biased = build.op("Add", build.op("MatMul", linear.a, linear.b), linear.bias)
    if linear.activation in _GELU_FORMS:
        result = primitives.gelu(build, biased, _GELU_FORMS[linear.activation])
    elif linear.activation:
        result = build.op(linear.activation, biased)
    return dict(zip(node.outputs, (result, biased), strict=False))
