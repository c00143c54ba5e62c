"""Reads scores as the choices that they give, and tells how near those were to changing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfuse.metrics.results import Results
from onnxfuse.run.values import Array

# The noise of a row is measured on this many of its best scores.
_RIVALS = 8


@dataclass(frozen=True)
class Choices:
    """Each array is [examples, positions]."""

    expected: Array
    actual: Array
    real: Array


def choices(results: Results, classes: int | None) -> Choices:
    """`classes` is their axis. Without one, the values are labels already."""
    if (key := ("choices", classes)) not in results.memo:
        table = results.table(classes)
        want, got, real = table.expected, table.actual, table.real
        if classes is None:
            real = np.repeat(real, want.shape[2], axis=1)
            want, got = (each.reshape(real.shape) for each in (want, got))
            results.memo[key] = Choices(want, got, real & (want == want))  # NaN never agrees.
        elif not want.size:
            results.memo[key] = Choices(*np.zeros((3, len(want), 0), bool))
        else:
            best, own = want.argmax(axis=2, keepdims=True), got.argmax(axis=2, keepdims=True)
            top, chosen = (np.take_along_axis(want, each, 2) for each in (best, own))
            # Of scores that are exactly equal in the original, any is the best.
            own = np.where(chosen == top, best, own)
            results.memo[key] = Choices(best[..., 0], own[..., 0], real & ~np.isnan(top[..., 0]))
    found: Choices = results.memo[key]
    return found


def as_logits(rows: Array) -> Array:
    """Probabilities are taken back to what came before their Softmax."""
    first = rows[np.isfinite(rows[:, 0])][:_RIVALS] if len(rows) < 1024 else rows[:_RIVALS]
    if first.min(initial=0) >= 0 and np.allclose(first.sum(axis=1), 1, atol=0.02):
        return np.asarray(np.log(np.maximum(rows, 1e-30)))
    return rows


def chance_of_change(expected: Array, actual: Array) -> Array:
    """For each row of scores, how likely its best is to change under other noise of this size.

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
    return np.asarray(1 - np.where(margins > 0, holds, 1).prod(axis=1))


def divergence(expected: Array, actual: Array) -> float:
    """The mean KL divergence between the two distributions of each row of scores."""
    want, got = (
        shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64))
        for rows in (as_logits(expected), as_logits(actual))
        for shifted in (np.maximum(rows - rows.max(axis=1, keepdims=True), -80),)
    )
    return float(np.einsum("ij,ij->", np.exp(want), want - got)) / max(len(want), 1)
