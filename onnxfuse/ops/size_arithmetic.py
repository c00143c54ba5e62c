"""Follows the elements of small integer tensors through shape arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import ENDLESS, Dim, divide, nonnegative, product, terms_of, unwieldy
from onnxfuse.graph.facts import (
    MAX_DATA,
    WHOLE_FLOATS,
    Array,
    Fact,
    Facts,
    array_of,
    as_data,
    fixed,
)
from onnxfuse.graph.movement import MOVING, move
from onnxfuse.graph.nodes import attribute, kind, operands
from onnxfuse.ops.definition import need

_LONG_AXIS = 1 << 16
_EXACT_FOR_SIZES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_KEEPING_WHOLE = MOVING | {"Cast", "Floor", "Ceil", "Round", "Add", "Sub", "Mul", "Div"}
_MAX_FLOAT_STEPS = 8


def _less(a: Dim, b: Dim) -> int:
    return 1 if nonnegative(b - a - 1) else need(0 if nonnegative(a - b) else None)


def _equal(a: Dim, b: Dim) -> int:
    apart = nonnegative(a - b - 1) or nonnegative(b - a - 1)
    return 1 if a == b else need(0 if apart else None)


def _where(condition: Dim, a: Dim, b: Dim) -> Dim:
    return a if need(fixed([condition]))[0] else b


def _arithmetic(op: str, facts: Facts) -> Callable[..., Dim] | None:
    def quotient(a: Dim, b: Dim) -> Dim:
        if nonnegative(a) and nonnegative(b) and b != 0:
            return facts.symbols.floor_divide(a, b)
        return need(divide(a, b))

    def smaller(a: Dim, b: Dim) -> Dim:
        need((nonnegative(a) and nonnegative(b)) or None)
        return facts.symbols.minimum(a, b)

    def larger(a: Dim, b: Dim) -> Dim:
        if nonnegative(a - b) or nonnegative(b - a):
            return a if nonnegative(a - b) else b
        need(nonnegative(a) or nonnegative(b) or None)
        return facts.symbols.derived(max, a, b)

    table: dict[str, Callable[..., Dim]] = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Div": quotient,
        "Min": smaller,
        "Max": larger,
        "Equal": _equal,
        "Less": _less,
        "Greater": lambda a, b: _less(b, a),
        "LessOrEqual": lambda a, b: 1 - _less(b, a),
        "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
        "Where": _where,
    }
    return table.get(op)


def whole_numbers(value: ir.Value, facts: Facts, depth: int = 0) -> Array | None:
    """The data of a value, also of floats that hold sizes of images or texts, all below 2²⁴."""
    node, fact, array = value.producer(), facts[value], array_of(value)
    shape = fixed(fact.shape)
    if fact.dtype not in _EXACT_FOR_SIZES or shape is None or math.prod(shape) > MAX_DATA:
        return fact.data
    if array is not None:
        is_whole = np.all((np.abs(array) < WHOLE_FLOATS) & (array == np.floor(array)))
        return array.astype(np.int64).astype(object) if is_whole else None
    if node is None or depth > _MAX_FLOAT_STEPS or kind(node) not in _KEEPING_WHOLE:
        return None
    op, arrays = (
        kind(node),
        [need(whole_numbers(each, facts, depth + 1)) for each in operands(node)],
    )
    if op in MOVING:
        shapes = [need(fixed(facts.shape(each))) for each in node.outputs]
        return move(node, arrays, shapes, facts)[value.index() or 0]
    function = divide if op == "Div" else _arithmetic(op, facts)
    data = _each(function, arrays) if function else arrays[0]
    factors = (sum(abs(factor) for _, factor in terms_of(need(dim))) for dim in data.flat)
    is_short = fact.dtype == ir.DataType.DOUBLE or not any(map(facts.may_be_long, data.flat))
    return data if is_short and max(factors, default=0) < _LONG_AXIS else None


def float_steps(value: ir.Value, facts: Facts) -> list[ir.Node]:
    """The nodes that carried sizes as floats to a value whose `whole_numbers` are known."""
    values = [value] * (facts[value].data is None)
    for each in values:
        sources = operands(node) if (node := each.producer()) else ()
        values += [x for x in dict.fromkeys(sources) if facts[x].data is None and x not in values]
    return [node for each in values if (node := each.producer())]


def follow(node: ir.Node, results: list[Fact], facts: Facts) -> list[Array] | None:
    """The data of a node's outputs, whose shapes are small and fixed."""
    op, values = kind(node), operands(node)
    known = [whole_numbers(value, facts) if op == "Cast" else facts[value].data for value in values]
    shapes = [need(fixed(result.shape)) for result in results]
    arrays = [need(data) for data in known]
    if op in MOVING:
        outputs = move(node, arrays, shapes, facts)
    elif op == "Cast":
        to_bool = results[0].dtype == ir.DataType.BOOL
        outputs = [_each(lambda dim: 1 - _equal(dim, 0), arrays) if to_bool else arrays[0]]
    elif op == "ConstantOfShape":
        outputs = [np.full(shapes[0], int(attribute(node, "value").numpy().item()), object)]
    elif op == "ReduceProd" and arrays[0].ndim == 1 and facts.reduced_axes(node) == (-1,):
        outputs = [as_data(product(arrays[0])).reshape(shapes[0])]
    elif (function := _arithmetic(op, facts)) and len(arrays) == {"Neg": 1, "Where": 3}.get(op, 2):
        outputs = [_each(function, arrays)]
    else:
        return None
    limit = ENDLESS if results[0].dtype == ir.DataType.INT32 else 2**63 - 1
    for dim in (dim for output in outputs for dim in output.flat):
        # A size times a large factor can wrap around.
        factors = (abs(factor) * (_LONG_AXIS if names else 1) for names, factor in terms_of(dim))
        if unwieldy(dim) or sum(factors) > limit + (dim == -limit - 1):
            return None
    return outputs


def _each(function: Callable[..., Dim | None], arrays: list[Array]) -> Array:
    spread = np.broadcast_arrays(*arrays)
    elements = [function(*dims) for dims in zip(*(array.flat for array in spread), strict=True)]
    return as_data(elements).reshape(spread[0].shape)
