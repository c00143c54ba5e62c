"""Orders a group's units by what their loss costs once the others have made up for it.

This is Optimal Brain Surgeon on one layer: with H the covariance of the reader's input, removing
a unit with weights w adds wᵀ (H⁻¹)ᵤᵤ⁻¹ w to the squared error of the layer's result.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxfuse.graph.facts import Array

_ROUNDS = 32
# A unit is free if nearly all its loss is the ridge's: it is dead, or the others predict it.
_FREE = 0.02
# That can be told with this many rows for each column, and is then taken for this much less loss.
_ROWS_TO_TELL, _DISCOUNT = 2, 1e-6


@dataclass(frozen=True)
class Ranking:
    order: Array  # the units, from the first to go
    losses: Array  # the squared error once the first 1, 2, … of them are gone
    free: int  # how many of the first cost nothing

    def kept(self, count: int) -> Array:
        return np.sort(self.order[len(self.order) - count :])


def with_ridge(covariance: Array, rows: int) -> Array:
    """Few rows show relations that are mere chance."""
    share = 1e-4 + 0.02 * (len(covariance) / rows) ** 2
    ridge = share * (np.diag(covariance).mean() or 1)
    return np.asarray(covariance + ridge * np.eye(len(covariance)))


def rank(covariance: Array, rows: int, weights: Array, units: int) -> Ranking:
    """`weights` has a row for each of the covariance's, and each unit owns as many neighbours."""
    block, damped = len(weights) // units, with_ridge(covariance, rows)
    ridge = float(damped[0, 0] - covariance[0, 0]) * (rows >= _ROWS_TO_TELL * len(weights))
    inverse, weights = np.linalg.inv(damped), weights.astype(np.float64)
    left, order, losses, free = np.arange(units), list[int](), list[float](), list[bool]()
    while len(left):
        own, is_free = _losses(inverse, weights, block, ridge)
        count = min(max(units // _ROUNDS, 1), len(left))
        tried = np.argsort(own * np.where(is_free, _DISCOUNT, 1), kind="stable")[: 2 * count]
        columns = _columns(tried, block)
        limits = np.where(is_free[tried], 2 * own[tried], -1)
        picks = _one_by_one(inverse[np.ix_(columns, columns)], weights[columns], limits, count)
        gone = tried[[unit for unit, _, _ in picks]]
        order += left[gone].tolist()
        losses += [loss for _, loss, _ in picks]
        free += [each for _, _, each in picks]
        staying = np.setdiff1d(np.arange(len(left)), gone)
        out, rest = _columns(gone, block), _columns(staying, block)
        across = inverse[np.ix_(out, rest)]
        shares = np.linalg.solve(inverse[np.ix_(out, out)], across).T
        inverse, weights = inverse[np.ix_(rest, rest)], weights[rest] - shares @ weights[out]
        inverse -= shares @ across
        left = left[staying]
    return Ranking(np.array(order), np.cumsum(losses), [*free, False].index(False))


def _columns(units: Array, block: int) -> Array:
    return np.asarray((units[:, None] * block + np.arange(block)).ravel())


def _blocks(matrix: Array, block: int) -> Array:
    count = len(matrix) // block
    return np.asarray(np.einsum("uiuj->uij", matrix.reshape(count, block, count, block)))


def _losses(inverse: Array, weights: Array, block: int, ridge: float) -> tuple[Array, Array]:
    """Of each unit alone, and whether it is free."""
    by_unit, rows = (each.reshape(len(each) // block, block, -1) for each in (weights, inverse))
    solved = np.linalg.inv(_blocks(inverse, block)) @ by_unit
    losses = np.einsum("uij,uij->u", solved, by_unit)
    moved = np.einsum("uij,uij->u", rows @ rows.transpose(0, 2, 1) @ solved, solved)
    return losses, losses - ridge * moved <= _FREE * losses


def _one_by_one(
    inverse: Array, weights: Array, limits: Array, count: int
) -> list[tuple[int, float, bool]]:
    """Of two equal units each is free, until the other is gone. Below its limit, one is free."""
    block, products = len(weights) // len(limits), weights @ weights.T
    left, picks = np.arange(len(limits)), list[tuple[int, float, bool]]()
    for _ in range(count):
        own = np.linalg.solve(_blocks(inverse, block)[left], _blocks(products, block)[left])
        losses = np.maximum(np.einsum("uii->u", own), 0)
        is_free = losses <= limits[left]
        losses *= np.where(is_free, _DISCOUNT, 1)
        best = int(losses.argmin())
        if picks and picks[-1][2] and not is_free[best]:
            break  # Free units that were not tried must come first.
        picks.append((unit := int(left[best]), float(losses[best]), bool(is_free[best])))
        out, left = slice(unit * block, (unit + 1) * block), np.delete(left, best)
        shares = np.linalg.solve(inverse[out, out], inverse[out]).T
        inverse = inverse - shares @ inverse[out]
        products = products - shares @ products[out]
        products -= products[:, out] @ shares.T
    return picks
