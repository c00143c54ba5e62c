"""The sums that a least-squares fit needs, whose size does not depend on the number of rows."""

from __future__ import annotations

import numpy as np

from onnxfuse.graph.facts import Array

_CHUNK = 4096
# The ridge, as a share of the mean variance, starts here and then follows the evidence.
_FIRST_RIDGE, _LEAST_RIDGE, _MOST_RIDGE = 1e-2, 1e-7, 1e2
_MOST_SOLVES, _TRACE_PROBES = 3, 8


class Moments:
    """Of weighted rows `x`, and of the `y` that they should predict."""

    def __init__(self, width: int, results: int = 0, ridge: float | None = None) -> None:
        self.ridge = ridge or _FIRST_RIDGE
        self.count, self._width, self._weight, self._power = 0, width, 0.0, 0.0
        self._products, self._sums = np.zeros((width, width + results)), np.zeros(width + results)
        self._waiting: list[tuple[Array, Array]] = []
        # Sums in float32 would lose a small spread around a large mean.
        self._shift: Array | None = None

    def add(self, weights: Array, *parts: Array) -> None:
        self._waiting.append((weights, np.hstack(parts)))
        if sum(len(own) for own, _ in self._waiting) >= _CHUNK:
            self._sum_up()

    def _sum_up(self) -> None:
        if not any(len(own) for own, _ in self._waiting):
            return
        weights, rows = map(np.concatenate, zip(*self._waiting, strict=True))
        self._shift = rows.mean(axis=0) if self._shift is None else self._shift
        rows -= self._shift
        rows *= weights[:, None]
        x, y = np.ascontiguousarray(rows[:, : self._width]), rows[:, self._width :]
        self._products[:, : self._width] += x.T @ x
        self._products[:, self._width :] += x.T @ y
        self._sums += weights @ rows
        self._power += float(np.einsum("ij,ij->", y, y, dtype=np.float64))
        self._weight += float(weights @ weights)
        self.count, self._waiting = self.count + len(rows), []

    def centred(self) -> tuple[Array, Array]:
        """The means of x and y side by side, and their covariances with x. It ends the summing."""
        self._sum_up()
        offsets = self._sums / (self._weight or 1)
        self._products /= self._weight or 1
        self._products -= np.outer(offsets[: self._width], offsets)
        self._power = self._power / (self._weight or 1) - np.square(offsets[self._width :]).sum()
        return offsets + (0 if self._shift is None else self._shift), self._products

    def regression(self) -> tuple[Array, Array]:
        """The weights and the bias that predict y. It moves `ridge` to where the evidence asks."""
        (means, products), width = self.centred(), self._width
        gram, cross = products[:, :width], products[:, width:]
        unit, ridge, weights = np.diag(gram).mean() if width else 0, self.ridge, cross * 0
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (width, _TRACE_PROBES))
        for _ in range(_MOST_SOLVES if unit > 0 and cross.any() else 0):
            solved = np.linalg.solve(
                gram + ridge * unit * np.eye(width), np.hstack([cross, probes])
            )
            weights, traced = np.split(solved, [cross.shape[1]], axis=1)
            # MacKay's update: the noise that is left, over the size of the weights that it fixes.
            fixed = max(width - ridge * unit * np.vdot(probes, traced) / _TRACE_PROBES, 1)
            size = np.vdot(weights, weights)
            left = max(self._power - np.vdot(weights, cross) - ridge * unit * size, 0)
            wanted = left / max(self.count - fixed, 1) * fixed / size / unit
            last, ridge = ridge, float(np.clip(wanted, _LEAST_RIDGE, _MOST_RIDGE))
            if last / 2 < ridge < last * 2:
                break
        self.ridge, bias = ridge, means[width:] - means[:width] @ weights
        return weights.astype(np.float32), bias.astype(np.float32)
