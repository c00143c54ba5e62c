"""Measures two results in the terms of what they are: labels, embeddings or detections."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxfuse.run.values import Array, has_rows, is_float
from onnxfuse.signature.outputs import OutputTraits

SHORTEST_EMBEDDING = 16
# The noise of a row is measured on this many of its best scores.
_RIVALS = 8


@dataclass(frozen=True)
class Agreement:
    top1: tuple[int, int] | None = None  # how many agree, of how many
    least_cosine: float | None = None
    matched: tuple[int, int] | None = None
    likely_flips: float | None = None  # a smooth estimate of how many of `top1` disagree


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


def as_logits(scores: Array) -> Array:
    """One row for each choice. Probabilities are taken back to what came before their Softmax."""
    rows = np.asarray(scores, np.float32).reshape(-1, scores.shape[-1])
    first = rows[:_RIVALS]
    if first.min(initial=0) >= 0 and np.allclose(first.sum(axis=1), 1, atol=0.02):
        return np.asarray(np.log(np.maximum(rows, 1e-30)))
    return rows


def likely_flips(expected: Array, actual: Array) -> float:
    """How many best scores would change under other noise of the same size.

    The count that did change moves in steps, and on a few rows it is mostly luck.
    """
    want, got = as_logits(expected), as_logits(actual)
    best = np.argpartition(want, -min(_RIVALS, want.shape[1]), axis=1)[:, -_RIVALS:]
    with np.errstate(all="ignore"):
        want, got = (np.take_along_axis(each, best, axis=1) for each in (want, got))
        noise = np.sqrt(2) * np.nan_to_num(got - want, posinf=0, neginf=0).std(axis=1, ddof=1)
        margins = want.max(axis=1, keepdims=True) - np.sort(want, axis=1)[:, -3:-1]
        # A logistic curve of this slope is within 0.01 of the normal distribution.
        holds = 1 / (1 + np.exp(-1.702 * margins / noise[:, None]))
    return float(np.sum(1 - np.where(margins > 0, holds, 1).prod(axis=1)))


def divergence(expected: Array, actual: Array) -> float:
    """The mean KL divergence between the two distributions of each row of scores."""
    want, got = (
        shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64))
        for rows in (as_logits(expected), as_logits(actual))
        for shifted in (np.maximum(rows - rows.max(axis=1, keepdims=True), -80),)
    )
    return float(np.einsum("ij,ij->", np.exp(want), want - got)) / max(len(want), 1)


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
