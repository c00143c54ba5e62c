"""`int8-static` on convolutions."""

import json

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.errors import InputError
from tests.shrink.models import error, normal, ops, ops_at_load, parse, run

SHAPE = (2, 16, 12, 12)
EXAMPLES = [{"x": normal(*SHAPE, seed=seed)} for seed in range(10, 16)]
X = 0.8 * normal(3, 16, 10, 14, seed=20)


def network(middle, *, loud=1.0, **weights):
    """`middle` makes m from a, between a first convolution and a head."""
    text = f"""g (float[N, 16, H, W] x) => (float[N, 16, Y, Z] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, first, bias)  a = Relu(c)
        {middle}
        [head] y = Conv(m, last) }}"""
    factors = np.where(np.arange(16) == 3, loud, 1).astype(np.float32)
    return parse(
        text,
        first=normal(16, 16, 3, 3, seed=1, scale=0.1) * factors[:, None, None, None],
        bias=normal(16, seed=2) * factors,
        w=normal(16, 16, 3, 3, seed=3, scale=0.1) / factors[:, None, None],
        last=normal(16, 16, 1, 1, seed=4),
        **weights,
    )


def static(proto, max_error=0.1):
    return onnxfuse.optimize(proto, precision="int8-static", max_error=max_error, inputs=EXAMPLES)


@pytest.mark.parametrize(
    ("middle", "weights", "integer_ops"),
    [
        ("d = Conv(a, w)  m = Relu(d)", {}, {"QLinearConv": 2}),
        ("m = Conv<strides = [2, 2], dilations = [2, 2]>(a, w)", {}, {"QLinearConv": 2}),
        (
            "d = Conv(a, w)  m = Clip(d, low, high)",
            {"low": np.array(0, np.float32), "high": np.array(2, np.float32)},
            {"QLinearConv": 2},
        ),
        (
            "d = Conv<group = 16>(a, deep)  m = Conv(d, w)",
            {"deep": normal(16, 1, 3, 3, seed=5)},
            {"QLinearConv": 3},
        ),
        (
            "d = Conv<pads = [1, 1, 1, 1]>(a, w)  s = Add(a, d)  r = Relu(s)  m = Conv(r, again)",
            {"again": normal(16, 16, 3, 3, seed=5, scale=0.1)},
            {"QLinearConv": 3, "QLinearAdd": 1},
        ),
        ("p = MaxPool<kernel_shape = [2, 2]>(a)  m = Conv(p, w)", {}, {"QLinearConv": 2}),
    ],
)
def test_maps_stay_in_integers_and_the_head_in_float(middle, weights, integer_ops, tmp_path):
    proto = network(middle, **weights)
    result, report = static(proto)
    onnx.checker.check_model(result, full_check=True)
    assert {node.domain for node in result.graph.node} == {""}
    loaded = ops_at_load(result, tmp_path)
    assert {op: loaded[op] for op in integer_ops} == integer_ops
    assert (loaded["QuantizeLinear"], loaded["DequantizeLinear"], loaded["Conv"]) == (1, 1, 1)
    assert "makes an output" in report.shrink.kept_wide["head"]
    assert error(run(proto, x=X), run(result, x=X)) < 0.04


def test_a_float_convolution_between_integer_ones_keeps_its_weights(tmp_path):
    middle = "d = Conv(a, small)  m = Conv(d, w)"
    proto = network(middle, small=normal(16, 16, 1, 1, seed=5))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("small", 1, [16, 16, 1, 1]))
    loaded = ops_at_load(static(proto).model, tmp_path)
    assert (loaded["QLinearConv"], loaded["Conv"]) == (2, 2)


def test_a_loud_channel_is_evened_out():
    proto = network("m = Conv(a, w)", loud=50)
    assert error(run(proto, x=X), run(static(proto, 1).model, x=X)) < 0.07


@pytest.mark.parametrize("step", ["t = Tanh(a)", "t = Add(a, x)"])
def test_channels_stay_as_they_are_where_a_factor_would_show(step):
    proto = network(f"{step}  m = Conv(t, w)", loud=3)
    assert error(run(proto, x=X), run(static(proto, 1).model, x=X)) < 0.1


def test_a_second_run_leaves_the_quantized_groups():
    first = static(network("d = Conv(a, w)  m = Relu(d)")).model
    again = onnxfuse.optimize(first).model
    assert ops(again) == ops(first)


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "--inputs"), ({"inputs": EXAMPLES, "verify": False}, "--no-verify")]
)
def test_it_needs_real_inputs(options, cause):
    with pytest.raises(InputError, match=cause):
        onnxfuse.optimize(network("m = Conv(a, w)"), precision="int8-static", **options)


def test_the_report_of_a_search_can_be_saved():
    report = static(network("m = Conv(a, w)")).report
    assert json.loads(json.dumps(report.to_dict()))["shrink"]["steps"][-1]["speedup"] > 0
