"""Pairs the detections of two runs, which may come in any order and differ in number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxfuse.run.values import Array, Outputs, is_float
from onnxfuse.signature.outputs import OutputTraits

WIDTHS = range(4, 129)  # a box, and perhaps a score, classes or key points
MOST_ROWS = 4096


@dataclass(frozen=True)
class Pairing:
    """The outputs that describe detections, with each row beside its partner, or beside zeros."""

    expected: Outputs
    actual: Outputs
    boxes: str  # the output that holds them


def pair_rows(
    outputs: Mapping[str, OutputTraits], expected: Outputs, actual: Outputs
) -> Pairing | None:
    """None unless the graph selects rows by their scores, and returns them with their boxes."""
    selected = {
        name: value
        for name, output in outputs.items()
        if output.selected and isinstance(value := expected.get(name), np.ndarray)
    }
    boxes = next((n for n, value in selected.items() if _holds_boxes(outputs[n], value)), None)
    if boxes is None or np.ndim(actual.get(boxes, 0)) != selected[boxes].ndim:
        return None
    want, got = selected[boxes].shape[:-1], actual[boxes].shape[:-1]
    names = [
        name
        for name, value in selected.items()
        if value.shape[: len(want)] == want and value.dtype.kind not in "OUS"
        if np.shape(actual.get(name, 0)) == got + value.shape[len(want) :]
    ]
    if boxes not in names or want[:-1] != got[:-1] or max(want[-1], got[-1]) > MOST_ROWS:
        return None
    length = max(want[-1], got[-1])
    old, new = (
        {name: _padded(run[name], len(want) - 1, length) for name in names}
        for run in (expected, actual)
    )
    for image in np.ndindex(want[:-1]):
        left, right = (columns_of([run[name][image] for name in names], 1) for run in (old, new))
        order = _partners(left[: want[-1]], right[: got[-1]], length)
        for name in names:
            new[name][image] = new[name][image][order]
    return Pairing(old, new, boxes)


def _holds_boxes(output: OutputTraits, value: Array) -> bool:
    # With two axes the result of a TopK is a batch of short lists, whose order means something.
    ranks = (2, 3) if output.selected == "passed" else (3,)
    return value.ndim in ranks and value.shape[-1] in WIDTHS and is_float(value.dtype)


def _padded(value: Array, axis: int, length: int) -> Array:
    widths = [(0, length - size if n == axis else 0) for n, size in enumerate(value.shape)]
    return np.pad(value, widths)


def columns_of(values: list[Array], leading: int) -> Array:
    """The numbers of each row side by side. The first `leading` axes tell the rows apart."""
    flat = [v.reshape(*v.shape[:leading], int(np.prod(v.shape[leading:]))) for v in values]
    # Large items, such as masks, follow their rows and do not pick them.
    narrow = [each.astype(np.float64) for each in flat if each.shape[-1] <= WIDTHS[-1]]
    return np.nan_to_num(np.concatenate(narrow, axis=-1), posinf=1e30, neginf=-1e30)


def column_scales(rows: Array) -> Array:
    """A column of whole numbers holds classes, and neighbouring classes are not alike."""
    scales = np.sqrt(np.square(rows).sum(axis=0) / max(len(rows), 1))
    return np.where((rows == np.rint(rows)).all(axis=0), 1.0, scales)


def _partners(left: Array, right: Array, length: int) -> Array:
    """For each place the row of `right` that goes there, nearest pairs first."""
    order = np.full(length, -1)
    if len(left) and len(right):
        scale = column_scales(np.concatenate([left, right]))
        distance = np.zeros((len(left), len(right)), np.float32)
        for own, other in zip((left / scale).T, (right / scale).T, strict=True):
            distance += np.abs(own[:, None] - other).astype(np.float32)
        rows, columns = np.arange(len(left)), np.arange(len(right))
        while len(rows) and len(columns):
            rest = distance[np.ix_(rows, columns)]
            choice = rest.argmin(axis=1)
            mutual = rest.argmin(axis=0)[choice] == np.arange(len(rows))
            # Equal rows, such as the padding of a fixed list, all choose the same partner.
            same = min(rest.shape)
            if (
                equal := np.flatnonzero(rest.diagonal() == rest.min(axis=1)[:same])
            ).size > mutual.sum():
                choice[equal], mutual = equal, np.isin(np.arange(len(rows)), equal)
            order[rows[mutual]] = columns[choice[mutual]]
            rows, columns = rows[~mutual], np.delete(columns, choice[mutual])
    order[order < 0] = np.setdiff1d(np.arange(length), order)
    return order
