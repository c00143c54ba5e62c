"""The Transposes that are left beside a product go into its flags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.graph.movement import LAYOUT, swaps_last_axes
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.ops import DEQUANTIZE
from onnxfuse.rules.attention.obstacles import gives_scores

_GEMM_WITHOUT_BIAS_SINCE = 11
_MAX_DECODING_STEPS = 4


def _is_weight(value: ir.Value, depth: int = 0) -> bool:
    """A constant, or what is made of one at load."""
    node = made_by(value, *LAYOUT, *DEQUANTIZE, "Cast", "Mul")
    if node is None or depth > _MAX_DECODING_STEPS:
        return tensor_of(value) is not None
    return all(_is_weight(each, depth + 1) for each in operands(node))


def _unswapped(value: ir.Value, reader: ir.Node, facts: Facts) -> ir.Value:
    """What a Transpose of the last two axes was given, if nothing else needs its result."""
    swap, rank = made_by(value, "Transpose"), facts.rank(value) or 0
    if swap is None or links.only_reader(value) is not reader or _is_weight(value):
        return value
    is_swap = swaps_last_axes(swap, rank) and swap.graph is reader.graph
    return operands(swap)[0] if is_swap else value


def _kernel(ranks: Sequence[int | None], like: ir.Value, build: Builder) -> str:
    is_gemm = ranks == [2, 2] and build.facts.opset >= _GEMM_WITHOUT_BIAS_SINCE
    return build.target.choose(build.facts.dtype(like), "Gemm" if is_gemm else "ms.FusedMatMul")


@rule("transposed-operands", "MatMul Gemm ms.FusedMatMul")
def transposed_operands(node: ir.Node, build: Builder) -> Replacement:
    """A Transpose of a product's operand goes into the flags of Gemm or FusedMatMul."""
    facts, given = build.facts, operands(node)[:2]
    sources, ranks = [_unswapped(x, node, facts) for x in given], [*map(facts.rank, given)]
    # Attention that was declined stays in the form in which other flags may let it fuse.
    if sources == given or min(rank or 0 for rank in ranks) < 2 or gives_scores(node):
        return None
    if any(made_by(x, *DEQUANTIZE) for x in sources):
        return None  # Runtimes run that as a MatMul on integers.
    flags = {
        name: int(bool(attribute(node, name)) != (source is not x)) or None
        for name, source, x in zip(("transA", "transB"), sources, given, strict=True)
    }
    build.claim(node)
    if kind(node) != "MatMul":
        is_plain = not any(attribute(node, f"transBatch{side}") for side in "AB")
        inputs = [*sources, *node.inputs[2:]]
        return build.copy(node, inputs, **flags).outputs[0] if is_plain else None
    kernel = _kernel(ranks, given[0], build)
    # Quantizers know no FusedMatMul, so a weight stays with its MatMul.
    if kernel != "Gemm" and any(map(_is_weight, given)):
        return None
    return build.op(kernel, *sources, **flags)


@rule("transposed-operands", "Transpose")
def transposed_result(swap: ir.Node, build: Builder) -> Replacement:
    """(A·B)ᵀ is Bᵀ·Aᵀ."""
    facts, product = build.facts, made_by(swap.inputs[0], "MatMul", "Gemm", "ms.FusedMatMul")
    if product is None or len(product.inputs) != 2 or gives_scores(product):
        return None
    a, b = operands(product)
    ranks = [facts.rank(each) or 0 for each in (a, b)]
    if min(ranks) < 2 or not swaps_last_axes(swap, max(ranks)) or _is_weight(a) or _is_weight(b):
        return None
    if any(attribute(product, f"transBatch{side}") for side in "AB"):
        return None
    build.claim(product, swap)
    flags = {f"trans{x}": int(not attribute(product, f"trans{y}")) or None for x, y in ("AB", "BA")}
    kernel = _kernel(ranks, a, build) if kind(product) == "MatMul" else kind(product)
    return build.op(kernel, b, a, alpha=attribute(product, "alpha"), **flags)


RULES = (transposed_operands, transposed_result)
# A flag that this clears may let the GEMM rules take the node.
of_gemm = replace(transposed_operands, roots=frozenset({"Gemm"}))
