"""What a NaN guard or a Where cleared in the original is still cleared."""

import numpy as np
import pytest

from tests.support.blocks import HEADS_FIRST, cases, dense, every_target, scores_of
from tests.support.check import check
from tests.support.graphs import Graph

SIZES = [{"B": 2, "S": 3, "L": 5}, {"B": 1, "S": 1, "L": 2}]


def spoiled(number):
    """The first feature of the first token of the first row."""

    def fill(rng, shape):
        data = rng.standard_normal(shape)
        data.flat[0] = number
        return data

    return fill


def guarded(g, scores):
    weights = g.Softmax(scores)
    return g.Where(g.IsNaN(weights), 0.0, weights)


def projected(g, x):
    return g.transpose(g.reshape(dense(g, x), 0, 0, 2, 4), *HEADS_FIRST)


@every_target
@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("at", ["q", "k", "v", "qv"])
def test_a_guard_clears_rows_and_keeps_what_the_values_hold(at, number, target):
    g = Graph()
    query, key, value = (
        g.input("B", 2, "S" if name == "q" else "L", 4, fill=spoiled(number if name in at else 0))
        for name in "qkv"
    )
    y = guarded(g, scores_of(g, query, key)) @ value
    check(g, y, "attention", {"Softmax": 0}, sizes=SIZES, target=target)


def cross_attention(g, x):
    states = g.input("B", "L", 8)
    return projected(g, x), projected(g, states), projected(g, states)


def unprojected(g, x):
    return [g.transpose(g.reshape(x, 0, 0, 2, 4), *HEADS_FIRST)] * 3


def with_cleaned_values(g, x):
    return projected(g, x), projected(g, x), projected(g, g.Where(g.IsNaN(x), 0.0, x))


def with_unit_queries(g, x):
    query = projected(g, x) * np.array([[[0.0]], [[1.0]]])
    states = g.Where(g.IsNaN(x), 0.0, x)
    query = g.Where(g.IsNaN(query), 0.0, query)
    unit = query / g.Sqrt(g.reduce("Sum", query * query, -1))
    return unit, projected(g, states), projected(g, states)


def over_the_later_tokens(g, x):
    return projected(g, x), *(g.slice(projected(g, x), 2, 1, 9) for _ in "kv")


def with_timestamps(g, x):
    states = g.input("B", "S", 8)
    return projected(g, states + g.Sin(x)), projected(g, states), projected(g, states)


@cases(
    later_tokens=over_the_later_tokens,
    timestamps=with_timestamps,
    cross=cross_attention,
    unprojected=unprojected,
    cleaned=with_cleaned_values,
    zero_by_zero=with_unit_queries,
)
def test_a_guard_stays_where_the_values_may_be_clean(case):
    g = Graph()
    query, key, value = case(g, g.input("B", "S", 8, fill=spoiled(np.nan)))
    y = guarded(g, scores_of(g, query, key)) @ value
    check(g, y, "attention", {"Softmax": 0}, sizes=SIZES[:1])


@pytest.mark.parametrize("cached", [False, True])
def test_a_guard_goes_where_the_values_would_hold_the_nan_too(cached):
    g = Graph()
    x = g.input("B", "S", 8, fill=spoiled(np.nan))
    query, *pair = (projected(g, x) for _ in range(3))
    pair = [g.Concat(g.input("B", 2, "L", 4), each, axis=2) if cached else each for each in pair]
    y = guarded(g, scores_of(g, query, pair[0])) @ pair[1]
    check(g, [y, *pair[: 2 * cached]], "attention", {"Softmax": 0, "IsNaN": 0}, sizes=SIZES)


def all_but_the_first(g, *shape):
    def fill(_rng, sizes):
        return np.arange(np.prod(sizes)).reshape(sizes) > 0

    return g.input(*shape, dtype=bool, fill=fill)


@every_target
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
@cases(
    keys=("k", lambda g: all_but_the_first(g, "B", 1, 1, "L")),
    keys_of_a_full_mask=(
        "k",
        lambda g: g.And(all_but_the_first(g, "L"), g.input("S", 1, dtype=bool)),
    ),
    queries=("q", lambda g: all_but_the_first(g, "B", 1, "S", 1)),
)
def test_a_where_hides_missing_values(case, fill, target):
    (at, keep), g = case, Graph()
    query = g.input("B", 2, "S", 4, fill=spoiled(np.nan if at == "q" else 0))
    key = g.input("B", 2, "L", 4, fill=spoiled(np.nan if at == "k" else 0))
    y = g.Softmax(g.Where(keep(g), scores_of(g, query, key), fill)) @ g.input("B", 2, "L", 4)
    check(g, y, "attention", {"Softmax": 0}, sizes=SIZES, target=target)
