"""The products on one input, which share its smoothing and its quantization."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxfuse.graph.facts import Array
from onnxfuse.shrink.integer import smoothing
from onnxfuse.shrink.integer.encoding import Encoding, Stored
from onnxfuse.shrink.integer.matrices import Matrix
from onnxfuse.shrink.integer.rounding import Correlation
from onnxfuse.shrink.integer.samples import Sample

# Errors are estimated on this many rows of the input and columns of the weights.
_ROWS, _COLUMNS = 256, 128
_ROUGH_SPAN = 768  # and on the correlations within this many channels
# Smoothing may cost a pass over the input, so it must leave no more than this of the error.
_WORTHWHILE = 0.85


class Siblings:
    def __init__(
        self, matrices: Sequence[Matrix], sample: Sample | None, usual: type[Encoding]
    ) -> None:
        self.sample, self.stored = sample, Stored("smoothing")
        self.divisors: Array | None = None
        self._encoded: dict[tuple[Matrix, type[Encoding]], Encoding] = {}
        self._columns = {each: _some(each.numpy().T, _COLUMNS).T for each in matrices}
        if sample is None:
            rows = np.random.default_rng(0).standard_normal((32, matrices[0].dims[0]), np.float32)
            self._trial = Sample(rows, rows.min(axis=0), rows.max(axis=0), 1)
            self._unexplained = np.ones(rows.shape[1], np.float32)
        else:
            self._trial = sample.with_rows(_some(sample.rows, _ROWS))
            self._unexplained = Correlation(sample.level_rows(), _ROUGH_SPAN).unexplained
            self.divisors = self._best_divisors(sample, usual)

    def _best_divisors(self, sample: Sample, usual: type[Encoding]) -> Array | None:
        def total(divisors: Array | None) -> float:
            return sum(self._error(matrix, usual, divisors) for matrix in self._columns)

        columns = np.hstack([w / (np.abs(w).max(axis=0) + 1e-30) for w in self._columns.values()])
        weight_sizes = np.sqrt(np.square(columns).mean(axis=1))
        sizes = np.abs(sample.level_rows()).max(axis=0)
        best = min(smoothing.candidates(sizes, weight_sizes), key=total)
        return best if total(best) < _WORTHWHILE * total(None) else None

    def error(self, matrix: Matrix, encoding: type[Encoding]) -> float:
        """The square of the relative error in a row of the product, as its inputs let expect."""
        return self._error(matrix, encoding, self.divisors)

    def _error(self, matrix: Matrix, encoding: type[Encoding], divisors: Array | None) -> float:
        factors = np.ones(1, np.float32) if divisors is None else divisors
        trial, weights = self._trial.over(divisors), self._columns[matrix] * factors[:, None]
        trial, weights = trial.with_rows(encoding.mixed(trial.rows)), encoding.mixed(weights.T).T
        # Rounding adds noise of a twelfth of the squared step, but never more than the number.
        noise = np.minimum(np.square(encoding.input_steps(trial)) / 12, np.square(trial.rows))
        of_input = noise @ np.square(weights).mean(axis=1)
        weight_noise = np.square(encoding.weight_steps(weights)).mean(axis=1) / 12
        of_weights = np.sum(self._unexplained / factors**2 * weight_noise) * self._loudness
        return float(np.mean((of_input + of_weights) / self._signals[matrix])) + 1e-12

    @cached_property
    def _loudness(self) -> Array:
        power = np.square(self._trial.rows).mean(axis=1)
        return np.asarray(power / (np.median(power) or 1))

    @cached_property
    def _signals(self) -> dict[Matrix, Array]:
        powers = {m: np.square(self._trial.rows @ w).mean(axis=1) for m, w in self._columns.items()}
        return {matrix: each + 0.1 * np.median(each) + 1e-30 for matrix, each in powers.items()}

    def encoded(self, matrix: Matrix, encoding: type[Encoding]) -> Encoding:
        if (matrix, encoding) not in self._encoded:
            seen = self.sample and self._trial.over(self.divisors)
            seen = seen and seen.with_rows(encoding.mixed(seen.rows))
            name, rounded = matrix.weight.name or "", self._rounded(matrix, encoding)
            self._encoded[matrix, encoding] = encoding(name, matrix.dims, seen, *rounded)
        return self._encoded[matrix, encoding]

    def _rounded(self, matrix: Matrix, encoding: type[Encoding]) -> tuple[Array, Array]:
        for (own, other), done in self._encoded.items():
            if own == matrix and other.rounds_like(encoding):
                return done.integers, done.steps
        weights = matrix.numpy()
        weights = weights if self.divisors is None else weights * self.divisors[:, None]
        weights = np.ascontiguousarray(encoding.mixed(weights.T).T)
        if self.sample is None:
            return encoding.encode(weights, None)
        rows = self.sample.over(self.divisors).level_rows()
        return encoding.encode(weights, Correlation(encoding.mixed(rows)))


def _some(rows: Array, count: int) -> Array:
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)])
