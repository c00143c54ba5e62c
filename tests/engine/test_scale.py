"""Work is counted in function calls here, since a test must not depend on the clock."""

import cProfile
import pstats
import sys

import numpy as np
import onnx
import pytest

import onnxfuse
from scripts.scale import make_model


def calls(model):
    with cProfile.Profile() as profile:
        report = onnxfuse.optimize(model, verify=False).report
    return pstats.Stats(profile).total_calls, report


@pytest.mark.parametrize("deep", [True, False])
def test_work_grows_linearly(deep):
    calls(make_model(20, deep=deep))
    small, _ = calls(make_model(200, deep=deep))
    large, report = calls(make_model(2000, deep=deep))
    assert report.fusions == {"gemm-bias-gelu": 200}
    assert large < 11 * small


def test_a_chain_deeper_than_the_recursion_limit():
    depth = 2 * sys.getrecursionlimit()
    steps = "\n".join(f"v{index + 1} = Add (v{index}, v0)" for index in range(depth))
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N] v0) => (float[N] v{depth}) {{ {steps} }}"""
    assert (
        onnxfuse.optimize(onnx.parser.parse_model(text), verify=False).report.after.nodes == depth
    )


def test_a_constant_of_terabytes_is_not_folded():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g () => (float y) <int64[3] size = {100000, 100000, 1000}> {
            huge = ConstantOfShape <value = float[1] {2}> (size)
            y = ReduceMax <keepdims = 0> (huge)
        }""")
    assert onnxfuse.optimize(model, verify=False).report.after.ops["ConstantOfShape"] == 1


def test_slices_that_share_out_a_large_weight_are_folded():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[N,128] x) => (float[N,128] y)
        <int64[1] start = {0}, int64[1] middle = {128}, int64[1] end = {256}> {
            upper = Slice (packed, start, middle)
            lower = Slice (packed, middle, end)
            h = MatMul (x, upper)
            y = MatMul (h, lower)
        }""")
    packed = np.random.default_rng(0).standard_normal((256, 128), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(packed, "packed"))
    report = onnxfuse.optimize(model).report
    assert report.after.ops == {"MatMul": 2}
    assert report.after.weight_bytes == {"float32": packed.nbytes}
