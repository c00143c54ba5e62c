"""What stays in integers between convolutions, as onnxruntime's loaded graph shows it."""

import numpy as np
import pytest

import onnxfuse
from tests.shrink.models import error, ops, ops_at_load, run, stored_types
from tests.support.blocks import cases
from tests.support.graphs import END, Graph

SIZES = [{"B": 2}] * 4


def conv(g, x, channels=16, side=1, **settings):
    weights = g.weight(16, channels, side, side, spread=1.2 / (side * channels**0.5))
    return g.Conv(x, weights, g.weight(16), pads=[side // 2] * 4, **settings)


def silu(g, x):
    return x * g.Sigmoid(x)


def static(build, **options):
    """`build` makes the middle of a network. Gives the result, and its error on an unseen input."""
    g = Graph()
    first = conv(g, g.input("B", 16, 8, 8), side=3)
    model = g.model(conv(g, g.Relu(build(g, first))))
    *given, unseen = g.feeds(SIZES)
    result = onnxfuse.optimize(
        model, precision="int8-static", max_error=1, inputs=given, **options
    ).model
    unseen = {name: 0.8 * x for name, x in unseen.items()}
    return result, error(run(model, **unseen), run(result, **unseen))


def split_and_joined(g, x):
    kept, worked = g.split(silu(g, x), 1, 8, 8)
    return conv(g, g.Concat(kept, worked, silu(g, conv(g, worked, 8)), axis=1), 32)


def excited(g, x):
    gate = g.HardSigmoid(conv(g, g.Relu(conv(g, g.GlobalAveragePool(x)))))
    return conv(g, x * gate)


def shuffled(g, x):
    groups = g.transpose(g.reshape(g.Relu(x), 0, 2, 8, 8, 8), 0, 2, 1, 3, 4)
    return conv(g, g.slice(g.reshape(groups, 0, 16, 8, 8), 1, 8, END), 8)


def depthwise(g, x):
    return conv(g, x, 1, 3, group=16)


@cases(
    sigmoid=(lambda g, x: conv(g, g.Sigmoid(x)), {"QLinearSigmoid": 1}),
    silu=(lambda g, x: conv(g, silu(g, x)), {"QLinearSigmoid": 1, "QLinearMul": 1}),
    quick_gelu=(lambda g, x: conv(g, x * g.Sigmoid(x * 1.702)), {"QLinearMul": 1}),
    leaky=(lambda g, x: conv(g, g.LeakyRelu(x, alpha=0.1)), {"QLinearLeakyRelu": 1}),
    hard_swish=(lambda g, x: conv(g, g.HardSwish(x)), {"QLinearAdd": 1, "QLinearMul": 1}),
    hard_swish_in_parts=(
        lambda g, x: conv(g, x * g.clip(x + 3.0, 0.0, 6.0) / 6.0),
        {"QLinearMul": 1},
    ),
    scalar_affine=(
        lambda g, x: depthwise(g, g.HardSwish(x) * 1.1 + 0.05),
        {"QLinearAdd": 1, "QLinearMul": 1},
    ),
    shift_past_zero=(lambda g, x: depthwise(g, g.HardSwish(x) + 2.0), {"QLinearAdd": 1}),
    shift_after_relu=(lambda g, x: depthwise(g, g.Relu(x) + 0.7), {"QLinearAdd": 1}),
    negative_factor=(lambda g, x: depthwise(g, g.Relu(x) * -2.0 + 1.0), {}),
    gate=(lambda g, x: conv(g, x * g.Sigmoid(conv(g, x))), {"QLinearMul": 1}),
    excited=(excited, {"QLinearGlobalAveragePool": 1, "QLinearMul": 1}),
    resized=(lambda g, x: conv(g, g.Resize(silu(g, x), None, [1.0, 1, 2, 2])), {"Resize": 1}),
    split_and_joined=(split_and_joined, {"QLinearConcat": 1, "Split": 1}),
    relu_before_a_concat=(
        lambda g, x: conv(g, g.Concat(g.Relu(conv(g, x)), x, axis=1), 32),
        {"QLinearConcat": 1},
    ),
    shuffled=(shuffled, {}),
)
def test_maps_are_rounded_once_and_widened_once(case, tmp_path):
    result, missed = static(case[0])
    loaded = ops_at_load(result, tmp_path)
    assert {op: loaded[op] for op in case[1]} == case[1]
    assert (loaded["QuantizeLinear"], loaded["DequantizeLinear"], loaded["Conv"]) == (1, 1, 1)
    assert missed < 0.04


def test_what_an_activation_ignores_takes_no_steps():
    _, missed = static(
        lambda g, x: conv(g, g.HardSwish(conv(g, x) - np.repeat([0, 200.0], 8)[:, None, None]))
    )
    assert missed < 0.04


def test_an_activation_that_no_integer_layer_reads_stays_in_float(tmp_path):
    loaded = ops_at_load(static(lambda g, x: silu(g, conv(g, g.Relu(x))))[0], tmp_path)
    assert (loaded["QuickGelu"], loaded["QLinearMul"], loaded["QLinearConv"]) == (1, 0, 2)


@pytest.mark.parametrize("runtime", ["openvino", "tensorrt"])
def test_other_runtimes_get_their_activations_unrounded(runtime):
    result, missed = static(lambda g, x: conv(g, g.HardSwish(silu(g, x))), runtimes=runtime)
    made = {node.output[0]: node.op_type for node in result.graph.node}
    rounded = {made.get(n.input[0]) for n in result.graph.node if n.op_type == "QuantizeLinear"}
    assert rounded.isdisjoint({"Sigmoid", "Mul", "Add"}) and missed < 0.06


@cases(
    one_bias=lambda g, x, w, b: g.Conv(x, w, b, pads=[1] * 4),
    own_biases=lambda g, x, w, b: g.Conv(x, w, g.weight(16), pads=[2] * 4, dilations=[2, 2]),
)
def test_a_shared_weight_is_stored_once(case, tmp_path):
    def build(g, x):
        weights, bias = g.weight(16, 16, 3, 3, spread=0.1), g.weight(16)
        for _ in range(3):
            x = case(g, g.Relu(x), weights, bias)
        return x

    result, missed = static(build)
    assert stored_types(result) == {"int8": 2} and missed < 0.04
    assert ops_at_load(result, tmp_path)["QLinearConv"] == 4


def test_a_second_run_leaves_the_integer_activations():
    first, _ = static(lambda g, x: depthwise(g, g.HardSwish(split_and_joined(g, x)) * 1.1 + 0.05))
    assert ops(onnxfuse.optimize(first).model) == ops(first)


@pytest.mark.parametrize(
    ("axis", "options", "count"),
    [(1, {}, 0), (-3, {}, 0), (3, {}, 1), (1, {"runtimes": "openvino"}, 1)],
)
def test_a_softmax_over_channels_is_spelled_out_for_onnxruntimes_cpu(axis, options, count):
    result, missed = static(lambda g, x: conv(g, g.Softmax(x, axis=axis)), **options)
    assert ops(result)["Softmax"] == count and missed < 0.05
