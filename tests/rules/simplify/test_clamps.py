import numpy as np
import pytest

from tests.support.blocks import cases, with_special_values
from tests.support.check import check, op_counts
from tests.support.graphs import Graph


@pytest.mark.parametrize("opset", [9, 17])
@cases(
    min_max=(lambda g, x: g.Max(g.Min(x, 0.75), -0.5), "Clip"),
    bound_first=(lambda g, x: g.Min([0.75], g.Max(-0.5, x)), "Clip"),
    relu_clip=(lambda g, x: g.clip(g.Relu(x), -0.5, 0.75), "Clip"),
    clip_relu=(lambda g, x: g.Relu(g.clip(x, -0.5, 0.75)), "Clip"),
    apart=(lambda g, x: g.Max(g.Min(x, -0.5), 0.5), "Clip"),
    crossed_bounds=(lambda g, x: g.Relu(g.Max(g.Min(g.Max(x, 1.0), 0.5), -1.0)), "Clip"),
    one_side=(lambda g, x: g.Max(g.Relu(x), 0.5), "Max"),
    other_side=(lambda g, x: g.Min(g.Min(x, 0.25), 0.5), "Min"),
    relus=(lambda g, x: g.Relu(g.Max(x, -1.0)), "Relu"),
)
def test_a_row_of_them_becomes_one(case, opset):
    g = Graph(opset)
    model, _ = check(g, case[0](g, g.input("B", 4, fill=with_special_values)), "clip-chain", {})
    assert op_counts(model) == {case[1]: 1}


@cases(
    for_each_column=lambda g, x: g.Max(g.Min(x, 0.75), g.weight(4)),
    fed_bound=lambda g, x: g.Max(g.Min(x, g.overridable(0.75)), -0.5),
    raises_the_rank=lambda g, x: g.Max(g.Relu(x), np.full((1, 1, 1), 0.5)),
    read_twice=lambda g, x: g.Min(y := g.Relu(x), 0.5) * y,
    three_operands=lambda g, x: g.Max(g.Relu(x), 0.5, g.Neg(x)),
    nan=lambda g, x: g.Max(g.Relu(x), np.nan),
)
def test_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 4)), "clip-chain")


@cases(
    floors=lambda g, x: g.Clip(g.Clip(x, min=0.25), min=0.5),
    ceilings=lambda g, x: g.Clip(g.Clip(x, min=-np.inf, max=0.5), min=-np.inf, max=0.25),
    open_above=lambda g, x: g.Clip(g.Relu(x), min=0.5, max=np.inf),
)
def test_no_bound_is_broadcast_at_opset_7(case):
    g = Graph(7)
    check(g, case(g, g.input("B", 4)), None, {"Max": 0, "Min": 0})
