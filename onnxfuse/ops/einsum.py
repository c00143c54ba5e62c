"""Einsum, whose operands broadcast along each letter that they share."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute
from onnxfuse.ops.definition import Trait, define, like_input, need, shape_of


def einsum(node: ir.Node, facts: Facts) -> Fact:
    terms, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    batch: Shape = ()
    for index, term in enumerate(terms.split(",")):
        shape, (before, _, after) = shape_of(node, facts, index), term.partition("...")
        middle = slice(len(before), len(shape) - len(after))
        batch = facts.symbols.broadcast_shapes(batch, shape[middle])
        for letter, size in zip(
            before + after, shape[: middle.start] + shape[middle.stop :], strict=True
        ):
            sizes[letter] = facts.symbols.broadcast(sizes.get(letter, 1), size)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in sizes if terms.count(letter) == 1))
    before, dots, after = result.partition("...")
    leading, trailing = ([need(sizes.get(letter)) for letter in part] for part in (before, after))
    return like_input(node, facts, (*leading, *(batch if dots else ()), *trailing))


define("Einsum", einsum, Trait.PRODUCT, "equation")
