"""Models in the styles of exporters other than the transformer ones, through the whole pipeline."""

import numpy as np
import onnx
import pytest

import onnxfuse

HEADER = '<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 2]>'

MODELS = {
    "scikit-learn pipeline": """
        g (float[?,2] x) => (string[?] label, seq(map(string, float)) probabilities) {
            scaled = ai.onnx.ml.Scaler <offset = [0.5, 0.1], scale = [2.0, 3.0]> (x)
            same = Cast <to = 1> (scaled)
            raw, scores = ai.onnx.ml.LinearClassifier <
                classlabels_strings = ["no", "yes"], post_transform = "LOGISTIC",
                coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.1, -0.1]
            > (same)
            label = Identity (raw)
            probabilities = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (scores)
        }""",
    "a branch that is invalid for the other's shapes": """
        g (float[B,4,T] x) => (float[B,4] y)
        <int64 two = {2}, int64 one = {1}, int64[1] last = {2}> {
            same = Identity (x)
            dims = Shape (same)
            length = Gather (dims, two)
            single = Equal (length, one)
            y = If (single) <
                then_branch = a () => (float[B,4] r) { r = Squeeze (same, last) },
                else_branch = b () => (float[B,4] r) { r = ReduceSum <keepdims = 0> (same, last) }
            >
        }""",
    "an If in a Loop, on outer values, with a sample rate": """
        g (float[B,4] x, int64 rate) => (float[B,4] y)
        <int64 trips = {3}, bool yes = {1}, int64 wide = {16000}> {
            is_wide = Equal (rate, wide)
            y = Loop (trips, yes, x) <body = step (int64 i, bool go, float[B,4] h)
            => (bool more, float[B,4] next) {
                more = Identity (go)
                next = If (is_wide) <
                    then_branch = a () => (float[B,4] r) { s = Sigmoid (h)\n r = Mul (h, s) },
                    else_branch = b () => (float[B,4] r) { t = Identity (x)\n r = Add (h, t) }
                >
            }>
        }""",
    "an LSTM with state": """
        g (float[T,B,1] x, float[1,B,1] h, float[1,B,1] c)
        => (float[T,B,1] y, float[1,B,1] h2, float[1,B,1] c2)
        <float[1,4,1] w = {0.5, -1, 2, 0.3}, float[1,4,1] r = {1, 0.2, -0.7, 0.4},
         int64[1] axis = {1}> {
            same = Identity (x)
            all, h2, c2 = LSTM <hidden_size = 1> (same, w, r, "", "", h, c)
            y = Squeeze (all, axis)
        }""",
    "scalar and empty tensors": """
        g (float s, float[0,3] none, float[N,3] x) => (float t, float[M,3] y) <float one = {1}> {
            u = Mul (s, one)
            t = Neg (u)
            y = Concat <axis = 0> (none, x)
        }""",
}


@pytest.mark.parametrize("target", ["fused", "ort", "onnx"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_simplified_and_keeps_its_interface_and_results(name, target):
    original = onnx.parser.parse_model(HEADER + MODELS[name])
    model, report = onnxfuse.optimize(original, target=target)
    assert report.parity.status == "passed"
    assert report.after.nodes < report.before.nodes
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    onnx.checker.check_model(model)


def test_a_sparse_initializer_is_carried_over():
    original = onnx.parser.parse_model(
        HEADER + "g (float[4] x) => (float[4] y) { same = Identity (x)\n y = Add (same, w) }"
    )
    parts = (np.array([2.0], np.float32), "w"), (np.array([1]), "where")
    tensors = (onnx.numpy_helper.from_array(*part) for part in parts)
    original.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*tensors, [4]))
    model, report = onnxfuse.optimize(original)
    assert model.graph.sparse_initializer == original.graph.sparse_initializer
    assert model.opset_import == original.opset_import
    assert report.after.ops == {"Add": 1}


def test_a_model_newer_than_onnxruntime_cannot_be_verified():
    model = onnx.parser.parse_model(HEADER + "g (float[4] x) => (float[4] y) { y = Relu (x) }")
    model.opset_import[0].version = 99
    with pytest.raises(onnxfuse.UnverifiableError, match=r"opset 99.*onnxruntime 1\..*--no-verify"):
        onnxfuse.optimize(model)


def test_two_draws_from_one_distribution_stay_two():
    text = """g (float[64] p) => (float[64] y) {
        a = Bernoulli (p)
        b = Bernoulli (p)
        y = Sub (a, b)
    }"""
    report = onnxfuse.optimize(onnx.parser.parse_model(HEADER + text), verify=False).report
    assert report.after.ops["Bernoulli"] == 2
