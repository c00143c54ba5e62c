"""The values that a model expects in each column of an input, as its own constants tell.

A scaler that takes 50,000 from an income leaves nothing of noise around zero, so the network behind
it sees one point. Each column is therefore followed through its offsets, scales and selections.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Mark
from onnxfuse.graph.dataflow import SHAPE_READERS, small_constant, weight_shape
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.run.values import Array

MOST_COLUMNS = 4096
USUAL_SIZE = 3  # Noise is near enough to a centre, or a spread, that is off by less.
_FARTHEST = 1e10  # A smaller factor or a larger offset switches a term off, or fills a mask.
_BESIDE = 1e-3  # How far from a scaled threshold a value stays, so that no rounding decides.
_KEEPING = frozenset({"Identity", "Cast", "CastLike", "Imputer"})
_RESHAPING = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True)
class _Columns:
    """Each element of a value is `gain` times a column of an input, plus `bias`."""

    source: Array  # the column's number among those of all inputs; -1 for none
    gain: Array
    bias: Array

    def then(self, gain: Array | float, bias: Array | float) -> _Columns:
        return _Columns(
            *np.broadcast_arrays(self.source, self.gain * gain, self.bias * gain + bias)
        )

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.source, self.gain, self.bias


def find_marks(graph: ir.Graph) -> set[Mark]:
    """Those with a spread are where values usually lie. The others are thresholds."""
    places: list[Mark] = []
    known: dict[ir.Value, _Columns] = {}
    for value in graph.inputs:
        if value.const_value is None and value.shape is not None:
            layout = _layout(value.shape)
            source = len(places) + np.arange(math.prod(layout)).reshape(layout)
            places += (Mark(value.name or "", layout, n) for n in range(source.size))
            known[value] = _Columns(source, np.ones(layout), np.zeros(layout))
    marks: set[Mark] = set()
    with np.errstate(all="ignore"):
        for node in graph:
            if node.op_type in SHAPE_READERS or known.keys().isdisjoint(node.inputs):
                continue
            try:
                after = _followed(node, known)
                seen = [*_thresholds(node, known), *(() if after else _centres(node, known))]
            except (ValueError, IndexError, TypeError):  # Its sizes are not those of the columns.
                continue
            if after:
                known[node.outputs[0]] = after
            for place, centre, spread in seen:
                if place >= 0 and spread < _FARTHEST and not abs(centre) > _FARTHEST:
                    marks.add(places[place]._replace(centre=centre, spread=spread))
    return marks


def _layout(shape: ir.Shape) -> tuple[int, ...]:
    """Of an image only the channels count as columns."""
    sizes = [dim if isinstance(dim, int) and dim > 0 else 1 for dim in shape]
    sizes[:1] = [1] if len(sizes) > 1 else sizes
    while math.prod(sizes) > MOST_COLUMNS:
        largest = max(sizes)
        sizes = [1 if size == largest else size for size in sizes]
    return tuple(sizes)


def _followed(node: ir.Node, known: dict[ir.Value, _Columns]) -> _Columns | None:
    op = node.op_type
    if op == "Concat":
        return _joined(node, known)
    slot = int(op in ("Add", "Sub", "Mul") and node.inputs[0] not in known)
    if (value := node.inputs[slot]) is None or not (own := known.get(value)):
        return None
    if op in _KEEPING or (op in _RESHAPING and own.source.shape[-1:] == (own.source.size,)):
        return own
    if op == "Transpose":
        return _Columns(*(each.transpose(attribute(node, "perm")) for each in own.arrays))
    if op == "Scaler":
        offset, scale = (np.array(attribute(node, n, d)) for n, d in (("offset", 0), ("scale", 1)))
        return own.then(scale, -offset * scale)
    if op == "BatchNormalization":
        mean, variance = _constant(node, 3), _constant(node, 4)
        if mean is None or variance is None:
            return None
        mean, variance = (n.reshape(-1, *[1] * (own.source.ndim - 2)) for n in (mean, variance))
        gain = 1 / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return own.then(gain, -mean * gain)
    if (other := _constant(node, 1 - slot)) is None:
        return None
    if op in ("Gather", "ArrayFeatureExtractor"):
        axis = attribute(node, "axis", 0) if op == "Gather" else -1
        return _Columns(*(each.take(other.astype(int), axis) for each in own.arrays))
    steps: dict[str, tuple[Array | float, Array | float]] = {
        "Add": (1.0, other),
        "Sub": (-1.0, other) if slot else (1.0, -other),
        "Mul": (other, 0.0),
        "Div": (1 / other, 0.0),
    }
    is_small = math.prod(np.broadcast_shapes(own.source.shape, other.shape)) <= MOST_COLUMNS
    return own.then(*steps[op]) if op in steps and is_small else None


def _joined(node: ir.Node, known: dict[ir.Value, _Columns]) -> _Columns | None:
    """Rows side by side. Where the width of one is not known, the columns end."""
    rows = []
    for value in filter(None, node.inputs):
        width = value.shape[-1] if value.shape else None
        if value in known and known[value].source.shape[-1:] == (known[value].source.size,):
            rows.append([each.reshape(-1) for each in known[value].arrays])
        elif value not in known and isinstance(width, int) and width <= MOST_COLUMNS:
            rows.append([np.full(width, -1), np.ones(width), np.zeros(width)])
        else:
            return None
    if attribute(node, "axis") not in (1, -1) or sum(len(each[0]) for each in rows) > MOST_COLUMNS:
        return None
    return _Columns(*(np.concatenate(each)[None] for each in zip(*rows, strict=True)))


def _constant(node: ir.Node, slot: int) -> Array | None:
    values, shape = small_constant(operand(node, slot)), weight_shape(operand(node, slot))
    if values is None or values.dtype.kind in "OUS":
        return None
    return values.astype(np.float64).reshape(-1 if shape is None else shape)


def _centres(node: ir.Node, known: dict[ir.Value, _Columns]) -> Iterator[tuple[int, float, float]]:
    """Where a column must lie for the node that ends its scaling to get standard values."""
    for own in (known[value] for value in node.inputs if value in known):
        if vectors := attribute(node, "support_vectors"):
            table = np.reshape(vectors, (-1, own.source.size))
            own = own.then(1.0, -table.mean(axis=0)).then(1 / table.std(axis=0), 0.0)
        centres, spreads = -own.bias / own.gain, np.abs(1 / own.gain)
        unusual = (np.abs(centres) > USUAL_SIZE * spreads) | (
            np.abs(np.log(spreads)) > math.log(USUAL_SIZE)
        )
        if unusual.any() and not np.isnan(centres).all():
            columns = (each.reshape(-1).tolist() for each in (own.source, centres, spreads))
            yield from zip(*columns, strict=True)


def _thresholds(
    node: ir.Node, known: dict[ir.Value, _Columns]
) -> Iterator[tuple[int, float, float]]:
    if (value := node.inputs[0]) is None or not (own := known.get(value)):
        return
    source, gain, bias = (each.reshape(-1).tolist() for each in own.arrays)
    for column, level in _levels(node, len(source)):
        if math.isnan(level) or node.op_type == "Imputer":
            yield source[column], level, 0.0
        elif gain[column]:
            is_plain = (gain[column], bias[column]) == (1, 0)
            step = _BESIDE * (abs(level) or 1)
            for each in (level if is_plain else level - step, level + step):
                yield source[column], (each - bias[column]) / gain[column], 0.0


def _levels(node: ir.Node, width: int) -> set[tuple[int, float]]:
    """Each column with a number that the node treats apart."""
    op = node.op_type
    if op in ("Binarizer", "Imputer"):
        names = ("threshold", "replaced_value_float", "replaced_value_int64")
        level = next((n for name in names if (n := attribute(node, name)) is not None), 0)
        return {(column, float(level)) for column in range(width)}
    if not op.startswith("TreeEnsemble"):
        return set()
    stored = attribute(node, "nodes_values_as_tensor", attribute(node, "nodes_splits"))
    levels = attribute(node, "nodes_values", ()) if stored is None else stored.numpy().tolist()
    columns, modes = attribute(node, "nodes_featureids"), attribute(node, "nodes_modes")
    splits = [n for n in range(len(columns)) if op == "TreeEnsemble" or modes[n] != "LEAF"]
    missing = attribute(node, "nodes_missing_value_tracks_true") or [0] * len(columns)
    return {(columns[n], levels[n]) for n in splits} | {
        (columns[n], math.nan) for n in splits if missing[n]
    }
