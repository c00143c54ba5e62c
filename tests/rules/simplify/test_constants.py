import numpy as np
import pytest

from tests.support.blocks import cases
from tests.support.check import check
from tests.support.graphs import END, Graph


@cases(
    arithmetic=lambda g: g.Sqrt(g.weight(4, mean=3)) * 2.0,
    transposed_weight=lambda g: g.Transpose(g.weight(4, 64)),
    integer_division=lambda g: g.cast(g.Div([-7, 7, -8, 1], [2, -2, 3, 5])),
    remainder=lambda g: g.cast(g.Mod([-7, 7, -8, 1], [2, -2, 3, 5])),
    truncation=lambda g: g.cast(g.cast([-1.7, 1.7, -0.2, 2.5], np.int32)),
    wrap_around=lambda g: g.cast(g.cast([300, -1, 256, 7], np.uint8)),
    rounding=lambda g: g.Round([0.5, 1.5, -0.5, 2.5]),
    overflow=lambda g: g.cast(g.cast([7e4, 1e-8, 1.0, 0.1], np.float16)),
    large_integers=lambda g: g.cast(g.Sub([2**62 + 3] * 4, [2**62] * 4)),
    reversal=lambda g: g.slice(g.weight(4), 0, -1, -END, -1),
)
def test_constants_fold_to_what_onnxruntime_computes(case):
    g = Graph()
    check(g, g.input("B", 1, 4) * case(g), "constant-folding", {"Mul": 1, "Cast": 0})


@cases(
    growth=lambda g: g.Tile(g.weight(1, 4), [500, 1]),
    overridable=lambda g: g.Sqrt(g.overridable(np.ones(4))),
    quantized=lambda g: g.DequantizeLinear(np.arange(4, dtype=np.int8), 0.5),
    opaque=lambda g: g.op("opaque.Sin", g.weight(4)),
    random=lambda g: g.RandomUniformLike(g.weight(4), seed=1.0),
)
def test_what_is_never_folded(case):
    g = Graph()
    check(g, g.input(4) * case(g), "constant-folding")


def test_a_constant_output_keeps_its_name():
    g = Graph()
    folded = g.Neg(g.weight(4))
    check(g, [g.input(4) + folded, folded, g.Identity(folded)], "constant-folding", {"Neg": 0})


def test_sizes_become_a_constant_target():
    g = Graph()
    x = g.input("B", "S", 8)
    y = g.reshape(g.Tanh(x), g.size(x, 0), g.size(x, 1), 2, g.size(x, 2) / 2)
    check(g, y, "shape-arithmetic", {"Shape": 0, "Gather": 0, "Concat": 0, "Reshape": 1})


@cases(
    negative_quotient=lambda g, x, n: (n - 4) / 2,
    negative_divisor=lambda g, x, n: (3 * n) / -2,
    minimum=lambda g, x, n: g.Min(n - 3, 1),
    maximum=lambda g, x, n: g.Max(2 - n, n - 3),
    comparison=lambda g, x, n: g.Where(g.Equal(n, 1), 7, n),
    truth=lambda g, x, n: g.cast(g.cast(n - 1, bool), np.int64),
    overflow=lambda g, x, n: g.cast(g.cast(n * 2**30, np.int32), np.int64),
    clamped_slice=lambda g, x, n: g.Shape(g.slice(x, 1, 0, 3)),
    slice_from_the_end=lambda g, x, n: g.Shape(g.slice(x, 1, g.sizes(-n + 1), END)),
    reversed_to_the_start=lambda g, x, n: g.Shape(g.slice(x, 2, -1, END, -1)),
    empty_range=lambda g, x, n: g.Shape(g.Range(3, n, 1)),
    broadcast=lambda g, x, n: g.Shape(g.slice(x, 1, 0, 1) + x),
    squeeze_without_axes=lambda g, x, n: g.Size(g.Shape(g.Squeeze(x))),
    target_that_may_be_zero=lambda g, x, n: g.Shape(g.reshape(x, 0, n / 9, -1)),
    target_that_may_be_minus_one=lambda g, x, n: g.Shape(g.reshape(x, 0, g.Min(n, 1) - 2)),
    pooled=lambda g, x, n: g.Shape(
        g.MaxPool(g.transpose(x, 0, 2, 1), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    ),
)
def test_size_arithmetic_holds_at_every_size(case):
    g = Graph()
    x = g.input("B", "S", 4)
    _, report = check(g, case(g, x, g.size(x, 1)), None)
    assert report.after.nodes <= report.before.nodes + 3


def test_two_outputs_may_hold_one_fixed_shape():
    g = Graph()
    x = g.input(2, 4)
    check(g, [g.Shape(g.Sin(x)), g.Shape(g.Cos(x))], "shape-arithmetic", {"Shape": 0})


def test_two_outputs_may_hold_one_dynamic_shape():
    g = Graph()
    x = g.input("B", 4)
    check(g, [g.Shape(g.Sin(x)), g.Shape(g.Cos(x))], "shape-arithmetic", {"Sin": 0, "Cos": 0})


@pytest.mark.parametrize("name", ["?", "None", "unk"])
def test_placeholder_names_are_not_one_size(name):
    g = Graph()
    other = g.input(name, fill=lambda rng, shape: rng.random(shape[0] + 1))
    check(g, g.Equal(g.size(g.input(name), 0), g.size(other, 0)), None, {"Equal": 1})


@cases(
    constant=lambda g, x: g.const(False),
    fixed_size=lambda g, x: g.Equal(g.size(x, 1), 4),
    rank=lambda g, x: g.Equal(g.Size(g.Shape(x)), 3),
)
def test_a_known_condition_picks_its_branch(case):
    g = Graph()
    x = g.input("B", 4)
    y = g.branch(case(g, x), lambda: g.Sin(x) + g.weight(4), lambda: x)
    check(g, y, "constant-if", {"If": 0})


@cases(
    dynamic_size=lambda g, x: g.Equal(g.size(x, 0), 1),
    data=lambda g, x: g.Greater(g.ReduceSum(x, keepdims=0), 0.0),
    overridable=lambda g, x: g.Greater(g.overridable(0.0), 0.5),
)
def test_an_open_condition_keeps_both_branches(case):
    g = Graph()
    x = g.input("B", 4)
    check(g, g.branch(case(g, x), lambda: g.Sin(x), lambda: g.Cos(x)), "constant-if")
