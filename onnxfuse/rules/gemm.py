"""The catalog of GEMM epilogues: a bias, and then perhaps one activation."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, Rule, rule
from onnxfuse.engine.structure import anything, matches, result_of
from onnxfuse.graph import links
from onnxfuse.graph.facts import FLOATS, Facts
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import DeclinedError, Trait, having
from onnxfuse.ops.products import Linear
from onnxfuse.targets.gemm import check_kernel

_GELUS = "private.Gelu Gelu ms.Gelu ms.BiasGelu ms.FastGelu"
_LISTED = ("Relu", "Sigmoid", "Tanh")
_UNLISTED = having(Trait.ACTIVATION) - {*_LISTED, *_GELUS.split()}

_PRODUCT, _BIAS = result_of("MatMul Gemm"), anything()
_WITH_BIAS = result_of("Add", _PRODUCT, _BIAS)


@dataclass(frozen=True)
class _Chain:
    linear: Linear
    nodes: tuple[ir.Node, ...]


def _is_bias(value: ir.Value, product: ir.Value, facts: Facts) -> bool:
    """A parameter or a vector, as against a residual or a mask that the graph computes."""
    shape = facts.shape(value)
    if value.producer() is None and value is not product:
        return shape is not None
    return shape is not None and len(shape) <= 1


def _with_bias(product: ir.Value, bias: ir.Value, facts: Facts) -> _Chain | None:
    node = made_by(product, "MatMul", "Gemm")
    if node is None or len(operands(node)) != 2 or not _is_bias(bias, product, facts):
        return None
    return _Chain(replace(Linear.of(node), bias=bias, beta=1.0), (node,))


def _biased_product(value: ir.Value | None, facts: Facts) -> _Chain | None:
    node = made_by(value, "Add", "Gemm", "private.Linear")
    if node is None or facts.dtype(value) not in FLOATS:
        return None
    if kind(node) != "Add":
        biased = operand(node, 2) is not None and attribute(node, "beta", 1) != 0
        whole = biased and not attribute(node, "activation")
        return _Chain(Linear.of(node), (node,)) if whole else None
    chains = (_with_bias(each[_PRODUCT], each[_BIAS], facts) for each in matches(_WITH_BIAS, value))
    return next((_Chain(each.linear, (*each.nodes, node)) for each in chains if each), None)


def _fuse(chain: _Chain, build: Builder, activation: str = "", *, spill: bool = False) -> ir.Node:
    linear = replace(chain.linear, activation=activation)
    _claim(chain, build)
    check_kernel(linear, build, spill=spill)
    return linear.as_node("private.Linear", build, 1 + spill, activation=activation or None)


def _claim(chain: _Chain, build: Builder) -> None:
    facts, linear = build.facts, chain.linear
    build.claim(*chain.nodes)
    product = facts.shape(chain.nodes[0].outputs[0])
    if product is None and (facts.rank(linear.b) or 0) > 1 and kind(chain.nodes[0]) == "MatMul":
        product = build.shape(linear.b)[-1:]
    if kind(chain.nodes[0]) == "MatMul" or len(chain.nodes) > 1:
        assert linear.bias is not None
        if not facts.fits_into(linear.bias, product):
            raise DeclinedError(f"the bias '{linear.bias.name}' may be larger than the product")


@rule("gemm-bias", "Add Gemm", role="fusion")
def gemm_bias(node: ir.Node, build: Builder) -> Replacement:
    """A·B + bias → FusedMatMulBias."""
    chain = _biased_product(node.outputs[0], build.facts)
    if chain is None:
        return None
    # A Gemm is one kernel already. It takes the fused name only where that adds no node.
    if kind(node) == "Gemm" and (not (build.target.functions and chain.linear.is_foldable)):
        return None
    if not chain.linear.is_foldable:
        _claim(chain, build)
        return chain.linear.as_node("Gemm", build).outputs[0]
    return _fuse(chain, build).outputs[0]


def _epilogue(activation: str) -> Rule:
    def fuse(node: ir.Node, build: Builder) -> Replacement:
        chain = _biased_product(node.inputs[0], build.facts)
        return _fuse(chain, build, activation).outputs[0] if chain else None

    name = activation.lower()
    return Rule(
        f"gemm-bias-{name}",
        f"{name}(A·B + bias) → one node.",
        frozenset([activation]),
        fuse,
        "fusion",
    )


@rule("gemm-bias-gelu", _GELUS, role="fusion")
def gemm_bias_gelu(node: ir.Node, build: Builder) -> Replacement:
    """gelu(A·B + bias) → one node, which also returns the pre-activation if that is read."""
    x, bias = operands(node)[0], operand(node, 1)
    chain = _biased_product(x, build.facts) if bias is None else _with_bias(x, bias, build.facts)
    if chain is None:
        return None
    tanh = kind(node) == "ms.FastGelu" or attribute(node, "approximate") == "tanh"
    spill = bias is None and links.only_reader(x) is not node
    build.claim(node)
    fused = _fuse(chain, build, "FastGelu" if tanh else "Gelu", spill=spill)
    return dict(zip((node.outputs[0], x), fused.outputs, strict=False))


@rule("gemm-bias", _UNLISTED, role="fusion")
def unlisted_activation(node: ir.Node, build: Builder) -> Replacement:
    """Says why an activation after a biased product stays a node of its own."""
    if _biased_product(node.inputs[0], build.facts) is not None:
        raise DeclinedError(f"the catalog has no entry for the activation {node.op_type}")
    return None


# The longest entry wins, so the activations have their turn before the bias alone.
EPILOGUES = (*map(_epilogue, _LISTED), gemm_bias_gelu)
RULES = (gemm_bias, unlisted_activation)
