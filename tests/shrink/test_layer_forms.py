"""Each way to write a layer reaches an integer kernel, as onnxruntime's loaded graph shows it."""

import numpy as np
import onnx
import pytest

import onnxfuse
from tests.shrink.models import error, ops_at_load, run, stored_types
from tests.support.blocks import cases
from tests.support.graphs import Graph

SIZES = [{"B": 3, "S": 40}] * 4
PRODUCTS = (
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
    "QGemm",
    "MatMulNBits",
)
IN_FLOAT = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "LSTM")


def narrowed(g, outputs, precision, limit=0.05, **options):
    model = g.model(*(outputs if isinstance(outputs, list) else [outputs]), sizes=SIZES)
    *given, unseen = g.feeds(SIZES)
    options = {"max_error": 1, "inputs": given} | options
    result, report = onnxfuse.optimize(model, precision=precision, **options)
    onnx.checker.check_model(result)
    assert error(run(model, **unseen), run(result, **unseen)) < limit
    return result, report


def kernels(result, folder):
    """How many products run on integers, and how many in float."""
    loaded = ops_at_load(result, folder)
    return tuple(sum(loaded[op] for op in each) for each in (PRODUCTS, IN_FLOAT))


def matrix(g, rows=48, columns=48):
    return g.weight(rows, columns, spread=0.15)


def rows(g):
    return g.input("S", 48)


def shared_with_factors(g):
    w, x = matrix(g), rows(g)
    return g.Gemm(g.Relu(g.Gemm(x, w, alpha=0.5)), w, x, alpha=2.0, beta=0.5)


def shared_residuals(g):
    x, w, v = g.input("B", "S", 48), matrix(g, 48, 64), matrix(g, 64, 48)
    for _ in range(2):
        x = g.Relu(x @ w) @ v + x
    return x


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static"])
@cases(
    alpha=(lambda g: g.Relu(g.Gemm(rows(g), matrix(g), g.weight(48), alpha=0.5, beta=2.0)), 1),
    shared_with_factors=(shared_with_factors, 2),
    transposed_a=(lambda g: g.Gemm(g.input(48, "S"), matrix(g, 32), transA=1, transB=1), 1),
    left=(lambda g: matrix(g, 32) @ g.Relu(matrix(g) @ g.input("B", 48, "S")), 2),
    left_of_a_vector=(lambda g: matrix(g, 32) @ g.Tanh(g.input(48) * 3.0), 1),
    left_gemm=(
        lambda g: g.Gemm(
            matrix(g, 48, 32), rows(g), g.weight(32, 1), transA=1, transB=1, alpha=3.0
        ),
        1,
    ),
    fused=(
        lambda g: g.op("ms.FusedMatMul", g.input("B", 48, "S"), matrix(g), transA=1, alpha=2.0),
        1,
    ),
    fused_activation=(
        lambda g: g.op(
            "ms.FusedGemm", rows(g), matrix(g), activation="LeakyRelu", activation_alpha=0.1
        ),
        1,
    ),
)
def test_each_form_of_a_product(case, precision, tmp_path):
    g = Graph()
    result, _ = narrowed(g, case[0](g), precision)
    assert kernels(result, tmp_path) == (case[1], 0)
    assert set(stored_types(result)) == {"int8"}


@cases(
    relu_and_mul=(lambda g: (g.Relu(rows(g) @ matrix(g)) * g.weight(48)) @ matrix(g), 2),
    clipped=(lambda g: g.clip(g.Gemm(rows(g), matrix(g), g.weight(48)), -1.0, 2.0), 1),
    residual=(lambda g: (x := rows(g)) @ matrix(g) + x, 1),
    fixed_sizes=(lambda g: g.Tanh(g.input(2, 40, 48) @ matrix(g) + g.weight(48)), 1),
    shared_residuals=(shared_residuals, 4),
)
def test_no_calibrated_product_falls_back_to_float(case, tmp_path):
    g = Graph()
    result, _ = narrowed(g, case[0](g), "int8-static")
    assert kernels(result, tmp_path) == (case[1], 0)
    assert stored_types(result)["int8"] <= 2


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static", "int4"])
def test_float16_products(precision, tmp_path):
    g = Graph(dtype=np.float16)
    hidden = g.Relu(g.input("B", "S", 48) @ matrix(g, 48, 64) + g.weight(64))
    y = g.Gemm(g.reshape(hidden, -1, 64), matrix(g, 48, 64), g.weight(48), transB=1, alpha=0.5)
    result, _ = narrowed(g, y, precision, 0.2 if precision == "int4" else 0.05)
    assert kernels(result, tmp_path) == (2, 0)
    assert set(stored_types(result)) <= {"int8", "uint8"}
    assert result.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_float16_is_widened_once_through_a_norm():
    g = Graph(dtype=np.float16)
    x = g.input("B", "S", 48)
    normed = g.LayerNormalization(x @ matrix(g) + x, g.weight(48, mean=1), g.weight(48))
    result, _ = narrowed(g, normed @ matrix(g), "int8-dynamic")
    assert sum(node.op_type == "Cast" for node in result.graph.node) == 2


def test_a_float16_table_that_is_tied_to_a_product_is_stored_once(tmp_path):
    g = Graph(dtype=np.float16)
    table = matrix(g, 96)
    ids = g.input("B", "S", dtype=np.int64, fill=lambda rng, shape: rng.integers(0, 96, shape))
    result, _ = narrowed(g, g.Tanh(g.Gather(table, ids)) @ g.Transpose(table), "int8-dynamic")
    assert kernels(result, tmp_path) == (1, 0) and stored_types(result) == {"int8": 1}


def test_float16_convolutions_and_no_weight_gets_wider(tmp_path):
    g = Graph(dtype=np.float16)
    x = g.input("B", 16, 8, 8)
    for _ in range(3):
        y = g.Conv(x, g.weight(16, 16, 3, 3, spread=0.1), g.weight(16))
        x = y * g.Sigmoid(y)
    result, _ = narrowed(g, x, "int8-static", 0.06)
    loaded = ops_at_load(result, tmp_path)
    assert (loaded["QLinearConv"], loaded["QLinearMul"]) == (2, 1)
    assert "float32" not in stored_types(result)


def test_a_float16_weight_that_the_budget_spares_stays_float16():
    g = Graph(dtype=np.float16)
    x, big = rows(g), g.rng.standard_normal((48, 48))
    gap = x @ g.const(big + 0.02 * g.rng.standard_normal((48, 48))) - x @ g.const(big)
    result, report = narrowed(g, g.Tanh(gap) @ matrix(g), "int8-dynamic", max_error=0.04)
    assert stored_types(result) == {"float16": 2, "int8": 1}
    assert [*report.shrink.kept_wide.values()].count("float16") == 2


def recurrent(g, op="LSTM", cells=64, directions=1, *more, outputs=1, x=None, **settings):
    gates = {"LSTM": 4, "GRU": 3}[op] * cells
    weights = (g.weight(directions, gates, size, spread=0.1) for size in (24, cells))
    x = x or g.input("S", "B", 24)
    return g.op(op, x, *weights, *more, hidden_size=cells, outputs=outputs, **settings)


def with_every_input(g):
    lengths = g.input("B", dtype=np.int32, fill=lambda rng, shape: rng.integers(1, 41, shape))
    more = g.weight(2, 512), lengths, g.input(2, "B", 64), g.input(2, "B", 64), g.weight(2, 192)
    return recurrent(g, "LSTM", 64, 2, *more, outputs=3, direction="bidirectional")


@cases(
    plain=(recurrent, np.float32),
    with_every_input=(with_every_input, np.float32),
    backwards=(lambda g: recurrent(g, direction="reverse", clip=2.0), np.float32),
    last_state=(lambda g: recurrent(g, outputs=2)[1], np.float32),
    loud_channel=(lambda g: recurrent(g, x=g.input("S", "B", 24) * [9.0, *[1] * 23]), np.float32),
    float16=(recurrent, np.float16),
)
def test_an_lstm_runs_on_integers(case, tmp_path):
    g = Graph(dtype=case[1])
    result, _ = narrowed(g, case[0](g), "int8-dynamic")
    loaded = ops_at_load(result, tmp_path)
    assert (loaded["DynamicQuantizeLSTM"], loaded["LSTM"]) == (1, 0)
    assert stored_types(result)["int8"] >= 2


@cases(
    gru=(lambda g: recurrent(g, "GRU"), {}, "no integer kernel for GRU"),
    small=(lambda g: recurrent(g, cells=16), {}, "fewer than"),
    standard=(recurrent, {"target": "onnx"}, "not a standard op"),
)
def test_other_recurrent_layers_are_only_stored_narrow_and_say_why(case):
    g = Graph()
    result, report = narrowed(g, case[0](g), "int8-dynamic", **case[1])
    assert "DynamicQuantizeLSTM" not in {node.op_type for node in result.graph.node}
    assert any(case[2] in reason for reason in report.shrink.kept_wide.values())
