"""Ops that only move elements, on numpy arrays. They serve constants and symbolic data alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import Poly
from onnxfuse.graph.facts import Array, Facts, fixed
from onnxfuse.graph.nodes import attribute, made_by, operand, operands

Cuts = dict[int, tuple[int | Poly | None, int | Poly | None, int]]

LARGEST_INDICES = (2**31 - 1, 2**63 - 1)
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})
LAYOUT = RESHAPES | {"Transpose"}
# These cannot fail once their shapes are known.
REARRANGING = RESHAPES | {"Identity", "Transpose", "Slice", "Concat", "Split"}
MOVING = REARRANGING | {"Gather", "Expand"}


def before_layout(x: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """What a value was before it was reshaped and transposed, and those nodes in order."""
    chain: list[ir.Node] = []
    while node := made_by(x, *LAYOUT):
        chain.insert(0, node)
        x = operands(node)[0]
    return x, chain


def permutation(node: ir.Node, rank: int) -> list[int]:
    return [axis % rank for axis in attribute(node, "perm", range(rank)[::-1])]


def swaps_last_axes(node: ir.Node, rank: int) -> bool:
    return rank > 1 and permutation(node, rank) == [*range(rank - 2), rank - 1, rank - 2]


def slices(node: ir.Node, facts: Facts) -> Cuts | None:
    """Start, end and step of a Slice for each axis. A bound that is not known is None."""
    rank = facts.rank(node.inputs[0])
    axes, steps = facts.setting(node, "axes", 3), facts.setting(node, "steps", 4)
    starts = attribute(node, "starts") or facts.dims(operand(node, 1))
    ends = attribute(node, "ends") or facts.dims(operand(node, 2))
    count = len(axes or starts or ends or ())
    if not rank or axes is None or steps is None or not count:
        return None
    axes, steps = axes or list(range(count)), steps or [1] * count
    starts, ends = starts or [None] * count, ends or [None] * count
    if 0 in steps or any(not -rank <= axis < rank for axis in axes):
        return None
    if not count == len(starts) == len(ends) == len(steps):
        return None
    # Going backwards, onnxruntime reads the largest end as "to the start", and the spec as empty.
    ends = [
        None if step < 0 and end in LARGEST_INDICES else end
        for end, step in zip(ends, steps, strict=True)
    ]
    bounds = zip(starts, ends, steps, strict=True)
    return {axis % rank: bound for axis, bound in zip(axes, bounds, strict=True)}


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The positions that ONNX's Slice takes, which clamps a little differently from Python."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def move(
    node: ir.Node, arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]], facts: Facts
) -> list[Array]:
    """The outputs of a moving op, given its inputs and its output shapes.

    Raises ValueError or IndexError where the op itself would fail.
    """
    x, axis = arrays[0], attribute(node, "axis", 0)
    match node.op_type:
        case "Transpose":
            return [x.transpose(permutation(node, x.ndim))]
        case "Concat":
            return [np.concatenate(arrays, axis)]
        case "Split":
            return np.split(x, np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis)
        case "Gather":
            indices = fixed(list(arrays[1].astype(object).flat))
            if indices is None:
                raise ValueError("the indices are symbolic")
            return [np.take(x, np.array(indices, np.int64), axis).reshape(shapes[0])]
        case "Expand":
            return [np.broadcast_to(x, shapes[0])]
        case "Slice":
            return [take_slices(x, slices(node, facts) or {}).reshape(shapes[0])]
    return [x.reshape(shapes[0])]


def take_slices(x: Array, cuts: Cuts) -> Array:
    for axis, (start, end, step) in cuts.items():
        if not isinstance(start, int) or not isinstance(end, int):
            raise ValueError("the bounds are symbolic")
        x = np.take(x, np.array(slice_range(x.shape[axis], start, end, step), np.int64), axis)
    return x
