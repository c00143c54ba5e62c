"""Tells the outputs that say something about a model from those that any model would give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxfuse.run.values import Array, Outputs, flatten, is_float
from onnxfuse.signature.outputs import OutputTraits


def blind_outputs(
    outputs: Mapping[str, OutputTraits], results: Sequence[Outputs]
) -> dict[str, str]:
    """For each output that carries no information, what it is instead.

    A constant is not among them: one look at it is all the evidence that there can be.
    """
    named = (name for name, output in outputs.items() if output.follows_data)
    return {name: why for name in named if (why := _lack([each[name] for each in results]))}


def _lack(values: Sequence[Any]) -> str | None:
    arrays = [each if isinstance(each, np.ndarray) else flatten(each) for each in values]
    if not (filled := [array for array in arrays if array.size]):
        return "empty"
    if not (finite := [array for array in filled if _has_a_number(array)]):
        return "all NaN or infinite"
    if len(finite) == 1:
        is_flat = len(values) == 1 and finite[0].size > 1 and _essence(finite[0]).size == 1
        return "one number throughout" if is_flat else None
    # The first elements settle it for nearly every output, however large.
    corners = [np.asarray(array[(0,) * array.ndim]) for array in finite]
    if len(finite) < len(values) or not all(_same(corners[0], each) for each in corners):
        return None
    first, *others = map(_essence, finite)
    return "the same for every input" if all(_same(first, each) for each in others) else None


def _has_a_number(array: Array) -> bool:
    return not is_float(array.dtype) or bool(
        np.isfinite(array[(0,) * array.ndim]) or np.isfinite(array).any()
    )


def _essence(array: Array) -> Array:
    """Without the axes along which it only repeats, as a constant does over the batch."""
    for axis in range(array.ndim):
        if _same(np.broadcast_to(first := array.take([0], axis), array.shape), array):
            array = first
    return array.squeeze()


def _same(left: Array, right: Array) -> bool:
    return np.array_equal(left, right, equal_nan=is_float(left.dtype))
