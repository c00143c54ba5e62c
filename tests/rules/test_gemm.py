import numpy as np
import pytest

from tests.support.blocks import cases, dense, every_target, gelu, with_special_values
from tests.support.check import check
from tests.support.graphs import Graph

BIASED = {"ms.FusedMatMulBias": 1, "MatMul": 0, "Gemm": 0, "Add": 0}
PARTS = {"MatMul": 0, "Gemm": 0, "Add": 0, "ms.FusedMatMulBias": 0}


@cases(
    vector=((8,), (8, 4), (4,)),
    matrix=(("B", 8), (8, 4), (4,)),
    batch=(("B", "S", 8), (8, 4), (4,)),
    batch_of_weights=(("B", 2, "S", 8), (2, 8, 4), (2, 1, 4)),
    weight_vector=((3, 8), (8,), (3,)),
    scalar_bias=(("B", 8), (8, 4), ()),
    bias_for_each_row=((3, 8), (8, 4), (3, 1)),
    padded_bias=(("B", "S", 8), (8, 4), (1, 1, 4)),
)
def test_bias_at_any_rank(case):
    (a, b, bias), g = case, Graph()
    check(g, g.weight(*bias) + g.input(*a) @ g.weight(*b), "gemm-bias", BIASED)


@every_target
@cases(rank=(("B", 8), (1, 1, 4)), rows=((1, 8), (3, 4)), dynamic_rows=(("B", 8), (3, 4)))
def test_a_bias_that_may_enlarge_the_product_is_declined(case, target):
    (shape, bias), g = case, Graph()
    y = g.input(*shape) @ g.weight(8, 4) + g.weight(*bias)
    sizes = [{"B": 1}, {"B": 3}]
    check(g, y, "gemm-bias", declined="may be larger", sizes=sizes, target=target)


def test_a_residual_is_no_bias():
    g = Graph()
    x = g.Tanh(g.input("B", 8))
    check(g, x @ g.weight(8, 8) + x, "gemm-bias")


def test_integer_products_stay():
    g = Graph()
    y = g.mask("B", 8, dtype=np.int32) @ np.ones((8, 4), np.int32) + np.arange(4, dtype=np.int32)
    check(g, y, "gemm-bias")


@pytest.mark.parametrize("target", ["ort", "onnx"])
@pytest.mark.parametrize("opset", [7, 11, 21])
def test_matrices_become_gemm(target, opset):
    g = Graph(opset)
    check(g, dense(g, g.input("B", 8)), "gemm-bias", {"Gemm": 1, "Add": 0}, target=target)


@every_target
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("activation", ["Identity", "Tanh"])
def test_gemm_settings_survive(activation, dtype, target):
    g = Graph(dtype=dtype)
    settings = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": -2.0}
    y = g.op(activation, g.Gemm(g.input(8, "B"), g.weight(4, 8), g.weight(4), **settings))
    check(g, y, None, {"MatMul": 0, "Add": 0}, target=target)


@every_target
def test_an_add_after_gemm_is_not_scaled_by_beta(target):
    g = Graph()
    y = g.Gemm(g.input("B", 8), g.weight(8, 4), beta=0.0, alpha=2.0) + g.weight(4)
    check(g, y, "gemm-bias", {"Add": 0}, target=target)


@every_target
def test_a_bias_that_beta_switches_off_is_not_read(target):
    g = Graph()
    y = g.Gemm(g.input("B", 8), g.weight(8, 4), np.full(4, np.inf), beta=0.0)
    check(g, y, None, {"Add": 0}, target=target)


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh"])
@cases(matrix=("B", 8), batch=("B", "S", 8))
def test_the_longest_entry_wins(case, activation):
    g = Graph()
    y = g.op(activation, dense(g, g.input(*case)))
    check(g, y, f"gemm-bias-{activation.lower()}", PARTS | {activation: 0})


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh"])
def test_fused_gemm_keeps_nan(activation):
    g = Graph()
    y = g.op(activation, dense(g, g.input("B", 8, fill=with_special_values)))
    check(g, y, f"gemm-bias-{activation.lower()}", {"ms.FusedGemm": 1}, target="ort")


def test_fused_gemm_takes_matrices_only():
    g = Graph()
    y = g.Relu(dense(g, g.input("B", "S", 8)))
    check(g, y, "gemm-bias-relu", declined="rank 2 only", target="ort")


@cases(
    spelled_out=gelu,
    standard=lambda g, x: g.Gelu(x),
    tanh=lambda g, x: g.Gelu(x, approximate="tanh"),
    contrib=lambda g, x: g.op("ms.Gelu", x),
)
def test_gelu_epilogue(case):
    g = Graph(20)
    y = case(g, dense(g, g.input("B", "S", 8)))
    check(g, y, "gemm-bias-gelu", PARTS | {"Gelu": 0, "ms.Gelu": 0})


def test_gelu_epilogue_is_bias_gelu_in_onnxruntime():
    g = Graph()
    y = gelu(g, dense(g, g.input("B", "S", 8)))
    check(g, y, "gemm-bias-gelu", {"MatMul": 1, "ms.BiasGelu": 1, "Add": 0}, target="ort")


@pytest.mark.parametrize("bias", [(), (1,), (1, 8)])
def test_bias_gelu_takes_only_a_whole_row(bias):
    g = Graph()
    y = gelu(g, g.input("B", "S", 8) @ g.weight(8, 8) + g.weight(*bias))
    check(g, y, "gemm-bias-gelu", declined="1-D bias", target="ort")


@cases(
    later_reader=lambda g, x: [gelu(g, x), g.Sin(x)],
    earlier_reader=lambda g, x: [g.Sin(x), gelu(g, x)],
    graph_output=lambda g, x: [gelu(g, x), x],
    gradient=lambda g, x: [gelu(g, x) * g.op("opaque.Sin", x)],
)
def test_the_pre_activation_is_spilled(case):
    g = Graph()
    model, _ = check(g, case(g, dense(g, g.input("B", 8))), "gemm-bias-gelu", PARTS)
    assert [len(node.output) for node in model.graph.node if node.domain == "onnxfuse"] == [2]


def test_a_read_pre_activation_leaves_the_shorter_entry():
    g = Graph()
    x = dense(g, g.input("B", 8))
    outputs = [g.Relu(x), g.Sin(x)]
    check(g, outputs, "gemm-bias-relu", declined="another consumer")
    check(g, outputs, "gemm-bias", BIASED | {"Relu": 1})


@pytest.mark.parametrize("activation", ["Elu", "Softplus", "LeakyRelu"])
def test_an_activation_outside_the_catalog_is_named(activation):
    g = Graph()
    y = g.op(activation, dense(g, g.input("B", 8)))
    check(g, y, "gemm-bias", BIASED, declined=f"no entry for the activation {activation}")


def test_entries_of_different_ranks_and_types_share_a_model():
    g = Graph()
    wide = g.input("B", 8, dtype=np.float64) @ g.const(np.eye(8), float) + g.const([1.0] * 8, float)
    outputs = [dense(g, g.input("B", 8)), dense(g, g.input("B", "S", 8)), wide]
    check(g, outputs, "gemm-bias", BIASED | {"ms.FusedMatMulBias": 3})
