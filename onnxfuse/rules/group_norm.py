"""GroupNorm: a norm over groups of channels, which exporters write between two Reshapes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.matching import Match, formula_rule
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.structure import constant, exactly, first_match, result_of
from onnxfuse.graph import links
from onnxfuse.graph.dims import Shape, divide, padded, product
from onnxfuse.graph.facts import Array, Facts, array_of, fixed
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.rules.norm import DEVIATIONS, EPSILON, MEAN, X
from onnxfuse.targets.norm import lacking_group_norm

_NUMBERS = constant()


def _ungrouped(grouped: ir.Value, facts: Facts) -> ir.Value | None:
    """The [batch, channels, …] tensor that was reshaped to [batch, groups, …]."""
    split, shape = made_by(grouped, *RESHAPES), facts.shape(grouped)
    source = split and facts.shape(split.inputs[0])
    if split is None or not shape or not source or min(len(shape), len(source)) < 3:
        return None
    sizes = fixed([source[1], shape[1]])
    is_grouping = source[0] == shape[0] and sizes and 0 not in sizes and sizes[0] % sizes[1] == 0
    return split.inputs[0] if is_grouping else None


def _by_channel(numbers: Array, shape: Shape, channels: int) -> Array | None:
    """One number for each channel, if that is how they broadcast against `shape`."""
    own = padded(numbers.shape, len(shape))
    ends = (n for n in range(2, len(shape) + 1) if set(own[n:]) <= {1})
    end = next((n for n in ends if divide(channels, product(shape[1:n])) is not None), None)
    sizes = end and fixed(shape[1:end])
    if not sizes or own[0] != 1 or len(own) > len(shape) or not np.isfinite(numbers).all():
        return None
    if any(a not in (1, b) for a, b in zip(own[1:], sizes, strict=False)):
        return None
    spread = np.broadcast_to(numbers.reshape(fixed(own[1:end]) or ()), sizes)
    return spread.astype(np.float64).repeat(channels // spread.size)


def _fused(
    grouped: ir.Value, normed: ir.Value, parameters: list[Array], epsilon: float, build: Builder
) -> Replacement:
    """`parameters` are the scale and the bias for each group. Those that follow are taken in."""
    facts, x = build.facts, _ungrouped(grouped, build.facts)
    assert x is not None
    channels, groups = fixed([build.shape(x)[1], build.shape(grouped)[1]]) or ()
    scale, bias = (each.astype(np.float64).repeat(channels // groups) for each in parameters)
    result, merge = normed, None
    while (reader := links.only_reader(result)) and reader.graph is build.graph:
        shape = facts.shape(reader.outputs[0])
        if kind(reader) in RESHAPES and shape and shape[:2] == build.shape(x)[:2]:
            if merge:
                break
            merge = reader
        elif found := first_match(
            result_of("Mul Add", exactly(result), _NUMBERS), reader.outputs[0]
        ):
            numbers = _by_channel(
                np.asarray(array_of(found[_NUMBERS])), build.shape(result), channels
            )
            if numbers is None:
                break
            is_scale = kind(reader) == "Mul"
            scale, bias = (scale * numbers, bias * numbers) if is_scale else (scale, bias + numbers)
        else:
            break
        build.claim(reader)
        result = reader.outputs[0]
    if merge is None:
        return None
    if reason := lacking_group_norm(facts.dtype(x), build.target):
        raise DeclinedError(reason)
    inputs = x, build.like(scale, x), build.like(bias, x)
    y = build.op("private.GroupNorm", *inputs, num_groups=groups, epsilon=epsilon)
    target = facts.dims(operand(merge, 1)) if kind(merge) == "Reshape" else None
    if target is None or 0 in target[1:]:
        return {result: build.reshape(y, build.shape(result), x)}
    is_as_before = tuple(target) == build.shape(x)
    return {result: y if is_as_before else build.copy(merge, [y, merge.inputs[1]]).outputs[0]}


@rule("group-norm", "InstanceNormalization", role="fusion")
def group_norm(node: ir.Node, build: Builder) -> Replacement:
    """A norm over groups of channels, between two Reshapes → GroupNormalization."""
    grouped, *parameters = operands(node)
    arrays = [each for each in map(array_of, parameters) if each is not None]
    if len(arrays) != 2 or _ungrouped(grouped, build.facts) is None:
        return None
    build.claim(node)
    return _fused(grouped, node.outputs[0], arrays, attribute(node, "epsilon", 1e-5), build)


@formula_rule("group-norm", *((each, [(X - MEAN) / each]) for each in DEVIATIONS))
def in_arithmetic(match: Match, build: Builder) -> Replacement:
    """The same, where the norm is written out."""
    facts, grouped, means = build.facts, match[X], match.producers("mean")
    if match.result is None or _ungrouped(grouped, facts) is None or match.number(EPSILON) < 0:
        return None
    _, groups, *rest = build.shape(grouped)
    within = tuple(range(-len(rest), 0))
    if any(facts.reduced_axes(n) != within or not attribute(n, "keepdims", 1) for n in means):
        return None
    neutral = [np.full(fixed([groups]) or (), number) for number in (1, 0)]
    return _fused(grouped, match.result, neutral, match.number(EPSILON), build)


RULES = (group_norm, in_arithmetic)
