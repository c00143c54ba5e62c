"""Finds the outputs whose rows are the very tokens that an attention takes as its keys.

A size or a name does not tell: a decoder's target may be as long as its source.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import FLOATS, Facts
from onnxfuse.graph.nodes import operands
from onnxfuse.ops.positions import is_plain_attention, operand_axes
from onnxfuse.rules.skip.masks import mask_work
from onnxfuse.rules.skip.reads import is_costly

Axis = tuple[ir.Value, int]


def key_origins(attentions: Iterable[ir.Node], facts: Facts) -> set[Axis]:
    return _trace([(operands(node)[1], 2) for node in attentions], facts)[0]


def token_outputs(
    graph: ir.Graph, mask: ir.Value, tokens: Shape, keys: set[Axis], facts: Facts
) -> list[ir.Value]:
    """The outputs [batch, length, width] that hold a computed row for each of the keys."""
    found = []
    for value in dict.fromkeys(graph.outputs):
        shape = facts.shape(value) or ()
        if len(shape) == 3 and shape[:2] == tokens and facts.dtype(value) in FLOATS:
            origins, costly = _trace([(value, 1)], facts)
            if costly and origins & keys and origins <= {*keys, (mask, 1)}:
                found.append(value)
    return found


def token_inputs(graph: ir.Graph, tokens: Shape, keys: set[Axis], facts: Facts) -> list[ir.Value]:
    """The inputs that the keys are made from. Two that are broadcast together share one origin."""
    found = list(dict.fromkeys(value for value, _ in keys))
    seen = set(found)
    for value in found:
        if (node := value.producer()) and node.op_type != "Shape":
            found += (new := [each for each in operands(node) if each not in seen])
            seen.update(new)
    named = tuple(map(facts.symbols.nominal, tokens))
    return [v for v in graph.inputs if v in seen and (facts.nominal(v) or ())[:2] == named]


def _trace(starts: list[Axis], facts: Facts) -> tuple[set[Axis], bool]:
    """Where these axes begin in the data, and whether any costly work lies on the way."""
    origins: set[Axis] = set()
    pending, seen, costly = list(starts), set(starts), False
    while pending:
        value, axis = pending.pop()
        node = value.producer()
        axes = operand_axes(node, axis, facts, by_token=True) if node else None
        if node is None or axes is None:
            work = mask_work(value)
            # Weights and tables of positions belong to no sequence.
            if work is None or any(each.const_value is None for each in work[1]):
                origins.add((value, axis))
            continue
        costly |= is_costly(node)
        for index, own in axes.items():
            source = node.inputs[index]
            # The rows of an attention are its queries, whatever their mask is made from.
            if source and (source, own) not in seen and not (index and is_plain_attention(node)):
                seen.add((source, own))
                pending.append((source, own))
    return origins, costly
