"""`--keep-float`: finds the user's layers in the rewritten model, and marks them for the modes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import onnx_ir as ir

from onnxfuse.engine.journal import Origin
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import matching
from onnxfuse.graph.layers import all_nodes, layer_names, names_of, own_names, weights_of
from onnxfuse.graph.nodes import kind, made_by, operands, walk

REASON = "named by --keep-float"
_MARK = "onnxfuse.keep_float"


def is_kept(node: ir.Node) -> bool:
    """The mark on a weight outlasts a rewrite of its readers."""
    return _MARK in node.meta or any(map(is_kept_weight, weights_of(node)))


def is_kept_weight(weight: ir.Value) -> bool:
    return _MARK in weight.meta


def keep_float(
    patterns: Sequence[str], original: ir.Model, model: ir.Model, origins: Mapping[ir.Node, Origin]
) -> None:
    """Mark the nodes of `model` that stand for matching nodes of `original`, or match themselves.

    Raises InputError for a pattern that matches nothing.
    """
    known = sorted(layer_names(original) | layer_names(model))
    named = {name for pattern in patterns for name in _matches(pattern, known)}
    wanted = set(named)
    for node in all_nodes(original):
        if not named.isdisjoint(names_of(node)):
            wanted.update(name for each in _with_its_product(node) for name in own_names(each))
    for node in walk(model.graph):
        replaced = origins[node].nodes if node in origins else ()
        if node.op_type in named or not wanted.isdisjoint((*own_names(node), *replaced)):
            for meta in (node.meta, *(weight.meta for weight in weights_of(node))):
                meta[_MARK] = True


def _with_its_product(node: ir.Node) -> list[ir.Node]:
    """PyTorch names the bias of a Linear after its module, and leaves the matrix without a name."""
    inputs = operands(node) if kind(node) == "Add" else []
    has_a_bias = any(each.is_initializer() for each in inputs)
    return [node, *filter(None, (made_by(each, "MatMul") for each in inputs if has_a_bias))]


def _matches(pattern: str, known: Sequence[str]) -> Sequence[str]:
    if found := matching(pattern, known):
        return found
    inside = f"*{pattern}*"
    near = [inside] if pattern and matching(inside, known) else get_close_matches(pattern, known, 1)
    hint = "".join(f"; did you mean '{each}'?" for each in near)
    raise InputError(f"--keep-float: no node, op, result or weight matches '{pattern}'{hint}")
