"""Fixed sizes at which only one branch of an If runs, as in a model for two sample rates."""

import numpy as np
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.parity.noise import Noise
from onnxfuse.pipeline.surgery import branches
from tests.support.blocks import cases
from tests.support.graphs import Graph

RANDOM = np.random.default_rng(0)


def by_product(g, x, size):
    return x @ g.weight(size, 4)


def by_reshape(g, x, size):
    return g.Reshape(x, [0, size]) @ g.weight(size, 4)


def by_traced_squeeze(g, x, size):
    """Only a session that folds the constants sees the sizes, and that the rank is wrong."""
    padded = g.Pad(x, g.cast(g.const([0, 0, 0, 4], np.int32), np.int64))
    frames = g.Conv(g.unsqueeze(padded, 1), g.weight(4, 1, size), strides=[size])
    is_one = g.Equal(g.size(frames, 2), 1)
    steps = g.unsqueeze(g.branch(is_one, lambda: g.squeeze(frames, 2), lambda: frames), 0)
    _, state = g.RNN(steps, g.weight(1, 4, 4), g.weight(1, 4, 4), hidden_size=4, outputs=2)
    return g.squeeze(state, 0)


def two_rates(network, opset=17):
    g = Graph(opset)
    x, rate = g.input("B", "S"), g.input(dtype=np.int64, fill=lambda *_: 7)
    y = g.branch(g.Equal(rate, 7), lambda: network(g, x, 32), lambda: network(g, x, 16))
    return g.model(y, sizes=[{"B": 1, "S": 32}])


def feed(size, rate):
    return {"x0": RANDOM.standard_normal((1, size), np.float32), "x1": np.array(rate)}


def run(model, inputs):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


@pytest.mark.parametrize(
    ("network", "size", "flags"),
    [
        (by_product, 32, {"input_shapes": {"x0": [1, 32]}}),
        (by_product, 16, {"fix_dims": {"S": 16}}),
        (by_reshape, 32, {"input_shapes": {"x0": [1, 32]}}),
        (by_reshape, 16, {"input_shapes": {"x0": [1, 16]}, "inputs": feed(16, 3)}),
        (by_traced_squeeze, 32, {"input_shapes": {"x0": ["B", 32]}, "ranges": {"x1": (7, 7)}}),
        (by_traced_squeeze, 32, {"fix_dims": {"B": 1, "S": 32}, "inputs": feed(32, 7)}),
    ],
)
def test_the_result_loads_and_still_refuses_the_other_rate(network, size, flags):
    model, (rate, other) = two_rates(network), (7, 3) if size == 32 else (3, 7)
    result, report = onnxfuse.optimize(model, **flags)
    inputs = feed(size, rate)
    np.testing.assert_allclose(run(result, inputs), run(model, inputs), atol=1e-5)
    assert not report.left_out
    for each in (model, result):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(each, feed(size, other))


def test_the_users_inputs_reach_a_branch_that_no_invented_one_does():
    g = Graph(12)
    x, key = g.input("B", "S"), g.input(dtype=np.int64, fill=lambda *_: 41)
    y = g.branch(g.Equal(key * key, 1681), *(lambda n=n: by_reshape(g, x, n) for n in (32, 16)))
    model, inputs = g.model(y, sizes=[{"B": 1, "S": 32}]), feed(32, 41)
    renamed = {"audio": inputs["x0"], "x1": inputs["x1"]}
    flags = {"input_shapes": {"x0": [1, 32]}, "renames": {"x0": "audio"}}
    for given in (inputs, renamed):
        result, _ = onnxfuse.optimize(model, inputs=given, **flags)
        np.testing.assert_allclose(run(result, renamed), run(model, inputs), atol=1e-5)


@cases(shape={"input_shapes": {"x0": [1, 32]}}, dims={"fix_dims": {"S": 32}})
def test_what_would_not_load_is_not_written(case, monkeypatch):
    monkeypatch.setattr(branches, "without_unfit", lambda model, _lab: (model, []))
    with pytest.raises(onnxfuse.InputError, match="loads the input, but not with these edits"):
        onnxfuse.optimize(two_rates(by_traced_squeeze), **case)


def test_a_size_that_suits_no_branch_is_refused():
    with pytest.raises(onnxfuse.InputError, match="cannot follow"):
        onnxfuse.optimize(two_rates(by_product), input_shapes={"x0": [1, 20]})


def test_a_failing_run_does_not_excuse_a_candidate_that_does_not_load(monkeypatch):
    monkeypatch.setattr(branches, "has_choices", lambda *_: False)
    monkeypatch.setattr(Noise, "optimized", lambda *_: None)
    with pytest.raises(onnxfuse.ParityError):
        onnxfuse.optimize(two_rates(by_traced_squeeze), fix_dims={"S": 32}, inputs=feed(32, 7))
