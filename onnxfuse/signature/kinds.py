"""What an output holds: scores of classes, labels, an embedding, or only numbers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port, list_names, matching
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.config import Labelling
from onnxfuse.signature.known import Known
from onnxfuse.signature.outputs import OutputTraits

Kind = Literal[
    "classes",  # scores, of which the best counts
    "thresholds",  # scores, of which each counts if it is high enough
    "labels",
    "detections",
    "embedding",
    "score",  # one for each example, which ranks them
    "numbers",
    "cache",
    "unused",
]

_STATED = ("classes", "thresholds", "labels", "embedding", "score", "numbers", "unused")
# Detectors are read at the first, and most other scores at the second.
_USUAL_THRESHOLDS = (0.25, 0.5)
_SHORTEST_EMBEDDING, _SMALLEST_VOCABULARY = 16, 16
_SAMPLED_CASES, _MOST_COLUMNS = 8, 4096
_BOX, _QUIET = 4, 0.05


@dataclass(frozen=True)
class Meaning:
    kind: Kind = "numbers"
    # Of the classes, the columns or the features. With several, each of them might be it.
    axes: tuple[int, ...] = ()
    thresholds: tuple[float, ...] = ()
    columns: tuple[int, ...] = ()  # those that hold scores, where others hold boxes
    predicts_tokens: bool = False  # Each position is then an answer of its own.


def stated_kinds(given: Mapping[str, str], ports: Mapping[str, Port]) -> dict[str, Meaning]:
    """Reads `--output-kind`."""
    stated: dict[str, Meaning] = {}
    for pattern, text in given.items():
        flag, (kind, _, setting) = f"--output-kind {pattern}={text}", str(text).partition(":")
        if not (names := matching(pattern, ports)):
            known = list_names(list(ports))
            raise InputError(f"{flag}: the model has no output {pattern!r}; it has {known}")
        if (kind := kind.strip().lower()) not in _STATED:
            raise InputError(f"{flag}: the kinds are {', '.join(_STATED)}")
        meaning = Meaning(cast(Kind, kind))
        try:
            if setting and kind in ("classes", "embedding"):
                meaning = replace(meaning, axes=(int(setting),))
            elif setting and kind == "thresholds" and math.isfinite(float(setting)):
                meaning = replace(meaning, thresholds=(float(setting),))
            elif setting:
                raise ValueError
        except ValueError:
            forms = "classes:AXIS, embedding:AXIS or thresholds:NUMBER"
            raise InputError(f"{flag}: only {forms} take a value") from None
        stated |= dict.fromkeys(names, meaning)
    return stated


@dataclass(frozen=True)
class Observed:
    """An output of the original, with what it gave."""

    name: str
    traits: OutputTraits
    values: Sequence[Array]  # those that are not empty
    # The axes that hold the examples and the tokens.
    batch_axis: int | None
    token_axis: int | None

    @property
    def rank(self) -> int:
        return self.values[0].ndim

    @property
    def sizes(self) -> dict[int, int]:
        """Of the axes that could hold columns."""
        shapes, taken = {each.shape for each in self.values}, (self.batch_axis, self.token_axis)
        if len({len(shape) for shape in shapes}) > 1:
            return {}
        sizes = ({shape[axis] for shape in shapes} for axis in range(self.rank))
        return {
            axis: min(own)
            for axis, own in enumerate(sizes)
            if len(own) == 1 and own != {1} and axis not in taken
        }

    @property
    def has_one_number(self) -> bool:
        batch = self.batch_axis
        return all(v.size == (1 if batch is None else v.shape[batch]) for v in self.values)

    def column_axes(self) -> tuple[int, ...]:
        """The axis of the last product's channels, or else all that could be it."""
        sizes, ending = self.sizes, self.traits.ending
        if ending.channel_axis is not None and self.rank:
            axis = ending.channel_axis % self.rank
            if axis in sizes or (ending.channels == 1 and self.rank > 2):
                return (axis,)
        if fitting := [axis for axis, size in sizes.items() if size == ending.channels]:
            return tuple(fitting)
        # A span in a text is found by the best of its tokens, however many there are.
        varying = (a for a in range(self.rank) if any(v.shape[a:][:1] > (1,) for v in self.values))
        rest = [axis for axis in varying if axis != self.batch_axis]
        return tuple(rest if len(rest) == 1 else sizes)


def find_meaning(
    output: Observed, stated: Meaning | None, labelling: Labelling, vocabularies: Collection[int]
) -> Known[Meaning]:
    """`vocabularies` are the sizes of the tables that the model looks its tokens up in."""
    traits = output.traits
    if not output.values:
        kind: Kind = "detections" if traits.selected == "passed" else "numbers"
        return Known(stated, "user") if stated else Known(Meaning(kind), "graph")
    found = _from_evidence(output, labelling, vocabularies) or _guessed(output)
    return Known(_completed(stated, found.value, output), "user") if stated else found


def _from_evidence(
    output: Observed, labelling: Labelling, vocabularies: Collection[int]
) -> Known[Meaning] | None:
    traits, sizes, dtype = output.traits, output.sizes, output.values[0].dtype
    if not is_float(dtype):
        is_label = (
            traits.decided or traits.ending.op.endswith("Classifier")
        ) and traits.selected != "passed"
        return Known(Meaning("labels"), "graph") if is_label or dtype.kind in "bOUS" else None
    axes = output.column_axes()
    width = sizes.get(axes[0], 0) if len(axes) == 1 else 0
    is_read_back = (
        traits.ending.is_product and width >= _SMALLEST_VOCABULARY and width in vocabularies
    )
    if summing := [axis for axis in sizes if _sums_to_one(output.values, axis)]:
        return Known(Meaning("classes", (summing[-1],), predicts_tokens=is_read_back), "experiment")
    if is_read_back:
        return Known(Meaning("classes", axes, predicts_tokens=True), "graph")
    if scores := _unit_scores(output):
        return Known(scores, "experiment")
    if traits.ending.is_product and width in labelling.counts:
        if labelling.are_independent:
            return Known(Meaning("thresholds", axes, (0.0,)), "config")
        return Known(Meaning("classes", axes), "config")
    last = output.rank - 1
    if sizes.get(last, 0) >= _SHORTEST_EMBEDDING:
        if traits.ending.op == "norm" and output.rank <= 3:
            return Known(Meaning("embedding", (last,)), "graph")
        if _have_unit_length(output.values):
            return Known(Meaning("embedding", (last,)), "experiment")
    return Known(Meaning("score"), "experiment") if output.has_one_number else None


def _guessed(output: Observed) -> Known[Meaning]:
    axes, kind = output.column_axes(), output.traits.named
    if kind == "embedding":
        axes = (output.rank - 1,) if output.rank <= 3 and output.rank - 1 in output.sizes else ()
    is_usable = kind and axes and is_float(output.values[0].dtype)
    return Known(Meaning(kind if kind and is_usable else "numbers", axes), "guess")


def _completed(stated: Meaning, found: Meaning, output: Observed) -> Meaning:
    """With what the user left open."""
    flag, kind = f"--output-kind {output.name}={stated.kind}", stated.kind
    if kind not in ("labels", "numbers", "unused") and not is_float(output.values[0].dtype):
        raise InputError(f"{flag}: it holds no floats; whole numbers can be labels")
    if kind == "score" and not output.has_one_number:
        raise InputError(f"{flag}: it has more than one number for each example")
    if stated.axes and not -output.rank <= stated.axes[0] < output.rank:
        raise InputError(f"{flag}: it has {output.rank} axes, so none is number {stated.axes[0]}")
    axes = tuple(axis % output.rank for axis in stated.axes) or found.axes or output.column_axes()
    if kind == "embedding" and not stated.axes:
        axes = (output.rank - 1,) if output.rank else ()
    if kind in ("classes", "embedding") and (
        not axes or output.batch_axis in axes or all(v.shape[axes[0]] < 2 for v in output.values)
    ):
        raise InputError(f"{flag}: that needs an axis of 2 or more numbers in each example")
    thresholds = stated.thresholds or found.thresholds or (0.0,)
    return replace(found, kind=kind, axes=axes, thresholds=thresholds)


def _sample(values: Sequence[Array]) -> list[Array]:
    return [each.astype(np.float32, copy=False) for each in values[:_SAMPLED_CASES]]


def _sums_to_one(values: Sequence[Array], axis: int) -> bool:
    """As probabilities do, or their logarithms."""

    def holds(value: Array) -> bool:
        low, high = np.fmin.reduce(value, axis=None), np.fmax.reduce(value, axis=None)
        if low < 0 < high - 1e-6 or np.isnan(low):
            return False
        sums = (value if low >= 0 else np.exp(value)).sum(axis=axis)
        return bool(np.fmax.reduce(np.abs(sums - 1), axis=None) < 0.02)

    return all(map(holds, _sample(values)))


def _have_unit_length(values: Sequence[Array]) -> bool:
    with np.errstate(over="ignore"):
        lengths = [np.linalg.norm(each, axis=-1) for each in _sample(values)]
    return all(np.fmax.reduce(np.abs(each - 1), axis=None) < 0.01 for each in lengths)


def _unit_scores(output: Observed) -> Meaning | None:
    """Numbers from 0 to 1 throughout, or in some columns beside others that hold boxes."""
    ending = output.traits.ending
    ends = [(np.fmin.reduce(v, axis=None), np.fmax.reduce(v, axis=None)) for v in output.values]
    is_unit = not any(low < 0 or high > 1 for low, high in ends)
    sizes = output.sizes if output.rank > 2 or output.batch_axis is None else {}
    for axis in sorted(sizes, key=sizes.__getitem__):
        if _BOX < sizes[axis] <= _MOST_COLUMNS and (columns := _beside_boxes(output, axis)):
            return Meaning("thresholds", (axis,), _USUAL_THRESHOLDS, columns)
    if is_unit and ending.is_squashed:
        return Meaning("thresholds", output.column_axes()[:1], _USUAL_THRESHOLDS)
    return None


def _beside_boxes(output: Observed, axis: int) -> tuple[int, ...]:
    rows = [
        np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in _sample(output.values)
    ]
    table = np.nan_to_num(np.concatenate(rows, axis=1))
    if table.shape[1] <= 4 * _BOX:  # So few numbers may be small by chance.
        return ()
    is_score = (table.min(axis=1) >= 0) & (table.max(axis=1) <= 1) & table.any(axis=1)
    if is_score.all():  # Boxes in shares of the image are large nearly everywhere, unlike scores.
        is_score = np.median(table, axis=1) < _QUIET
    has_box = not is_score[:_BOX].any() or not is_score[-_BOX:].any()
    is_one_block = np.count_nonzero(np.diff(is_score)) == 1
    is_head = is_one_block or output.traits.ending.is_squashed
    return tuple(np.flatnonzero(is_score).tolist()) if has_box and is_head else ()
