from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from tests.shrink.models import (
    error,
    normal,
    ops,
    ops_at_load,
    parse,
    run,
    stored_types,
    to_proto,
    unmeasured,
)

CLASSIFIER = Path(__file__).parents[2] / "models" / "tiny_classifier.onnx"
KERNELS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger")


def integer_products(proto):
    return sum(ops(proto)[kernel] for kernel in KERNELS)


@pytest.mark.parametrize("target", ["fused", "ort", "onnx"])
def test_every_product_reaches_an_integer_kernel_and_the_rest_stays(target, tmp_path):
    # Like an integer precision, this lets attention go row by row.
    named = {} if target == "onnx" else {"runtimes": "onnxruntime"}
    wide = onnxfuse.optimize(CLASSIFIER, target=target, verify=False, **named).model
    narrow = onnxfuse.optimize(
        CLASSIFIER, target=target, verify=False, precision="int8-dynamic"
    ).model
    onnx.checker.check_model(narrow, full_check=target == "onnx")
    before, after = ops_at_load(wide, tmp_path), ops_at_load(narrow, tmp_path)
    assert sum(after[kernel] for kernel in KERNELS) == integer_products(narrow) >= 8
    for op in ("MultiHeadAttention", "Attention", "NonZero", "Compress", "If"):
        assert after[op] == before[op]
    assert after["BiasGelu"] + after["Gelu"] == before["BiasGelu"] + before["Gelu"] > 0
    if target == "onnx":
        assert {node.domain for node in narrow.graph.node} == {""}


@pytest.mark.parametrize(
    "product",
    [
        "y = Gemm<transB = 1>(x, w, bias)",
        'y = com.microsoft.FusedGemm<activation = "Relu">(x, w, bias)',
        "t = Transpose(w)  y = MatMul(x, t)",
    ],
)
def test_each_spelling_of_a_product(product):
    text = f"g (float[N, 64] x) => (float[N, 64] y) {{ {product} }}"
    proto, x = parse(text, w=normal(64, 64), bias=normal(64, seed=1)), normal(5, 64, seed=2)
    result = to_proto(unmeasured(proto, "int8-dynamic").model)
    assert integer_products(result) == 1
    assert stored_types(result) == {"int8": 1}
    assert error(run(proto, x=x), run(result, x=x)) < 0.02


def test_sums_do_not_saturate_where_everything_is_large():
    text = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
    proto, x = parse(text, w=1 + normal(64, 64, scale=0.01)), np.ones((5, 64), np.float32)
    result = to_proto(unmeasured(proto, "int8-dynamic").model)
    assert error(run(proto, x=x), run(result, x=x)) < 0.01


def test_a_loud_input_channel_is_smoothed():
    w, inputs = normal(64, 64), [{"x": normal(16, 64, seed=seed)} for seed in range(1, 4)]
    w[5] /= 100
    for feed in inputs:
        feed["x"][:, 5] *= 100
    proto = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=w)
    blind = unmeasured(proto, "int8-dynamic").model
    informed = onnxfuse.optimize(
        proto, precision="int8-dynamic", max_error=1, inputs=inputs[:2]
    ).model
    wanted = run(proto, **inputs[2])
    assert error(wanted, run(informed, **inputs[2])) < error(wanted, run(blind, **inputs[2])) / 4
