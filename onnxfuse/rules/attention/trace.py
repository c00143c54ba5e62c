"""Follows a Softmax back to the product of queries and keys, and on to the one with values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.structure import constant, exactly, first_match, result_of
from onnxfuse.graph import links
from onnxfuse.graph.bounds import uniform
from onnxfuse.graph.dims import padded
from onnxfuse.graph.facts import FLOATS, Facts, array_of, scalar_of
from onnxfuse.graph.movement import MOVING, RESHAPES, swaps_last_axes
from onnxfuse.graph.nodes import attribute, kind, operands

_MAX_STEPS = 10


@dataclass(frozen=True)
class ScoreStep:
    """A node between the product and the Softmax, and the input at which the scores enter."""

    node: ir.Node
    entry: int

    @property
    def other(self) -> ir.Value:
        return operands(self.node)[3 - self.entry if kind(self.node) == "Where" else 1 - self.entry]


def score_entries(node: ir.Node, facts: Facts) -> list[int]:
    op, inputs = kind(node), node.inputs
    if op in ("Add", "Sum", "Max") and len(inputs) == 2:
        return [0, 1]
    if op == "Mul":
        return [
            index
            for index in (0, 1)
            if is_by_row_or_key(inputs[1 - index], facts) or is_switch(inputs[1 - index], facts)
        ]
    if op == "Where":
        return [1, 2]
    if op == "Sub" or (op == "Div" and _is_single(inputs[1], facts)):
        return [0]
    if op == "Cast":
        return [0] if facts.dtype(inputs[0]) in FLOATS else []
    return [0] if op in RESHAPES and _regroups_leading_axes(node, facts) else []


def is_switch(factor: ir.Value | None, facts: Facts, depth: int = 0) -> bool:
    """Whether it is sure to hold only ones and zeros."""
    if factor is None or facts.dtype(factor) == ir.DataType.BOOL:
        return factor is not None
    if (numbers := array_of(factor)) is not None:
        return bool(np.all((numbers == 0) | (numbers == 1)))
    node = factor.producer()
    if node is None or depth > _MAX_STEPS:
        return False
    if kind(node) == "ConstantOfShape":
        return uniform(factor, facts) in (0, 1)
    if kind(node) in ("Mul", "Concat"):
        return all(is_switch(each, facts, depth + 1) for each in node.inputs)
    is_complement = kind(node) == "Sub" and scalar_of(node.inputs[0]) == 1
    keeps = kind(node) in MOVING | {"Cast", "Trilu"}
    return (keeps or is_complement) and is_switch(node.inputs[is_complement], facts, depth + 1)


def is_by_row_or_key(factor: ir.Value | None, facts: Facts) -> bool:
    """Such a factor can go into the queries or into the keys."""
    shape = facts.shape(factor)
    return shape is not None and 1 in padded(shape, 2)[-2:]


def _is_single(value: ir.Value | None, facts: Facts) -> bool:
    shape = facts.shape(value)
    return shape is not None and all(size == 1 for size in shape)


def _regroups_leading_axes(node: ir.Node, facts: Facts) -> bool:
    before, after = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])
    return before is not None and after is not None and len(after) > 1 and before[-2:] == after[-2:]


def to_product(scores: ir.Value, facts: Facts) -> tuple[ir.Node, list[ScoreStep]] | None:
    """The nearest MatMul that the scores come from, and the steps from there, first step first."""
    paths: list[tuple[ir.Value, list[ScoreStep]]] = [(scores, [])]
    seen = {scores}
    for value, steps in paths:
        node = value.producer()
        if node is None:
            continue
        if kind(node) == "MatMul" and (not steps or _is_wide_enough(value, scores, facts)):
            return node, steps
        for entry in score_entries(node, facts) if len(steps) < _MAX_STEPS else ():
            if (source := operands(node)[entry]) not in seen:
                seen.add(source)
                paths.append((source, [ScoreStep(node, entry), *steps]))
    return None


def _is_wide_enough(product: ir.Value, scores: ir.Value, facts: Facts) -> bool:
    """A product with one row or column where the scores have many is a bias, such as ALiBi's."""
    own, full = facts.shape(product), facts.shape(scores)
    if own is None or full is None:
        return True
    return all(a != 1 or b == 1 for a, b in zip(own[:-3:-1], full[:-3:-1], strict=False))


def is_nan_guard(node: ir.Node, probabilities: ir.Value) -> bool:
    """Where(IsNaN(p), 0, p)."""
    p = exactly(probabilities)
    guard = result_of("Where", result_of("IsNaN", p), constant(0), p)
    return first_match(guard, node.outputs[0]) is not None


def _as_right_operand(swap: ir.Node, facts: Facts) -> ir.Node | None:
    """The MatMul of V·Pᵀ, as models with their channels first write it."""
    rank = facts.rank(swap.inputs[0]) or 0
    if kind(swap) != "Transpose" or not swaps_last_axes(swap, rank):
        return None
    readers = (each for each in links.readers(swap.outputs[0]) if kind(each) == "MatMul")
    return next((each for each in readers if each.inputs[0] is not swap.outputs[0]), None)


def to_values(probabilities: ir.Value, facts: Facts, depth: int = 0) -> list[ir.Node] | None:
    """The nodes from the Softmax's output to the MatMul that weights the values, which is last."""
    for reader in links.readers(probabilities) if depth < _MAX_STEPS else ():
        op = kind(reader)
        if op == "MatMul" and reader.inputs[0] is probabilities:
            return [reader]
        if last := _as_right_operand(reader, facts):
            return [reader, last]
        passed = [reader]
        if is_nan_guard(reader, probabilities):
            passed.insert(0, reader.inputs[0].producer())  # type: ignore[union-attr,arg-type]
        elif op == "Cast":
            if attribute(reader, "to") not in FLOATS:
                continue
        elif op not in RESHAPES or reader.inputs[0] is not probabilities:
            continue
        if rest := to_values(reader.outputs[0], facts, depth + 1):
            return passed + rest
    return None
