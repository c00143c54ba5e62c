"""Attention whose mask is applied after the Softmax, which is then normalised once more."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, scalar_of
from onnxfuse.graph.nodes import attribute, made_by, operands
from onnxfuse.rules.attention.trace import to_product


def _if_positive(value: ir.Value, facts: Facts) -> tuple[ir.Value, ir.Value, list[ir.Node]] | None:
    """Where(total > 0, x, constant), as x, the total, and the nodes."""
    choice = made_by(value, "Where")
    test = choice and made_by(choice.inputs[0], "Greater")
    if (
        not choice
        or not test
        or scalar_of(test.inputs[1]) != 0
        or facts.rank(choice.inputs[2]) != 0
    ):
        return None
    return operands(choice)[1], operands(test)[0], [choice, test]


@rule("attention", "MatMul")
def renormalised(node: ir.Node, build: Builder) -> Replacement:
    """(p·m / Σ p·m)·V is p·(m·V) / p·m, which leaves the Softmax one reader."""
    facts, (weights, values) = build.facts, operands(node)
    outer = _if_positive(weights, facts)
    division = made_by(outer[0] if outer else weights, "Div")
    if division is None:
        return None
    masked, divisor = operands(division)
    inner = _if_positive(divisor, facts)
    total = inner[0] if inner else divisor
    adding, masking = made_by(total, "ReduceSum"), made_by(masked, "Mul")
    if (
        not adding
        or not masking
        or adding.inputs[0] is not masked
        or facts.reduced_axes(adding) != (-1,)
    ):
        return None
    probabilities, keep = sorted(operands(masking), key=lambda each: not made_by(each, "Softmax"))
    softmax = made_by(probabilities, "Softmax")
    if (
        softmax is None
        or links.only_reader(probabilities) is None
        or not attribute(adding, "keepdims", 1)
    ):
        return None
    guards = [each for each in (outer, inner) if each]
    if any(each[1] is not total for each in guards) or (
        outer and scalar_of(outer[2][0].inputs[2]) != 0
    ):
        return None
    width, by_key = build.shape(values)[-1], build.shape(keep)[-2:-1] == (1,)
    if not by_key or not isinstance(width, int) or not to_product(operands(softmax)[0], facts):
        return None
    build.claim(node, division, adding, masking, *(each for guard in guards for each in guard[2]))

    # One more column of the values gives each row's total.
    column = build.swap(keep)
    weighted = build.op("Mul", values, column)
    widened = build.op(
        "Concat",
        weighted,
        build.expand(column, (*build.shape(weighted)[:-1], 1), weighted),
        axis=-1,
    )
    result, sums = build.split(build.op("MatMul", probabilities, widened), -1, [width, 1])
    positive = build.op("Greater", sums, build.like(0, sums))
    result = build.op(
        "Div", result, build.op("Where", positive, sums, inner[2][0].inputs[2]) if inner else sums
    )
    return build.op("Where", positive, result, build.like(0, sums)) if outer else result
