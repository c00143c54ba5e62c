"""Rounds a matrix so that each row makes up for the errors of the rows before it.

A product's inputs are correlated, so an error in one row of its weights can be cancelled by moving
the later rows a little. This is the method known as GPTQ, in the form that needs no inverse.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxfuse.graph.facts import Array

# Errors are passed on within this many rows, which keeps the time linear in a long matrix.
_SPAN = 2304


class Correlation:
    """The Gram matrix of a product's input rows, as (I + U) D (I + U)ᵀ for each span."""

    def __init__(self, rows: Array, span: int = _SPAN) -> None:
        """Only the usual `span` can guide the rounding."""
        roots = [_root(rows[:, start : start + span]) for start in range(0, rows.shape[1], span)]
        self.feedback = [root / np.diag(root) for root in roots]
        # The mean square of each channel, less what the later channels predict of it.
        self.unexplained = np.concatenate([np.diag(root) ** 2 for root in roots])


def _root(rows: Array) -> Array:
    """The upper triangular R whose R Rᵀ is the Gram matrix."""
    count, width = rows.shape
    gram = (rows.T @ rows).astype(np.float64) / count
    power = np.diag(gram) + 1e-3 * np.median(np.diag(gram)) + 1e-30
    # Few rows show correlations that are mere chance, so the fewer, the less they are believed.
    # Trusting them more would fit the sample, and make other kinds of input less exact.
    doubt = 0.02 + min(1.3 * width / (width + count), 0.7)
    gram *= 1 - doubt
    np.fill_diagonal(gram, power)
    return np.ascontiguousarray(np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1], np.float32)


@dataclass(frozen=True)
class Grid:
    """The integers that a weight may become."""

    low: int
    high: int
    # The step of each column, given a block of rows.
    steps_for: Callable[[Array], Array]
    block: int = 32
    # Without VNNI, x86 adds the products of rows 2k and 2k + 1 in 16 bits, and saturates. A bound
    # on each pair's sum prevents that, and keeps more precision than 7-bit weights do.
    bounds_pairs: bool = False


def rounded(weights: Array, grid: Grid, correlation: Correlation | None) -> tuple[Array, Array]:
    """The integers, and a row of steps for each block of rows."""
    integers, errors = np.empty(weights.shape, np.int8), np.empty(weights.shape, np.float32)
    all_steps = []
    for start, first, feedback in _blocks(len(weights), grid.block, correlation):
        targets = weights[start : start + grid.block]
        own = slice(start - first, start - first + len(targets))
        if feedback is not None:
            targets = targets + feedback[: own.start, own].T @ errors[first:start]
        all_steps.append(steps := grid.steps_for(targets))
        for index, target in enumerate(targets):
            row = start + index
            if feedback is not None:
                target = target + feedback[own, own][:index, index] @ errors[start:row]
            nearest = np.rint(target / steps).clip(grid.low, grid.high)
            if grid.bounds_pairs and row % 2:
                before = integers[row - 1].astype(np.float32)
                nearest = nearest.clip(-128 - before, 128 - before)
            integers[row], errors[row] = nearest, weights[row] - nearest * steps
    return integers, np.array(all_steps, np.float32)


def _blocks(
    height: int, block: int, correlation: Correlation | None
) -> Iterator[tuple[int, int, Array | None]]:
    """The first row of each block, that of its span, and the span's feedback."""
    for start in range(0, height, block):
        span = start // _SPAN
        yield start, span * _SPAN, correlation.feedback[span] if correlation else None


def column_steps(weights: Array) -> Array:
    """The int8 step of each column, at which no pair of rows saturates."""
    pairs = weights[:-1:2] + weights[1::2]
    peaks = np.maximum(np.abs(weights).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    return np.asarray(np.maximum(peaks / 127, 1e-30), np.float32)


def rounded_by_column(weights: Array, steps: Array, correlation: Correlation | None) -> Array:
    grid = Grid(-127, 127, lambda _block: steps, bounds_pairs=True)
    return rounded(weights, grid, correlation)[0]
