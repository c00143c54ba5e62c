"""Says what keeps a Softmax between two products from being traced as attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice, pairwise

import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import kind, label, operands
from onnxfuse.rules.attention.trace import score_entries

_MAX_NODES = 96
_ENDS = ("Softmax", "Shape", "Conv", "ConvTranspose")


def _is_product(node: ir.Node) -> bool:
    """Of matrices, also on integers or with more in one kernel."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Einsum"))


def _sources(node: ir.Node) -> Iterable[ir.Node]:
    return filter(None, (value.producer() for value in operands(node)))


def _readers(node: ir.Node) -> Iterable[ir.Node]:
    return (reader for value in node.outputs for reader in links.readers(value))


def _path(
    start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]], goal: Callable[[ir.Node], bool]
) -> list[ir.Node]:
    """From `start` to the nearest goal, both included. Empty if there is none nearby."""
    paths, seen = [[start]], {start}
    for path in paths:
        for node in islice(step(path[-1]), _MAX_NODES):
            if goal(node):
                return [*path, node]
            is_end = kind(node) in _ENDS or _is_product(node)
            if node not in seen and not is_end and len(paths) < _MAX_NODES:
                seen.add(node)
                paths.append([*path, node])
    return []


def gives_scores(product: ir.Node) -> bool:
    """Whether a Softmax and then another product follow."""
    path = _path(product, _readers, lambda node: kind(node) == "Softmax")
    return bool(path and _path(path[-1], _readers, _is_product))


def obstacle(softmax: ir.Node, facts: Facts, *, has_scores: bool) -> str | None:
    """None if it does not stand between two products. `has_scores` if those were traced."""
    before, after = (_path(softmax, step, _is_product) for step in (_sources, _readers))
    if not before or not after:
        return None
    if has_scores:
        other = next(node for node in after[1:] if kind(node) not in (*RESHAPES, "Cast"))
        if kind(other) == "MatMul":
            return f"its probabilities are the right operand of '{label(other)}'"
        return f"its probabilities go through {other.op_type} '{label(other)}', and not a MatMul"
    for node, source in pairwise(before[1:]):
        if all(operands(node)[i] not in source.outputs for i in score_entries(node, facts)):
            return f"{node.op_type} '{label(node)}' is not known to only scale or mask its scores"
    if kind(first := before[-1]) != "MatMul":
        return f"its scores come from {first.op_type} '{label(first)}', and not from a MatMul"
    return f"too many steps lie between '{label(first)}' and its Softmax, or they widen the scores"
