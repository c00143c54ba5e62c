"""LayerNorm and RMSNorm, recognised from their formulas."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.formula import Formula, call, number, variable
from onnxfuse.engine.matching import Match, formula_rule
from onnxfuse.engine.rule import Replacement, Rule, one_of, rule
from onnxfuse.engine.structure import anything, exactly, first_match, result_of
from onnxfuse.graph import links
from onnxfuse.graph.dims import Shape, padded
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import attribute, kind, made_by
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.spelling import ALLOWZERO_SINCE
from onnxfuse.rules.joined_norms import is_joined
from onnxfuse.targets.norm import check_kernel, loses_digits

X, SCALE, BIAS, EPSILON = variable("x"), variable("scale"), variable("bias"), number("epsilon")

MEAN = call("mean", X)
MEAN_SQUARE = call("mean", X**2)
VARIANCES = (
    call("mean", (X - MEAN) ** 2),
    MEAN_SQUARE - MEAN**2,
    call("mean", (X - MEAN) ** 2) - call("mean", X - MEAN) ** 2,
)
# Clamping a variance at 0 only undoes rounding.
DEVIATIONS = [
    call("sqrt", spelled + EPSILON)
    for each in VARIANCES
    for spelled in (each, call("positive", each))
]
RMS = call("sqrt", MEAN_SQUARE + EPSILON)

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ROWS, _PARAMETER = anything(), anything()
_CENTRED = result_of("Sub", _ROWS, result_of("ReduceMean GlobalAveragePool", _ROWS))


def affine(normed: Formula) -> list[Formula]:
    return [normed * SCALE + BIAS, normed * SCALE, normed + BIAS, normed]


def _is_parameter(value: ir.Value, x: ir.Value, axes: tuple[int, ...], build: Builder) -> bool:
    """Whether `value` varies along the normalised axes alone, and spans them."""
    shape, rank = build.facts.shape(value), build.facts.rank(x) or -axes[0]
    if shape is None or len(shape) > rank:
        return False
    full: Shape = padded(shape, rank)
    sizes = build.facts.shape(x) or full
    return all(
        size == 1 if axis not in axes else size == sizes[axis] or _pins(size, sizes[axis])
        for axis, size in enumerate(full, -rank)
    )


def _pins(size: object, unknown: object) -> bool:
    return isinstance(size, int) and size > 1 and not isinstance(unknown, int)


def _norm(op: str, match: Match, build: Builder) -> ir.Value:
    facts, x, means = build.facts, match[X], match.producers("mean")
    (axes, *others) = {facts.reduced_axes(node) for node in means}
    if others or not axes:
        raise DeclinedError("its mean and its variance are taken over different axes")
    if not all(attribute(node, "keepdims", 1) for node in means):
        raise DeclinedError("with keepdims=0 its statistics are broadcast along the wrong axis")
    if match.number(EPSILON) < 0:
        raise DeclinedError("its epsilon is negative")
    scale, bias = match.get(SCALE), match.get(BIAS)
    for value in filter(None, (scale, bias)):
        if not _is_parameter(value, x, axes, build):
            raise DeclinedError(f"'{value.name}' does not lie along the normalised axes")
    check_kernel(op, facts.dtype(x), build.target)
    # An axis of unknown size may be 1, which a parameter then widens.
    if (parameter := scale or bias) and not facts.fits_into(parameter, facts.shape(x)):
        check_kernel(op, facts.dtype(x), build.target, may_be_parts=False)
        earlier = made_by(x, "Expand")
        if earlier is None or facts.dims(earlier.inputs[1]) != [*build.shape(parameter)]:
            x = build.op("Expand", x, build.dims(build.shape(parameter), parameter))
    if facts.shape(x) is None and (scale is None or axes != tuple(range(axes[0], 0))):
        raise DeclinedError(f"the shape of '{x.name}' is not known")
    x, epsilon = _with_stored_epsilon(x, match.number(EPSILON), build)
    is_new = op == "private.LayerNorm" and not is_joined(match.nodes, axes, facts.dtype(x))
    settings = {"epsilon": epsilon, "centre": int(is_new and loses_digits(build.target)) or None}
    if fixed([build.shape(scale or bias or x)[axis] for axis in axes]) is not None:
        return build.op(op, x, scale, bias, axes=axes, **settings)
    y = _over_open_axes(op, x, axes, settings, build)
    for step, parameter in (("Mul", scale), ("Add", bias)):
        y = y if parameter is None else build.op(step, y, parameter)
    return y


def _over_open_axes(
    op: str, x: ir.Value, axes: tuple[int, ...], settings: dict[str, Any], build: Builder
) -> ir.Value:
    """The kernels refuse empty rows, so a tensor of those is handed over as no rows of one."""
    check_kernel(op, build.facts.dtype(x), build.target, may_be_parts=False)
    if not build.can_use_opset(ALLOWZERO_SINCE, "a norm over an axis that may be empty"):
        raise DeclinedError("its axis may be empty, which the kernel refuses")
    rank = len(build.shape(x))
    order = sorted(range(rank), key=lambda axis: axis - rank in axes)
    x = build.transpose(x, order)
    width = build.dims([math.prod(build.shape(x)[-len(axes) :])], x)
    is_empty = build.cast(build.op("Equal", width, build.const([0])), ir.DataType.INT64)
    flat = build.op("Concat", build.const([-1]), build.op("Add", width, is_empty), axis=0)
    y = build.op(op, build.op("Reshape", x, flat), None, None, axes=(-1,), **settings)
    y = build.reshape(y, build.shape(x), x)
    return build.transpose(y, [order.index(axis) for axis in range(rank)])


def _with_stored_epsilon(x: ir.Value, epsilon: float, build: Builder) -> tuple[ir.Value, float]:
    """The attribute is a float32. In float64, scaling x makes up for the digits that it drops."""
    if build.facts.dtype(x) != ir.DataType.DOUBLE or float(np.float32(epsilon)) == epsilon:
        return x, epsilon
    # The factor is about 2, since onnxruntime would remove one that rounds to 1.
    stored = float(np.float32(4 * epsilon))
    if not stored or math.isinf(stored):
        raise DeclinedError("its epsilon does not fit a float32")
    # Before a Transpose, a weight can take the factor in.
    swap = made_by(x, "Transpose")
    scaled = build.op(
        "Mul", swap.inputs[0] if swap else x, build.like(math.sqrt(stored / epsilon), x)
    )
    return build.copy(swap, [scaled]).outputs[0] if swap else scaled, stored


@formula_rule("layernorm", *((each, affine((X - MEAN) / each)) for each in DEVIATIONS))
def layernorm(match: Match, build: Builder) -> ir.Value:
    """(x − mean)/√(variance + ε)·scale + bias → LayerNormalization."""
    return _norm("private.LayerNorm", match, build)


@formula_rule("rmsnorm", (RMS, [X / RMS * SCALE, X / RMS]))
def rmsnorm(match: Match, build: Builder) -> ir.Value | None:
    """x/√(mean(x²) + ε)·scale → RMSNormalization."""
    if first_match(_CENTRED, match[X]):
        return None  # This is the tail of a LayerNorm, and that rule has said why it stays.
    return _norm("private.RMSNorm", match, build)


def _in_float32(op: str, match: Match, build: Builder) -> ir.Value | None:
    """The kernels keep all their statistics in float32, wherever the Casts stood."""
    facts, x = build.facts, match[X]
    if facts.dtype(x) not in _NARROW or all(kind(node) != "Cast" for node in match.nodes):
        return None
    if any(facts.dtype(node.outputs[0]) == ir.DataType.DOUBLE for node in match.nodes):
        return None
    wide = match.bind(X.factors[0], build.cast(x, ir.DataType.FLOAT), X)
    return build.cast(_norm(op, wide, build), facts.dtype(match.result))


@formula_rule("layernorm", *((each, [(X - MEAN) / each]) for each in DEVIATIONS), casts=True)
def widening_layernorm(match: Match, build: Builder) -> ir.Value | None:
    """The same, where it changes between float16 and float32 on the way."""
    return _in_float32("private.LayerNorm", match, build)


@formula_rule("rmsnorm", (RMS, [X / RMS]), casts=True)
def widening_rmsnorm(match: Match, build: Builder) -> ir.Value | None:
    """The same, where it changes between float16 and float32 on the way."""
    return None if first_match(_CENTRED, match[X]) else _in_float32("private.RMSNorm", match, build)


def _without_casts(name: str, op: str, kernel: str, steps: tuple[str, ...]) -> Rule:
    normed = result_of(op, result_of("Cast", _ROWS))

    @rule(name, op, role="fusion")
    def without_casts(node: ir.Node, build: Builder) -> Replacement:
        """The kernels take float16 and keep their statistics in float32, as the Casts did."""
        facts, narrowing = build.facts, links.only_reader(node.outputs[0])
        found = first_match(result_of("Cast", normed), narrowing.outputs[0] if narrowing else None)
        if narrowing is None or found is None or len(node.inputs) > 1:
            return None
        x, result = found[_ROWS], narrowing.outputs[0]
        narrow = facts.dtype(x)
        if facts.dtype(node.outputs[0]) != ir.DataType.FLOAT or facts.dtype(result) != narrow:
            return None
        if narrow not in _NARROW:
            return None
        if not build.target.runs(kernel, narrow) or fixed(build.shape(x)[-1:]) is None:
            return None
        build.claim(node, narrowing)
        parameters: list[ir.Value | None] = []
        for step in steps:
            reader = links.only_reader(result)
            if reader is None or reader.graph is not node.graph:
                break
            found = first_match(result_of(step, exactly(result), _PARAMETER), reader.outputs[0])
            if found is None or (other := found[_PARAMETER]) is result:
                break
            if not _is_parameter(other, x, tuple(attribute(node, "axes")), build):
                break
            if not facts.fits_into(other, facts.shape(x)):
                break
            build.claim(reader)
            parameters.append(other)
            result = reader.outputs[0]
        return {result: build.copy(node, [x, *parameters]).outputs[0]}

    return without_casts


RULES = (
    one_of(layernorm, widening_layernorm),
    one_of(rmsnorm, widening_rmsnorm),
    _without_casts("layernorm", "private.LayerNorm", "LayerNormalization", ("Mul", "Add")),
    _without_casts("rmsnorm", "private.RMSNorm", "RMSNormalization", ("Mul",)),
)
