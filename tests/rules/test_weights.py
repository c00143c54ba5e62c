import numpy as np
import pytest

from tests.support.blocks import cases, dense
from tests.support.check import check
from tests.support.graphs import Graph

NO_ARITHMETIC = {"Mul": 0, "Div": 0, "Add": 0, "Sub": 0}


def batch_norm(g, x, scale=None, **settings):
    statistics = g.weight(4), g.weight(4), g.rng.uniform(0.5, 2, 4)
    return g.BatchNormalization(x, scale or g.weight(4), *statistics, epsilon=0.1, **settings)


def conv(g, x=None, **settings):
    return g.Conv(x or g.input("B", 4, 4, 4), g.weight(4, 4, 1, 1), **settings)


@cases(
    conv=conv,
    grouped=lambda g: g.Conv(g.input("B", 4, 5), g.weight(4, 2, 3), g.weight(4), group=2),
    transposed=lambda g: g.ConvTranspose(g.input("B", 4, 5), g.weight(4, 4, 3)),
    grouped_transposed=lambda g: g.ConvTranspose(g.input("B", 6, 5), g.weight(6, 2, 3), group=2),
    gemm=lambda g: g.Gemm(g.input("B", 4), g.weight(4, 4), g.weight(4), alpha=2.0, beta=0.5),
    gemm_transposed=lambda g: g.Gemm(g.input("B", 4), g.weight(4, 4), transB=1),
    gemm_bias_per_row=lambda g: g.Gemm(g.input(4, 4), g.weight(4, 4), g.weight(4, 1)),
    matmul=lambda g: dense(g, g.input("B", 4), 4, 4),
)
def test_batchnorm_folds(case):
    g = Graph()
    check(g, batch_norm(g, case(g)), "fold-batchnorm", {"BatchNormalization": 0})


@cases(
    across_rows=lambda g: batch_norm(g, dense(g, g.input("B", 4, 4), 4, 4)),
    overridable_scale=lambda g: batch_norm(g, conv(g), g.overridable(np.ones(4))),
    overridable_weight=lambda g: batch_norm(
        g, g.Conv(g.input("B", 4, 4), g.overridable(np.ones((4, 4, 1))))
    ),
    computed_bias=lambda g: batch_norm(
        g, g.Conv(g.input("B", 4, 4), g.weight(4, 4, 1), g.input(4))
    ),
    training=lambda g: batch_norm(g, conv(g), training_mode=1, outputs=3)[0],
)
def test_batchnorm_near_misses(case):
    g = Graph()
    check(g, case(g), "fold-batchnorm")


def test_a_convolution_that_is_read_twice_keeps_its_batchnorm():
    g = Graph()
    x = conv(g)
    check(g, batch_norm(g, x) + x, "fold-batchnorm", declined="another consumer")


def test_float16_weights_are_not_scaled():
    g = Graph(dtype=np.float16)
    check(g, batch_norm(g, conv(g)), "fold-batchnorm", declined="narrow type")


def test_a_shared_weight_keeps_its_values_for_its_other_reader():
    g = Graph()
    weight = g.weight(4, 4, 1)
    first, second = (g.Conv(g.input("B", 4, 3), weight) for _ in range(2))
    check(g, [batch_norm(g, first), second], None, {"Conv": 2})


@cases(
    mul=lambda g: g.weight(4, 1, 1) * conv(g),
    div=lambda g: conv(g) / g.weight(1, 4, 1, 1, mean=2),
    sub_from_constant=lambda g: g.weight(4, 1, 1) - conv(g),
    chain=lambda g: (conv(g, pads=[1] * 4) + 1.5) * 2.0 - g.weight(4, 1, 1),
    zero=lambda g: conv(g) * 0.0,
    before=lambda g: conv(g, (g.input("B", 4, 4, 4) - g.weight(4, 1, 1)) / 3.0),
    scale_before_padding=lambda g: conv(g, g.input("B", 4, 4, 4) * g.weight(4, 1, 1), pads=[1] * 4),
    before_groups=lambda g: g.Conv(
        g.input("B", 4, 5) * g.weight(4, 1) + g.weight(4, 1), g.weight(6, 2, 3), group=2
    ),
    after_dense=lambda g: dense(g, g.input("B", "S", 8)) * g.weight(8),
)
def test_constants_fold(case):
    g = Graph()
    check(g, case(g), "fold-scale", NO_ARITHMETIC)


@cases(
    along_the_width=lambda g: conv(g) * g.weight(4),
    along_the_height=lambda g: conv(g) + g.weight(4, 1),
    higher_rank=lambda g: conv(g) * g.weight(1, 1, 1, 1, 1),
    reciprocal=lambda g: 2.0 / conv(g),
    by_zero=lambda g: conv(g) / 0.0,
    shift_before_padding=lambda g: conv(g, g.input("B", 4, 4, 4) + 1.0, pads=[1] * 4),
    shift_before_transposed=lambda g: g.ConvTranspose(g.input("B", 4, 4) + 1.0, g.weight(4, 4, 2)),
    widens_the_input=lambda g: conv(g, g.input("B", 1, 4, 4) * g.weight(4, 1, 1)),
    widens_the_output=lambda g: g.Conv(g.input("B", 4, 4), g.weight(1, 4, 1)) * g.weight(4, 1),
    along_the_rows=lambda g: g.input(4, 4) @ g.weight(4, 4) * g.weight(4, 1),
    vector_weight=lambda g: g.input(4, 4) @ g.weight(4) * g.weight(4),
)
def test_constant_near_misses(case):
    g = Graph()
    check(g, case(g), "fold-scale")


def test_a_large_offset_before_a_convolution_loses_no_digits():
    g = Graph()
    whole = g.input("B", 4, 4, 4, dtype=np.int32, fill=lambda rng, s: 10**6 + rng.integers(0, 9, s))
    check(g, conv(g, g.cast(whole) - 1e6), None, {"Conv": 1})


def precise_signal(g, level):
    return g.input("B", 2, 6, fill=lambda rng, shape: level + 1e-3 * rng.standard_normal(shape))


@pytest.mark.parametrize("level", [9.81, 1.0, 300.0])
@pytest.mark.parametrize("scale_first", [True, False])
def test_a_shift_that_centres_a_precise_signal_stays(level, scale_first):
    g = Graph()
    centred = precise_signal(g, level) - level
    y = g.Conv(centred / 0.001 if scale_first else centred, g.weight(3, 2, 3))
    check(g, y if scale_first else y * 1000.0, None, {"Sub": 1})


def test_a_scale_that_would_magnify_a_cancelling_bias_stays():
    g = Graph()
    y = g.Conv(precise_signal(g, 9.81), np.eye(2).reshape(2, 2, 1), np.full(2, -9.81))
    check(g, y / 0.001, "fold-scale")
