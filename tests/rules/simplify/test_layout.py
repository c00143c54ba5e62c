import pytest

from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import Graph

WITH_EMPTY_AXES = [{"B": 2, "S": 3}, {"B": 1, "S": 1}, {"B": 0, "S": 3}, {"B": 2, "S": 0}]


@pytest.mark.parametrize("opset", [11, 18])
@cases(
    two_transposes=(lambda g, x: g.transpose(g.transpose(x, 1, 0, 2), 0, 2, 1), 1, 0),
    inverse=(lambda g, x: g.Transpose(g.Transpose(x)), 0, 0),
    split_and_merged=(lambda g, x: g.reshape(g.reshape(x, 0, 0, 2, 4), 0, 0, 8), 0, 0),
    moved_one=(lambda g, x: g.transpose(g.unsqueeze(x, 0), 1, 2, 0, 3), 0, None),
    twice_split=(lambda g, x: g.reshape(g.reshape(x, 0, 0, 2, 4), 0, 0, 4, 2), 0, 1),
    heads_to_batch=(
        lambda g, x: g.transpose(g.transpose(g.reshape(x, 0, 0, 2, 4), 0, 2, 1, 3), 1, 0, 2, 3),
        1,
        1,
    ),
    axes_change_places=(
        lambda g, x: g.transpose(g.reshape(g.Transpose(x), 1, 8, -1), 1, 0, 2),
        1,
        1,
    ),
    new_axis_in_front=(lambda g, x: g.unsqueeze(g.reshape(x, 0, 0, 2, 4), 0), 0, None),
)
def test_chains_merge_even_for_empty_inputs(case, opset):
    (build, transposes, reshapes), g = case, Graph(opset)
    ops = {"Transpose": transposes} | ({} if reshapes is None else {"Reshape": reshapes})
    check(g, g.Sin(build(g, g.input("B", "S", 8))), None, ops, sizes=WITH_EMPTY_AXES)


@pytest.mark.parametrize("opset", [11, 18])
def test_a_computed_zero_copies_the_size_that_it_did(opset):
    g = Graph(opset)
    x = g.input("B", "S", 8)
    y = g.Reshape(g.unsqueeze(x, 0), g.sizes(g.size(x, 0) * g.size(x, 1), -1, 4))
    check(g, g.Sin(y), None, sizes=[{"B": 2, "S": 3}, {"B": 2, "S": 0}])


@cases(
    shuffle=lambda g, x: g.reshape(g.transpose(g.reshape(x, 0, 2, 3), 0, 2, 1), 0, 6),
    unrelated_split=lambda g, x: g.transpose(
        g.reshape(g.transpose(g.reshape(x, 0, 2, 3), 0, 2, 1), 0, 2, 3), 0, 2, 1
    ),
)
def test_chains_that_move_data_stay(case):
    g = Graph()
    check(g, case(g, g.input("B", 6)), "layout-chain")


def test_dropped_axes_that_come_back_are_kept():
    g = Graph()
    y = g.unsqueeze(g.Exp(g.mean(g.input("B", "S", 4), 1, keepdims=0)) + 1.0, 1)
    check(g, y, "kept-axes", {"Unsqueeze": 0, "Reshape": 0})


def test_an_axis_that_comes_back_elsewhere_is_not_the_dropped_one():
    g = Graph()
    check(g, g.unsqueeze(g.mean(g.input(4, 4, 4), 1, keepdims=0), 2), "kept-axes")
