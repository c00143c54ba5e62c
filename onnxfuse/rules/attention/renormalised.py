"""Attention whose mask is applied after the Softmax, which is then normalised once more."""

from __future__ import annotations

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.structure import Found, anything, constant, either, result_of, structure_rule
from onnxfuse.graph import links
from onnxfuse.graph.nodes import attribute, operands
from onnxfuse.rules.attention.trace import to_product

_PROBABILITIES, _KEEP, _VALUES, _STAND_IN = result_of("Softmax"), anything(), anything(), anything()
_MASKED = result_of("Mul", _PROBABILITIES, _KEEP)
_TOTAL = result_of("ReduceSum", _MASKED)
# Either the divisor or the quotient may be guarded against a total of 0.
_SAFE_TOTAL = result_of("Where", result_of("Greater", _TOTAL, constant(0)), _TOTAL, _STAND_IN)
_QUOTIENT, _ZERO = result_of("Div", _MASKED, either(_SAFE_TOTAL, _TOTAL)), constant(0)
_SAFE_QUOTIENT = result_of("Where", result_of("Greater", _TOTAL, constant(0)), _QUOTIENT, _ZERO)


@structure_rule("attention", result_of("MatMul", either(_SAFE_QUOTIENT, _QUOTIENT), _VALUES))
def renormalised(found: Found, build: Builder) -> Replacement:
    """(p·m / Σ p·m)·V is p·(m·V) / p·m, which leaves the Softmax one reader."""
    facts, probabilities, keep, values = (
        build.facts,
        found[_PROBABILITIES],
        found[_KEEP],
        found[_VALUES],
    )
    adding, softmax = found.node(_TOTAL), found.node(_PROBABILITIES)
    if facts.reduced_axes(adding) != (-1,) or not attribute(adding, "keepdims", 1):
        return None
    if any(part in found and facts.rank(found[part]) != 0 for part in (_STAND_IN, _ZERO)):
        return None
    width, by_key = build.shape(values)[-1], build.shape(keep)[-2:-1] == (1,)
    if not by_key or not isinstance(width, int) or links.only_reader(probabilities) is None:
        return None
    if not to_product(operands(softmax)[0], facts):
        return None
    build.claim(*(node for node in found.nodes if node is not softmax))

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
    total = build.op("Where", positive, sums, found[_STAND_IN]) if _STAND_IN in found else sums
    result = build.op("Div", result, total)
    return build.op("Where", positive, result, found[_ZERO]) if _ZERO in found else result
