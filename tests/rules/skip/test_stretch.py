"""A mask that is stretched over the queries is computed for each key."""

import numpy as np

from tests.support import encoders, runtime
from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import Graph

RULE = "key-mask"


def attended(g, bias_of, attend=encoders.plain):
    return attend(g, g.input("B", "S", 8), bias_of(g, g.mask("B", "S")))


@cases(
    filled=(encoders.KEY_MASKS["stretched"], encoders.plain),
    inverted=(encoders.inverted_and_filled, encoders.plain),
    guarded=(encoders.KEY_MASKS["stretched_and_infinite"], encoders.guarded),
)
def test_nothing_is_computed_on_the_stretched_mask(case):
    g = Graph()
    result, _ = check(g, attended(g, *case), RULE, {"Softmax": 0})
    stretched = {node.output[0] for node in result.graph.node if node.op_type == "Expand"}
    readers = {n.op_type for n in runtime.nodes_in(result.graph) if stretched & set(n.input)}
    assert not readers & {"Cast", "Where", "Sub", "Pad"}


def with_a_causal_term(g, mask):
    return encoders.KEY_MASKS["stretched"](g, mask) + encoders.causal(g, mask)


def transposed(g, mask):
    return g.transpose(encoders.KEY_MASKS["stretched"](g, mask), 0, 1, 3, 2)


def summed_over_the_queries(g, mask):
    return g.CumSum(g.cast(encoders.stretched(g, mask)), np.array(2))


def shifted_along_the_queries(g, mask):
    return g.pad(g.cast(encoders.stretched(g, mask)), [0, 0, 1, 0, 0, 0, -1, 0], -3.0)


@cases(
    causal=with_a_causal_term,
    transposed=transposed,
    summed=summed_over_the_queries,
    shifted=shifted_along_the_queries,
)
def test_a_mask_that_differs_between_queries_stays(case):
    g = Graph()
    check(g, attended(g, case), RULE, sizes=[{"B": 3, "S": 5}])
