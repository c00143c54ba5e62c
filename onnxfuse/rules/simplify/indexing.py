"""Ops that are handed sizes or indices which say no more than a constant would."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.dims import Shape, divide, padded, product
from onnxfuse.graph.facts import Facts, array_of, fixed, tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, made_by, operand, operands
from onnxfuse.ops.definition import NotInferableError, need
from onnxfuse.ops.size_arithmetic import float_steps, whole_numbers
from onnxfuse.ops.windows import crops, scales_input, stretches

_REDUCED_BY = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MAX_INDICES = 1 << 24


@rule("resize-scales", "Resize")
def resize_scales(node: ir.Node, build: Builder) -> Replacement:
    """A Resize to computed multiples of its input's sizes gets constant scales."""
    x, sizes = operands(node)[0], operand(node, 3)
    wanted, shape = build.facts.dims(sizes), build.shape(x)
    if wanted is None or tensor_of(sizes) is not None:
        return None
    if crops(node) or not stretches(node) or any(map(build.facts.may_be_long, wanted)):
        return None
    own = [shape[axis] for axis in attribute(node, "axes", range(len(shape)))]
    factors = [divide(new, old) for new, old in zip(wanted, own, strict=False)]
    if len(wanted) != len(own) or not all(isinstance(each, int) and each > 0 for each in factors):
        return None
    scales = build.const(factors, ir.DataType.FLOAT)
    return build.copy(node, [x, node.inputs[1], scales]).outputs[0]


@rule("resize-scales", "Resize Upsample")
def computed_scales(node: ir.Node, build: Builder) -> Replacement:
    """Old exporters divide the wanted sizes by the input's own."""
    index = scales_input(build.facts)
    scales = operand(node, index)
    if scales is None or tensor_of(scales) is not None:
        return None
    try:
        factors = fixed([*need(whole_numbers(scales, build.facts)).flat])
    except (NotInferableError, ValueError, IndexError):
        return None
    if not factors:
        return None
    build.rely_on(*float_steps(scales, build.facts))
    inputs = [*node.inputs[:index], build.like(factors, scales), *node.inputs[index + 1 :]]
    return build.copy(node, inputs).outputs[0]


def _lists_every_position(indices: ir.Value, axes: Shape, facts: Facts) -> bool:
    """Whether its rows are the positions of a tensor with these axes, in order."""
    tensor, sizes = tensor_of(indices), fixed(axes)
    if tensor is not None:
        if not sizes or not 0 < tensor.size == math.prod(sizes) * len(sizes) <= _MAX_INDICES:
            return False
        rows = np.asarray(array_of(indices)).reshape(-1, len(sizes))
        rows = np.where(rows < 0, rows + sizes, rows)
        return np.array_equal(rows.T, np.indices(sizes).reshape(len(sizes), -1))
    if (stack := made_by(indices, "Concat")) and facts.shape(indices) == (*axes, len(axes)):
        parts = operands(stack)
        return all(_counts_along(part, axis, axes, facts) for axis, part in enumerate(parts))
    counter = made_by(_unreshaped(indices), "Range")
    return counter is not None and [*map(facts.dims, counter.inputs)] == [[0], [*axes], [1]]


def _unreshaped(value: ir.Value) -> ir.Value:
    while reshape := made_by(value, *RESHAPES):
        value = operands(reshape)[0]
    return value


def _counts_along(part: ir.Value, axis: int, axes: Shape, facts: Facts) -> bool:
    """Whether this column of the indices holds each element's own position along one axis."""
    grid = _unreshaped(part)
    if facts.shape(part) != (*axes, 1):
        return False
    if (spread := made_by(grid, "Expand")) and facts.shape(grid) in (axes, (*axes, 1)):
        rank, grid = len(facts.shape(grid) or ()), operands(spread)[0]
        alone = tuple(axes[axis] if each == axis else 1 for each in range(rank))
        if padded(facts.shape(grid) or (), rank) != alone:
            return False
    elif product(axes) != axes[axis]:
        return False
    return _lists_every_position(grid, axes[axis : axis + 1], facts)


def _counting(indices: ir.Value) -> Iterator[ir.Node]:
    """The nodes that make such a list."""
    if node := made_by(indices, "Concat", "Expand", "Range", *RESHAPES):
        parts = {"Concat": operands(node), "Range": []}.get(node.op_type, operands(node)[:1])
        yield from (each for part in parts for each in _counting(part))
        yield node


@rule("whole-scatter", "ScatterND")
def whole_scatter(node: ir.Node, build: Builder) -> Replacement:
    """A ScatterND that writes every position, in order, becomes its updates."""
    data, indices, updates = operands(node)
    shape, (depth,) = build.shape(data), fixed(build.shape(indices)[-1:]) or (0,)
    if not depth or not _lists_every_position(indices, shape[:depth], build.facts):
        return None
    build.rely_on(*_counting(indices))
    is_one_list = depth == 1 and len(build.shape(indices)) == 2
    if not is_one_list and build.shape(indices)[:-1] != shape[:depth]:
        updates = build.reshape(updates, shape, data)
    reduction = attribute(node, "reduction", "none")
    if reduction == "none":
        return updates
    is_known = reduction in _REDUCED_BY and build.facts.dtype(data) == ir.DataType.FLOAT
    return build.op(_REDUCED_BY[reduction], data, updates) if is_known else None
