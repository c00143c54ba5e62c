"""Finds what an output holds, from the graph, the configuration and the values that it gave."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnxfuse.errors import InputError
from onnxfuse.run.values import is_float
from onnxfuse.signature.config import Labelling
from onnxfuse.signature.kinds import Kind, Meaning
from onnxfuse.signature.known import Known
from onnxfuse.signature.observed import Observed

# Detectors are read at the first of these thresholds, and most other scores at the second.
_USUAL, _USUAL_LOGITS = (0.25, 0.5), (-1.1, 0.0)
_SHORTEST_EMBEDDING, _SMALLEST_VOCABULARY = 16, 16
_HEAD_WIDTHS = range(5, 4097)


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
    traits, sizes, ending = output.traits, output.sizes, output.traits.ending
    is_chosen = (traits.decided or ending.op.endswith("Classifier")) and traits.selected != "passed"
    if not is_float(dtype := output.values[0].dtype):
        return Known(Meaning("labels"), "graph") if is_chosen or dtype.kind in "bOUS" else None
    if is_chosen and not traits.selected and output.is_whole():
        return Known(Meaning("labels"), "graph")
    axes = output.column_axes()
    width = sizes.get(axes[0], 0) if len(axes) == 1 and ending.is_product else 0
    is_vocabulary = width >= _SMALLEST_VOCABULARY and (width in vocabularies or output.is_fed_back)
    if summing := [axis for axis in sizes if output.sums_to_one(axis)]:
        return Known(
            Meaning("classes", (summing[-1],), predicts_tokens=is_vocabulary), "experiment"
        )
    if is_vocabulary:
        return Known(Meaning("classes", axes, predicts_tokens=True), "graph")
    if scores := _thresholded(output):
        return scores
    if width in labelling.counts and labelling.are_independent:
        return Known(Meaning("thresholds", axes, (0.0,)), "config")
    if width in labelling.counts or (width and labelling.is_regression):
        return Known(Meaning("numbers" if labelling.is_regression else "classes", axes), "config")
    axis = output.feature_axis
    if axis is not None and sizes.get(axis, 0) >= _SHORTEST_EMBEDDING:
        if ending.op == "norm" and axis <= 2:
            return Known(Meaning("embedding", (axis,)), "graph")
        if output.has_unit_length(axis):
            return Known(Meaning("embedding", (axis,)), "experiment")
    return Known(Meaning("score"), "experiment") if output.has_one_number else None


def _thresholded(output: Observed) -> Known[Meaning] | None:
    """Without a Sigmoid, columns beside boxes may as well be a forecast's."""
    is_squashed = output.traits.ending.is_squashed
    sizes = output.sizes if output.rank > 2 or output.batch_axis is None else {}
    for axis in sorted(sizes, key=sizes.__getitem__):
        columns, are_logits = (
            output.beside_boxes(axis) if sizes[axis] in _HEAD_WIDTHS else ((), False)
        )
        if columns:
            meaning = Meaning(
                "thresholds", (axis,), _USUAL_LOGITS if are_logits else _USUAL, columns
            )
            return Known(meaning, "experiment" if is_squashed and not are_logits else "guess")
    if is_squashed and output.lies_in_unit_range():
        axes = sorted(output.column_axes(), key=lambda axis: output.sizes.get(axis, 0))
        return Known(Meaning("thresholds", tuple(axes[:1]), _USUAL), "experiment")
    return None


def _guessed(output: Observed) -> Known[Meaning]:
    axes, kind = output.column_axes(), output.traits.named
    if kind == "embedding" and (axis := output.feature_axis) in output.sizes and (axis or 0) <= 2:
        axes = (axis or 0,)
    elif kind == "embedding":
        kind = None
    is_usable = axes and is_float(output.values[0].dtype)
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
        axes = () if output.feature_axis is None else (output.feature_axis,)
    if kind in ("classes", "embedding") and (
        not axes or output.batch_axis in axes or all(v.shape[axes[0]] < 2 for v in output.values)
    ):
        raise InputError(f"{flag}: that needs an axis of 2 or more numbers in each example")
    thresholds = stated.thresholds or found.thresholds or (0.0,)
    return replace(found, kind=kind, axes=axes, thresholds=thresholds)
