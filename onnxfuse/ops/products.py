"""Matrix products, with what follows them in one kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import Fact, Facts, tensor_of
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import Results, Trait, define, like_input, need
from onnxfuse.ops.spelling import DeclinedError, Speller

DENSE = Trait.PRODUCT | Trait.WEIGHT_PRODUCT
GELU_FORMS = {"Gelu": "none", "FastGelu": "tanh"}
EPILOGUES = ("Relu", "Sigmoid", "Tanh", *GELU_FORMS)
LINEAR_FUNCTIONS = {"ms.FusedMatMulBias", *(f"onnxfuse.MatMulBias{name}" for name in EPILOGUES)}
_GEMM_SETTINGS = "alpha beta transA transB"
# Those of FusedGemm that are standard ops, with their attributes.
_GEMM_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "Selu": ("alpha", "gamma"),
    "HardSigmoid": ("alpha", "beta"),
}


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
        named = node.op_type.partition("MatMulBias")[2]
        return cls(a, b, operand(node, 2), attribute(node, "activation", named), *flags, *factors)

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

    def as_node(self, op: str, build: Speller, outputs: int = 1, **more: Any) -> ir.Node:
        attributes = ir.convenience.convert_attributes(self.settings | more)
        return build.node(op, (self.a, self.b, self.bias), attributes, outputs)

    def plain(self, build: Speller) -> Linear:
        """The same product with its transposes and factors applied to the operands."""
        assert self.bias is not None
        a = build.swap(self.a) if self.transposed_a else self.a
        b = build.swap(self.b) if self.transposed_b else self.b
        b, bias = (
            value if factor == 1 else build.op("Mul", value, build.like(factor, value))
            for value, factor in ((b, self.alpha), (self.bias, self.beta))
        )
        return Linear(a, b, bias, self.activation)

    def activated(self, biased: ir.Value, build: Speller) -> ir.Value:
        if self.activation in GELU_FORMS:
            return build.op("private.Gelu", biased, approximate=GELU_FORMS[self.activation])
        return build.op(self.activation, biased) if self.activation else biased

    def is_gemm(self, build: Speller) -> bool:
        return bool(self.settings) or build.facts.rank(self.a) == build.facts.rank(self.b) == 2

    def has_bias_row(self, build: Speller) -> bool:
        """Whether the bias is what BiasGelu takes: one number for each column."""
        columns = (build.facts.shape(self.b) or ())[1:][-1:]
        return bool(columns) and build.facts.shape(self.bias) == columns and not self.settings


def _product_shape(a: Shape, b: Shape, facts: Facts) -> Shape:
    batch = facts.symbols.broadcast_shapes(a[:-2], b[:-2])
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def matmul(node: ir.Node, facts: Facts) -> Fact:
    a, b = facts[node.inputs[0]], facts[node.inputs[1]]
    dtype = a.dtype or b.dtype
    known = a.shape is not None and b.shape is not None
    return Fact(dtype, _product_shape(need(a.shape), need(b.shape), facts) if known else None)


def linear_shape(node: ir.Node, facts: Facts) -> list[Fact]:
    """A second output holds the pre-activation."""
    a, b = (facts.shape(value) for value in node.inputs[:2])
    if a is None or b is None:
        return [Fact(facts.dtype(node.inputs[0]) or facts.dtype(node.inputs[1]))] * 2
    return [like_input(node, facts, flagged_product(node, a, b, facts))] * 2


def flagged_product(node: ir.Node, a: Shape, b: Shape, facts: Facts) -> Shape:
    """The shape of a product whose attributes may transpose its operands."""
    a, b = (
        tuple(dims[axis] for axis in _order(node, side, len(dims)))
        for dims, side in ((a, "A"), (b, "B"))
    )
    return _product_shape(a, b, facts)


def _order(node: ir.Node, side: str, rank: int) -> list[int]:
    """The order into which a product's flags bring the axes of its operand "A" or "B"."""
    order = list(range(rank))
    if attribute(node, f"transBatch{side}"):
        order = [*order[1:-1], 0, order[-1]]
    return [*order[:-2], *order[:-3:-1]] if attribute(node, f"trans{side}") else order


def linear_parts(node: ir.Node, build: Speller) -> Results:
    linear = Linear.of(node)
    # A computed matrix is a bias only in a Gemm; added, it would pass for a residual.
    if linear.settings or (linear.is_gemm(build) and build.facts.rank(linear.bias) == 2):
        biased = linear.as_node("Gemm", build).outputs[0]
    else:
        biased = build.op("Add", build.op("MatMul", linear.a, linear.b), linear.bias)
    return linear.activated(biased, build), biased


def scaled_matmul(node: ir.Node, build: Speller) -> Results:
    is_flagged = any(attribute(node, name) for name in node.attributes if "trans" in name)
    if is_flagged and min(len(build.shape(x)) for x in node.inputs) < 2:
        raise DeclinedError("beside a vector, the kernel does not transpose as its flags say")
    sides = (
        build.transpose(x, _order(node, side, len(build.shape(x))))
        if attribute(node, f"trans{side}") or attribute(node, f"transBatch{side}")
        else x
        for x, side in zip(operands(node), "AB", strict=True)
    )
    y = build.op("MatMul", *sides)
    return build.op("Mul", y, build.like(attribute(node, "alpha", 1.0), y))


def activated_gemm(node: ir.Node, build: Speller) -> Results:
    linear = Linear.of(node)
    y = linear.as_node("Gemm", build).outputs[0]
    names = _GEMM_ACTIVATIONS.get(linear.activation, ())
    numbers = {name: attribute(node, f"activation_{name}") for name in names}
    return build.op(linear.activation, y, **numbers) if linear.activation else y


define("MatMul", matmul, DENSE)
# From opset 29 on, its first operand may have any rank.
define("Gemm", linear_shape, DENSE, _GEMM_SETTINGS, opsets=range(7, 29), inputs=3)
define(
    "private.Linear", linear_shape, DENSE, f"activation {_GEMM_SETTINGS}", expansion=linear_parts
)
define(
    " ".join(LINEAR_FUNCTIONS),
    linear_shape,
    Trait.PRODUCT | Trait.FUNCTION,
    _GEMM_SETTINGS,
    expansion=linear_parts,
)
for name, batched in (("ms.FusedMatMul", "transBatchA transBatchB"), ("ms.TransposeMatMul", "")):
    settings = f"alpha transA transB {batched}"
    define(name, linear_shape, Trait.PRODUCT, settings, inputs=2, expansion=scaled_matmul)
define(
    "ms.FusedGemm",
    linear_shape,
    attributes=f"{_GEMM_SETTINGS} activation_alpha activation_beta activation_gamma",
    values={"activation": tuple(_GEMM_ACTIVATIONS)},
    inputs=3,
    expansion=activated_gemm,
)
