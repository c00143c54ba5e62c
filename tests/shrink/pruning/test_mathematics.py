"""The ranking and the fit, against the same found by brute force."""

import numpy as np
import pytest

from onnxfuse.shrink.pruning.moments import Moments
from onnxfuse.shrink.pruning.ranking import rank


def correlated(rows, width, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, width)) @ random.standard_normal((width, width)), random


@pytest.mark.parametrize(("units", "block"), [(12, 1), (6, 4), (96, 1)])
def test_each_loss_is_what_a_least_squares_fit_of_the_rest_leaves(units, block):
    x, random = correlated(20_000, units * block)
    x += 0.5 * random.standard_normal(x.shape)
    weights = random.standard_normal((units * block, 5))
    ranking = rank(x.T @ x / len(x), len(x), weights, units)
    assert sorted(ranking.order) == list(range(units)) and ranking.free == 0

    def loss(kept):
        own = x.reshape(len(x), units, block)[:, kept].reshape(len(x), -1)
        return np.linalg.lstsq(own, x @ weights, rcond=None)[1].sum() / len(x)

    for count in (units - 1, units // 2, 1):
        assert ranking.losses[units - count - 1] == pytest.approx(
            loss(ranking.kept(count)), rel=0.03
        )
    if units < 20:
        alone = [loss(np.delete(np.arange(units), each)) for each in range(units)]
        assert ranking.order[0] == np.argmin(alone)


def test_many_free_units_all_come_first_and_one_of_each_pair_stays():
    x, random = correlated(4000, 256)
    x[:, :40], x[:, 40:100] = 0, 3 * x[:, 100:160]
    ranking = rank(x.T @ x / len(x), len(x), random.standard_normal((256, 8)), 256)
    kept = set(ranking.kept(256 - 100))
    assert ranking.free >= 100 and kept.isdisjoint(range(40))
    assert all((each in kept) != (each + 60 in kept) for each in range(40, 100))


def fitted(x, y):
    moments = Moments(x.shape[1], y.shape[1])
    for part in np.array_split(np.arange(len(x)), 7):
        moments.add(np.ones(len(part), np.float32), np.float32(x[part]), np.float32(y[part]))
    return moments.regression()


def test_an_exact_relation_is_found_even_far_from_zero():
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((5000, 20)) + 300, random.standard_normal((20, 3))
    found, bias = fitted(x, x @ weights + 7)
    np.testing.assert_allclose(found, weights, atol=1e-4)
    np.testing.assert_allclose(bias, 7, atol=0.1)


def test_noise_is_not_fitted():
    random = np.random.default_rng(0)
    x, y = random.standard_normal((300, 200)), random.standard_normal((300, 30))
    plain = np.linalg.lstsq(x, y, rcond=None)[0]
    assert np.linalg.norm(fitted(x, y)[0]) < 0.5 * np.linalg.norm(plain)
