import math

import numpy as np
import pytest

from tests.support.blocks import cases, every_target, gelu, with_special_values
from tests.support.check import check
from tests.support.graphs import Graph

ROOT_HALF, ROOT_TWO_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)


def tanh_gelu(g, x, cubic=0.044715):
    return 0.5 * x * (1.0 + g.Tanh(ROOT_TWO_OVER_PI * (x + cubic * x**3.0)))


def silu(g, x):
    return x * g.Sigmoid(x)


def hard_swish(g, x):
    return x * g.clip(x + 3.0, 0.0, 6.0) / 6.0


@cases(
    usual=gelu,
    half_first=lambda g, x: (0.5 * x) * (1.0 + g.Erf(ROOT_HALF * x)),
    halved_gate=lambda g, x: ((g.Erf(x * ROOT_HALF) + 1.0) / 2.0) * x,
    multiplied_out=lambda g, x: x * 0.5 + x * 0.5 * g.Erf(x * ROOT_HALF),
    computed_constant=lambda g, x: x * (g.Erf(x / g.Sqrt(2.0)) + 1.0) * 0.5,
)
def test_gelu_spellings(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "gelu", {"ms.Gelu": 1, "Erf": 0, "Mul": 0})


@cases(
    usual=tanh_gelu,
    factored=lambda g, x: x * 0.5 * (g.Tanh(x * ROOT_TWO_OVER_PI * (1.0 + 0.044715 * x * x)) + 1.0),
)
def test_the_tanh_form_stays_the_tanh_form(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "gelu", {"ms.FastGelu": 1, "ms.Gelu": 0, "Tanh": 0})


@pytest.mark.parametrize("build", [gelu, tanh_gelu])
def test_gelu_is_the_standard_op_for_other_runtimes(build):
    g = Graph(13)
    check(g, build(g, g.input("B", 8)), "gelu", {"Gelu": 1, "Mul": 0}, target="onnx")


@cases(
    rough_root=lambda g, x: x * (g.Erf(x / 1.41) + 1.0) * 0.5,
    other_gate=lambda g, x: x * (g.Erf(g.input("B", 8) * ROOT_HALF) + 1.0) * 0.5,
    minus=lambda g, x: x * (1.0 - g.Erf(x * ROOT_HALF)) * 0.5,
    other_cubic=lambda g, x: tanh_gelu(g, x, 0.045),
    overridable_half=lambda g, x: x * (g.Erf(x * ROOT_HALF) + 1.0) * g.overridable(0.5),
    constant_of_higher_rank=lambda g, x: x * (g.Erf(x * ROOT_HALF) + np.ones((1, 1, 1))) * 0.5,
)
def test_gelu_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "gelu")


def test_a_constant_vector_keeps_raising_the_rank_of_a_scalar():
    g = Graph()
    x = g.input()
    _, report = check(g, x * (g.Erf(x * ROOT_HALF) + np.ones(1)) * 0.5, None)
    assert report.after.nodes <= report.before.nodes


def test_gelu_without_a_kernel_is_declined():
    g = Graph(dtype=np.float64)
    check(g, tanh_gelu(g, g.input("B", 8)), "gelu", declined="no FastGelu kernel", target="ort")


@cases(gelu=("gelu", tanh_gelu, "ms.FastGelu"), silu=("silu", silu, "ms.QuickGelu"))
def test_float16_takes_the_kernel_of_float32(case):
    (rule, build, kernel), g = case, Graph(dtype=np.float16)
    check(g, build(g, g.input("B", 8)), rule, {kernel: 1, "Cast": 2}, target="ort")


@pytest.mark.parametrize("target", ["fused", "ort"])
@cases(
    silu=("silu", silu),
    gated=("silu", lambda g, x: g.Sigmoid(x) * x * g.input("B", 8)),
    quick=("quick-gelu", lambda g, x: x * g.Sigmoid(1.702 * x)),
    negative=("quick-gelu", lambda g, x: g.Sigmoid(-x) * x),
    divided=("quick-gelu", lambda g, x: g.Sigmoid(x / 4.0) * x),
)
def test_sigmoid_gates(case, target):
    (rule, build), g = case, Graph()
    y = build(g, g.input("B", 8))
    check(g, y, rule, {"ms.QuickGelu": 1, "Sigmoid": 0}, target=target)


@cases(
    other_gate=lambda g, x: x * g.Sigmoid(g.input("B", 8)),
    shifted=lambda g, x: x * g.Sigmoid(x + 1.0),
    slope_per_feature=lambda g, x: x * g.Sigmoid(x * g.weight(8)),
    divided=lambda g, x: x / g.Sigmoid(x),
)
def test_sigmoid_gate_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), None, {"ms.QuickGelu": 0, "Sigmoid": 1})


def test_silu_has_no_standard_op():
    g = Graph()
    check(g, silu(g, g.input("B", 8)), "silu", declined="not a standard op", target="onnx")


@pytest.mark.parametrize("target", ["fused", "onnx"])
@cases(
    clip=hard_swish,
    hard_sigmoid=lambda g, x: g.HardSigmoid(x, alpha=1 / 6) * x,
    relu_six=lambda g, x: x * (g.clip(g.Relu(x + 3.0), 0.0, 6.0) * (1 / 6)),
)
def test_hard_swish_spellings(case, target):
    g = Graph(11)
    x = g.input("B", 8, fill=lambda rng, shape: 4 * rng.standard_normal(shape))
    check(g, case(g, x), "hard-swish", {"HardSwish": 1, "Mul": 0}, target=target)


def test_hard_swish_has_no_kernel_in_onnxruntime():
    g = Graph()
    y = hard_swish(g, g.input("B", 8))
    check(g, y, None, {"HardSwish": 0}, target="ort")


@cases(
    default_slope=lambda g, x: x * g.HardSigmoid(x),
    other_ceiling=lambda g, x: x * g.clip(x + 3.0, 0.0, 5.0) / 6.0,
    other_floor=lambda g, x: x * g.clip(x + 3.0, 1.0, 6.0) / 6.0,
)
def test_hard_swish_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "hard-swish")


@every_target
@cases(gelu=gelu, tanh_gelu=tanh_gelu, silu=silu, hard_swish=hard_swish)
def test_activations_keep_nan_and_infinity(case, target):
    g = Graph()
    y = case(g, g.input("B", 8, fill=with_special_values))
    check(g, y, None, {"Erf": 0, "Tanh": 0}, target=target)


@cases(
    tensors=lambda g, x: (g.Exp(x) - g.input("B", 8)) * g.input("B", 8),
    numbers=lambda g, x: 1.5 * (g.Exp(x) - 1.0),
    broadcast=lambda g, x: (g.Exp(x) - g.input(3, 1, 1)) * g.weight(8),
)
def test_exp_sub_scale(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "exp-sub-scale", {"onnxfuse.ExpSubScale": 1, "Exp": 0})


@cases(
    swapped=lambda g, x: (g.input("B", 8) - g.Exp(x)) * g.input(8),
    divided=lambda g, x: (g.Exp(x) - g.input("B", 8)) / g.weight(8, mean=3),
)
def test_exp_sub_scale_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 8)), "exp-sub-scale")


def test_exp_sub_scale_is_declined_where_there_are_no_functions():
    g = Graph()
    y = (g.Exp(g.input("B", 8)) - g.input(8)) * g.input(8)
    check(g, y, "exp-sub-scale", declined="no kernel", target="ort")
