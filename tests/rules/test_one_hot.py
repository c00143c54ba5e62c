import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import Graph

RULE, GATHERED = "one-hot-product", {"MatMul": 0, "Gemm": 0, "Gather": 1, "OneHot": 0}
SIZES = [{"B": 3}, {"B": 0}]


def ids(g, *shape, dtype=np.int64):
    """Every id from far below the table to far above it, and the ends of their type."""
    limits = np.iinfo(dtype)
    every = np.array([limits.min, limits.max, *range(max(-8, limits.min), 12)], dtype)
    return g.input(*(shape or ("B", 8)), dtype=dtype, fill=lambda _, sizes: np.resize(every, sizes))


def compared(g, counter=(0, 1, 2, 3, 4), dtype=np.int64):
    return g.Equal(g.unsqueeze(ids(g, dtype=dtype), 2), np.array(counter, dtype))


def compared_floats(g):
    return g.Equal(g.Round(g.input("B", 1)), np.arange(5.0))


def op(g, levels=(0.0, 1.0), **settings):
    return g.OneHot(ids(g), 5, levels, **settings)


@cases(
    int32=lambda g: g.cast(compared(g, [[range(5)]], np.int32)),
    uint8=lambda g: g.cast(compared(g, dtype=np.uint8)),
    from_three=lambda g: g.cast(compared(g, range(3, 8))),
    from_below_zero=lambda g: g.cast(compared(g, range(-2, 3))),
    counter_first=lambda g: g.cast(g.Equal(np.arange(5), ids(g, "B", 8, 1))),
    where=lambda g: g.Where(compared(g), 1.0, 0.0),
    op=op,
    op_on_integers=lambda g: g.cast(op(g, (0, 1), axis=2)),
)
def test_each_spelling_picks_rows_and_gives_zeros_for_other_ids(case):
    g = Graph()
    check(g, case(g) @ g.weight(5, 3) + g.weight(3), RULE, GATHERED, sizes=SIZES)


def test_a_range_counts_a_large_table():
    g = Graph()
    hot = g.cast(g.Equal(ids(g, "B", 8, 1), g.reshape(g.Range(0, 300, 1), 1, 1, -1)))
    check(g, hot @ g.weight(300, 3), RULE, GATHERED | {"Range": 0}, sizes=SIZES)


def test_a_gemm_keeps_its_bias():
    g = Graph()
    y = g.Gemm(g.OneHot(ids(g, 22), 5, [0.0, 1.0]), g.weight(3, 5), g.weight(3), transB=1)
    check(g, y, RULE, GATHERED)


def test_a_table_that_is_read_again_is_stored_once():
    g = Graph()
    table = g.weight(5, 64)
    model, _ = check(g, [op(g) @ table, g.input(2, 5) @ table], RULE, {"MatMul": 1}, sizes=SIZES)
    assert sum(64 in each.dims for each in model.graph.initializer) == 1


def test_ids_that_are_known_to_fit_are_not_tested():
    g = Graph()
    known = g.cast(g.Less(g.input("B", 8), 0.0), np.int64)
    check(g, g.OneHot(known, 5, [0.0, 1.0]) @ g.weight(5, 3), RULE, GATHERED | {"Where": 0})


@cases(
    shuffled=lambda g: g.cast(compared(g, [0, 2, 1, 3, 4])),
    repeated=lambda g: g.cast(compared(g, [0, 1, 1, 3, 4])),
    an_id_for_each_place=lambda g: g.cast(g.Equal(ids(g, "B", 5), np.arange(5))),
    smoothed=lambda g: op(g, (0.1, 0.9)),
    inverted=lambda g: g.Where(compared(g), 0.0, 1.0),
    another_axis=lambda g: g.OneHot(ids(g, "B", 5), 5, [0.0, 1.0], axis=1),
)
def test_other_vectors_keep_their_product(case):
    g = Graph()
    check(g, case(g) @ g.weight(5, 3), RULE, sizes=SIZES)


@cases(
    infinite=(lambda g: op(g) @ g.const(np.diag([1, 1, np.inf, 1, 1])), 17, "infinity"),
    fed=(lambda g: op(g) @ g.input(5, 3), 17, "may hold NaN"),
    floats=(lambda g: g.cast(compared_floats(g)) @ g.weight(5, 3), 17, "not integers"),
    old=(lambda g: op(g) @ g.weight(5, 3), 9, "negative ids"),
)
def test_it_says_why_it_declines(case):
    build, opset, reason = case
    g = Graph(opset)
    check(g, build(g), RULE, declined=reason, sizes=SIZES)


@pytest.mark.parametrize("spell", [op, lambda g: g.cast(compared(g))])
def test_the_rewrite_passes_its_own_check(spell):
    g = Graph()
    report = onnxfuse.optimize(g.model(spell(g) @ g.weight(5, 3))).report
    assert report.fusions[RULE] == 1 and not report.left_out and not report.rewrite_checks.unchecked
