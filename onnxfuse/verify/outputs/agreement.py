"""Measures two results in the terms of what they are: labels, embeddings or detections."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxfuse.verify.comparison import Array, is_float
from onnxfuse.verify.outputs.survey import OutputTraits

SHORTEST_EMBEDDING = 16


@dataclass(frozen=True)
class Agreement:
    top1: tuple[int, int] | None = None  # how many agree, of how many
    least_cosine: float | None = None
    matched: tuple[int, int] | None = None


def shows_labels(output: OutputTraits, value: object) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    if value.dtype.kind in "iu":
        return output.picked and output.selected != "passed"
    return output.kind == "scores" and has_rows(value) and value.ndim <= 3


def shows_embeddings(output: OutputTraits, value: object) -> bool:
    if not isinstance(value, np.ndarray) or not has_rows(value):
        return False
    return output.kind == "embeddings" and value.ndim <= 3 and value.shape[-1] >= SHORTEST_EMBEDDING


def has_rows(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and value.shape[-1:] > (1,)


def top1(expected: Array, actual: Array) -> tuple[int, int]:
    if not is_float(expected.dtype):
        return int(np.count_nonzero(expected == actual)), expected.size
    want, got = (
        each.reshape(-1, each.shape[-1]).astype(np.float32, copy=False)
        for each in (expected, actual)
    )
    rows = np.arange(len(want))
    # Of scores that are exactly equal in the original, any is the best.
    agree = (want[rows, got.argmax(axis=1)] == want.max(axis=1)) | (want.argmax(1) == got.argmax(1))
    return int(np.count_nonzero(agree)), len(want)


def least_cosine(expected: Array, actual: Array) -> float:
    want, got = (
        np.nan_to_num(each.reshape(-1, each.shape[-1]).astype(np.float64), posinf=0, neginf=0)
        for each in (expected, actual)
    )
    dots, norms = (
        np.einsum("ij,ij->i", want, got),
        np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1),
    )
    cosines = np.divide(dots, norms, out=np.zeros_like(dots), where=norms > 0)
    return float(np.where((want == got).all(axis=1), 1, cosines).min(initial=1))


def pooled(counts: Iterable[tuple[int, int] | None]) -> float | None:
    """The share over all inputs, so that a short one does not count like a long one."""
    hits, total = map(sum, zip((0, 0), *filter(None, counts), strict=True))
    return hits / total if total else None
