import numpy as np
from onnx import numpy_helper

from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import Graph

RULE, STEP = "integer-weights", np.float32(1 / 64)
# Halves, which round to even, and numbers past both ends of int8.
WEIGHTS = np.linspace(-160, 159.5, 640).reshape(32, 20) / 64


def rounded(g, x, *grid, **settings):
    grid = grid or (STEP, np.int8(0))
    return g.DequantizeLinear(g.QuantizeLinear(x, *grid, **settings), *grid, **settings)


def stored(model):
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    return [each.dtype.name for each in arrays if each.size == WEIGHTS.size]


def clipped(g, w):
    integers = g.Clip(g.QuantizeLinear(w, STEP, np.int8(0)), np.int8(-7), np.int8(7))
    return g.DequantizeLinear(integers, STEP, np.int8(0))


@cases(
    one_step=(rounded, "int8"),
    offset=(lambda g, w: rounded(g, w, STEP, np.uint8(100)), "uint8"),
    no_zero_point=(lambda g, w: rounded(g, w, STEP), "uint8"),
    by_column=(lambda g, w: rounded(g, w, np.linspace(0.01, 0.03, 20), np.int8([0] * 20)), "int8"),
    transposed=(lambda g, w: rounded(g, g.Transpose(g.const(WEIGHTS.T))), "int8"),
    clipped=(clipped, "int8"),
    read_twice=(lambda g, w: g.Tanh(rounded(g, w)) + rounded(g, w), "int8"),
)
def test_a_weight_is_stored_as_the_integers_that_it_becomes(case):
    g = Graph()
    y = g.input("B", 32) @ case[0](g, g.const(WEIGHTS))
    assert stored(check(g, y, RULE, {"QuantizeLinear": 0})[0]) == [case[1]]


@cases(
    read_in_float_too=lambda g: rounded(g, w := g.const(WEIGHTS)) + w,
    overridable=lambda g: rounded(g, g.overridable(WEIGHTS)),
    fed_step=lambda g: rounded(g, g.const(WEIGHTS), g.input(fill=lambda *_: 0.02), np.int8(0)),
    not_a_number=lambda g: rounded(g, g.const(np.where(WEIGHTS, WEIGHTS, np.nan))),
)
def test_other_weights_stay_in_float(case):
    g = Graph()
    assert stored(check(g, g.input("B", 32) @ case(g), RULE)[0]) == ["float32"]
