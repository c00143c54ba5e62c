"""GroupNorm: a norm over groups of channels, which exporters write between two Reshapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.matching import Match, formula_rule
from onnxfuse.engine.rule import Replacement, one_of, rule
from onnxfuse.engine.structure import constant, exactly, first_match, result_of
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, Shape, divide, padded, product
from onnxfuse.graph.facts import Array, Facts, array_of, fixed
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.graph.views import inverse
from onnxfuse.ops import DeclinedError
from onnxfuse.rules.norm import BIAS, DEVIATIONS, EPSILON, MEAN, SCALE, X, affine
from onnxfuse.targets.norm import lacking_group_norm

NAME = "group-norm"
_NUMBERS = constant()


def _groups(rows: Dim, shape: Shape | None) -> int | None:
    """How many groups of channels give a [batch, channels, …] tensor that many rows."""
    groups = divide(rows, shape[0]) if shape and len(shape) > 1 else None
    sizes = fixed([shape[1], groups]) if shape and groups else None
    return sizes[1] if sizes and sizes[0] and sizes[0] % sizes[1] == 0 else None


def _steps_after(value: ir.Value, graph: ir.Graph) -> list[ir.Node]:
    """The Muls and Adds of constants that alone read it, with at most one Reshape among them."""
    steps: list[ir.Node] = []
    while (reader := links.only_reader(value)) and reader.graph is graph:
        is_merge = kind(reader) in RESHAPES and all(kind(each) not in RESHAPES for each in steps)
        is_affine = first_match(result_of("Mul Add", exactly(value), _NUMBERS), reader.outputs[0])
        if not (is_merge or is_affine):
            break
        steps.append(reader)
        value = reader.outputs[0]
    return steps


def _by_channel(numbers: Array, shape: Shape, lead: Shape) -> Array | None:
    """One number for each channel, if that is how they broadcast against `shape`."""
    own, (channels,) = padded(numbers.shape, len(shape)), fixed(lead[1:]) or ()
    if len(own) > len(shape) or own[0] != 1 or not np.isfinite(numbers).all():
        return None
    if numbers.size == 1:
        return np.full(channels, numbers.item(), np.float64)
    end = max(axis for axis, size in enumerate(own) if size != 1) + 1
    sizes = fixed(shape[1:end])
    if shape[0] != lead[0] or not sizes or divide(channels, product(sizes)) is None:
        return None
    if any(a not in (1, b) for a, b in zip(own[1:], sizes, strict=False)):
        return None
    spread = np.broadcast_to(numbers.reshape(fixed(own[1:end]) or ()), sizes)
    return spread.astype(np.float64).repeat(channels // spread.size)


def _kernel(
    x: ir.Value, parameters: Sequence[Array], groups: int, epsilon: float, build: Builder
) -> ir.Value:
    scale, bias = (build.like(each, x) for each in parameters)
    return build.op("private.GroupNorm", x, scale, bias, num_groups=groups, epsilon=epsilon)


def _require_kernel(x: ir.Value, build: Builder) -> None:
    if reason := lacking_group_norm(build.facts.dtype(x), build.target):
        raise DeclinedError(reason)


def _channels_first(
    grouped: ir.Value,
    normed: ir.Value,
    first_axis: int,
    parameters: Sequence[Array],
    epsilon: float,
    build: Builder,
) -> Replacement:
    """`normed` is `grouped` normalised from `first_axis` on, with this scale and bias."""
    facts, split = build.facts, made_by(grouped, *RESHAPES)
    steps, rows = _steps_after(normed, build.graph), product(build.shape(grouped)[:first_axis])
    merge = next((each for each in steps if kind(each) in RESHAPES), None)
    if split is None or merge is None:
        return None
    # Either Reshape may have merged with a neighbour, so the other tells what the channels are.
    source, merged = operands(split)[0], merge.outputs[0]
    is_flattened = steps[-1] is merge and (facts.rank(merged) or 0) < 3
    sides = (source, merged) if is_flattened else (merged, source)
    shape = next((facts.shape(side) for side in sides if _groups(rows, facts.shape(side))), None)
    groups = _groups(rows, shape)
    if shape is None or groups is None or (groups == shape[1] and first_axis != 2):
        return None
    lead, result = shape[:2], normed
    scale, bias = (_by_channel(each, build.shape(grouped), lead) for each in parameters)
    if scale is None or bias is None:
        return None
    for step in steps:
        if step is not merge:
            (given,) = (array_of(each) for each in step.inputs if each is not result)
            if (numbers := _by_channel(np.asarray(given), build.shape(result), lead)) is None:
                break
            is_scale = kind(step) == "Mul"
            scale, bias = (scale * numbers, bias * numbers) if is_scale else (scale, bias + numbers)
        build.claim(step)
        result = step.outputs[0]
    if merge not in build.claimed:
        return None
    _require_kernel(grouped, build)
    is_ready = (facts.rank(source) or 0) > 2 and build.shape(source)[:2] == lead
    x = source if is_ready else build.reshape(grouped, (*lead, *(shape[2:] or [1])), source)
    y = _kernel(x, (scale, bias), groups, epsilon, build)
    target = facts.dims(operand(merge, 1)) if kind(merge) == "Reshape" else None
    if target is None or 0 in target[1:] or (0 in target and build.shape(grouped)[0] != lead[0]):
        return {result: build.reshape(y, build.shape(result), x)}
    is_as_before = tuple(target) == build.shape(x)
    return {result: y if is_as_before else build.copy(merge, [y, merge.inputs[1]]).outputs[0]}


@rule(NAME, "InstanceNormalization", role="fusion")
def by_instances(node: ir.Node, build: Builder) -> Replacement:
    """A norm over groups of channels, between two Reshapes → GroupNormalization."""
    grouped, *parameters = operands(node)
    rank, arrays = build.facts.rank(grouped), [*map(array_of, parameters)]
    if rank is None or any(each is None for each in arrays):
        return None
    spread = [np.reshape(each, (-1, *[1] * (rank - 2))) for each in arrays if each is not None]
    spread = [each.flat[0] if np.all(each == each.flat[0]) else each for each in spread]
    build.claim(node)
    epsilon = attribute(node, "epsilon", 1e-5)
    return _channels_first(grouped, node.outputs[0], 2, [*map(np.asarray, spread)], epsilon, build)


def _reduced(match: Match, facts: Facts) -> tuple[int, ...]:
    """The axes that all its statistics are taken over, counted from the end."""
    means = match.producers("mean")
    (axes, *others) = {facts.reduced_axes(node) for node in means}
    is_plain = all(attribute(node, "keepdims", 1) for node in means) and match.number(EPSILON) >= 0
    return axes if axes and is_plain and not others and facts.shape(match[X]) else ()


def _noting_declines(
    replace: Callable[[Match, Builder], Replacement],
) -> Callable[[Match, Builder], Replacement]:
    """The layernorm rule may take the arithmetic next, so a decline is kept with the Reshape."""

    def noting(match: Match, build: Builder) -> Replacement:
        try:
            return replace(match, build)
        except DeclinedError as reason:
            if split := match[X].producer():
                build.workspace.journal.decline(NAME, split, str(reason))
            return None

    return noting


@formula_rule(NAME, *((each, [(X - MEAN) / each]) for each in DEVIATIONS))
@_noting_declines
def in_arithmetic(match: Match, build: Builder) -> Replacement:
    axes = _reduced(match, build.facts)
    if match.result is None or not axes or axes != tuple(range(axes[0], 0)):
        return None
    first_axis, neutral = len(build.shape(match[X])) + axes[0], (np.array(1), np.array(0))
    return _channels_first(
        match[X], match.result, first_axis, neutral, match.number(EPSILON), build
    )


@formula_rule(NAME, *((each, affine((X - MEAN) / each)) for each in DEVIATIONS))
@_noting_declines
def channels_last(match: Match, build: Builder) -> Replacement:
    """On [batch, …, groups, channels of a group], as Keras writes it."""
    split, shape = made_by(match[X], "Reshape"), build.facts.shape(match[X]) or ()
    source, sizes = build.facts.shape(split.inputs[0]) if split else None, fixed(shape[-2:])
    rank = len(shape) - 1
    if split is None or not source or not sizes or rank < 3 or len(source) != rank:
        return None
    within = (*range(-rank, -2), -1)
    if _reduced(match, build.facts) != within or (source[0], source[-1]) != (
        shape[0],
        product(sizes),
    ):
        return None
    parameters = []
    for part, neutral in ((SCALE, 1), (BIAS, 0)):
        numbers = np.array(neutral) if match.get(part) is None else array_of(match[part])
        own = () if numbers is None else padded(numbers.shape, rank + 1)
        fits = all(a in (1, b) for a, b in zip(own, (*[1] * (rank - 1), *sizes), strict=False))
        if numbers is None or len(own) > rank + 1 or not fits:
            return None
        parameters.append(np.broadcast_to(numbers.reshape(fixed(own[-2:]) or ()), sizes).ravel())
    _require_kernel(match[X], build)
    order = [0, rank - 1, *range(1, rank - 1)]
    x = build.transpose(operands(split)[0], order)
    y = build.transpose(
        _kernel(x, parameters, sizes[0], match.number(EPSILON), build), inverse(order)
    )
    return build.copy(split, [y, split.inputs[1]]).outputs[0]


RULES = (by_instances, one_of(in_arithmetic, channels_last))
