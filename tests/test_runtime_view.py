"""What onnxruntime makes of our output at load, and kernels that the rule tests cannot run."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.files import to_bytes
from onnxfuse.options import Options
from onnxfuse.pipeline.candidate import make_candidate
from onnxfuse.pipeline.phases import make_plan

BERT = Path(__file__).parents[1] / "models" / "tiny_bert.onnx"


def parse(text):
    header = '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(header + text)


def ops_at_load(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "loaded.onnx").graph.node)


@pytest.mark.parametrize(("disable", "built"), [((), False), (["residual-sum"], True)])
def test_the_slow_skip_norm_is_not_built(disable, built, tmp_path):
    sizes = {"batch": 2, "sequence": 8}
    model, _ = onnxfuse.optimize(BERT, fix_dims=sizes, disable=disable, verify=False)
    assert bool(ops_at_load(model, tmp_path)["SkipLayerNormalization"]) == built


def test_the_transposes_around_fused_attention_cancel(tmp_path):
    ops = ops_at_load(onnxfuse.optimize(BERT, verify=False).model, tmp_path)
    assert (ops["MultiHeadAttention"], ops["Transpose"]) == (2, 0)


def test_sibling_products_merge_as_an_alternative():
    plan = make_plan(Options(target="ort", verify=False))
    merged = make_candidate(BERT, replace(plan, alternatives=frozenset({"sibling-products"})))
    model = onnx.load_from_string(to_bytes(merged.model))
    assert Counter(node.op_type for node in model.graph.node)["Split"] == 2
    assert onnxfuse.verify(BERT, model).status == "passed"


def test_four_bit_weights_stay_packed_and_the_graph_around_them_fuses():
    model = parse("""
        g (float[B,S,32] x) => (float[B,S,2] y) <float[2] scales = {0.1, 0.2}> {
            h = com.microsoft.MatMulNBits <K = 32, N = 2, bits = 4, block_size = 32> (x, w, scales)
            gate = Sigmoid (h)
            y = Mul (h, gate)
        }""")
    packed = np.random.default_rng(0).integers(0, 256, (2, 1, 16), np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(packed, "w"))
    report = onnxfuse.optimize(model).report
    assert report.after.ops == {"com.microsoft::MatMulNBits": 1, "com.microsoft::QuickGelu": 1}
    assert report.after.weight_bytes["uint8"] == packed.size


def test_bfloat16_fuses_only_where_a_kernel_exists():
    model = parse("""
        g (bfloat16[B,2] x) => (bfloat16[B,2] y) <bfloat16 eps = {14119}> {
            mean = ReduceMean (x, last)
            centred = Sub (x, mean)
            squared = Mul (centred, centred)
            variance = ReduceMean (squared, last)
            padded = Add (variance, eps)
            deviation = Sqrt (padded)
            normed = Div (centred, deviation)
            gate = Sigmoid (normed)
            y = Mul (normed, gate)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    report = onnxfuse.optimize(model, verify=False).report
    assert report.fusions == {"layernorm": 1}
    assert "no QuickGelu kernel for bfloat16" in report.declines[0].reason


@pytest.mark.parametrize(("step", "applied"), [(-1, True), (1, False)])
def test_only_a_backward_slice_to_the_largest_index_is_respelled(step, applied):
    model = parse(f"""
        g (float[N,4] x) => (float[N,M] y) <int64[1] start = {{2}}, int64[1] axis = {{1}},
            int64[1] end = {{9223372036854775807}}, int64[1] step = {{{step}}}> {{
            y = Slice (x, start, end, axis, step)
        }}""")
    report = onnxfuse.optimize(model).report
    assert ("backward-slice" in report.simplifications) == applied
    assert report.parity.status == "passed"


def test_a_guard_still_clears_the_nan_of_an_earlier_block():
    model = parse("""
        g (float[B,3,4] x, float[B,4,3] k, float[B,3,4] v, bool[B,3,1] keep) => (float[B,3,4] y)
        <float zero = {0}, float hidden = {-inf}> {
            scores = MatMul (x, k)
            masked = Where (keep, scores, hidden)
            weights = Softmax (masked)
            first = MatMul (weights, v)
            again = MatMul (first, k)
            raw = Softmax (again)
            broken = IsNaN (raw)
            cleared = Where (broken, zero, raw)
            y = MatMul (cleared, v)
        }""")
    shapes = {"x": (1, 3, 4), "k": (1, 4, 3), "v": (1, 3, 4)}
    feed = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    feed["keep"] = np.array([[[True], [False], [True]]])
    report = onnxfuse.optimize(model, inputs=feed).report
    assert report.fusions == {"attention": 2} and report.parity.status == "passed"
