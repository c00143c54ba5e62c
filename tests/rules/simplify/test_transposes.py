import itertools
import random

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxfuse.graph.cuts import cheapest_side
from tests.support.blocks import cases, every_target
from tests.support.check import check, op_counts
from tests.support.graphs import END, Graph

RULE = "undone-transpose"
NO_ROI = np.zeros(0, np.float32)


def last(g, x):
    return g.transpose(x, 0, 2, 3, 1)


def first(g, x):
    return g.transpose(x, 0, 3, 1, 2)


def image(g):
    return g.input("B", 4, "H", "W")


def quantized(g, x, *grid, **settings):
    return g.DequantizeLinear(g.QuantizeLinear(x, *grid, **settings), *grid, **settings)


@pytest.mark.parametrize("opset", [13, 18])
@cases(
    unary=lambda g, x: g.Elu(x),
    constants=lambda g, x: g.PRelu(x * g.weight(4) + g.weight(1, 1, 1, 4), g.weight(4)),
    fed_vector=lambda g, x: x + g.input(4),
    two_sources=lambda g, x: g.Where(g.Greater(x, 0.0), x, last(g, image(g))),
    diamond=lambda g, x: x * g.Sigmoid(x) + g.Tanh(x),
    pad=lambda g, x: g.pad(x, [0, 1, 2, 0, 0, 0, 1, 3], 0.5),
    computed_pads=lambda g, x: g.Pad(x, g.sizes(0, g.size(x, 2), 0, 0, 0, 0, 1, 0)),
    concat=lambda g, x: g.Concat(x, g.Neg(x), axis=-1),
    split=lambda g, x: g.Mul(*g.split(x, 3, 2, 2)),
    slice=lambda g, x: g.slice(x, -1, 1, END, 2),
    slice_without_axes=lambda g, x: g.Slice(x, np.int32([0, 0]), np.int32([1, 2])),
    tile=lambda g, x: g.Tile(x, [1, 2, 1, 3]),
    resize=lambda g, x: g.Resize(x, NO_ROI, np.float32([1, 2, 3, 1]), mode="linear"),
    reduction=lambda g, x: x - g.reduce("Max", x, 1, 2),
    softmax=lambda g, x: g.Softmax(x),
    log_softmax=lambda g, x: g.LogSoftmax(x, axis=1),
    arg_max=lambda g, x: g.ArgMax(x, axis=3),
    quantized=lambda g, x: quantized(g, x, np.float32(0.1), np.int8(0)),
    by_channel=lambda g, x: quantized(g, x, np.float32([1, 2, 3, 4]) / 9, np.int8([0] * 4), axis=3),
    quantized_weight=lambda g, x: x * g.DequantizeLinear(np.int8([1, 2, 3, 4]), np.float32(0.5)),
)
def test_opposite_transposes_cancel(case, opset):
    g = Graph(opset)
    check(g, first(g, case(g, last(g, image(g)))), RULE, {"Transpose": 0})


@cases(
    channels_last_resize=(
        lambda g, x: last(g, g.Resize(first(g, x), NO_ROI, np.float32([1, 1, 2, 2]))),
        0,
    ),
    fed_pads=(lambda g, x: first(g, g.Pad(last(g, x), g.mask(8))), 0),
    one_for_two=(lambda g, x: last(g, x) + last(g, g.Sin(x)), 1),
    into_a_reduction=(lambda g, x: g.mean(g.Elu(last(g, x)), 1, 2, keepdims=0), 0),
    rest_in_another_order=(lambda g, x: g.Transpose(g.mean(g.Elu(last(g, x)), 0, keepdims=0)), 1),
    into_another=(lambda g, x: g.transpose(g.Elu(last(g, x)), 1, 0, 2, 3), 1),
    from_two_readers=(lambda g, x: last(g, y := g.Elu(x)) * g.Trilu(last(g, g.Cos(y))), 1),
    only_a_part=(lambda g, x: [first(g, y := g.Elu(last(g, x))), y + g.input("B", "H", "W", 4)], 1),
    shape_is_read=(lambda g, x: [first(g, y := g.Elu(last(g, x))), g.Shape(y)], 0),
)
def test_the_count_falls_as_far_as_it_can(case):
    g = Graph()
    check(g, case[0](g, image(g)), None, {"Transpose": case[1]})


@cases(
    triangle=lambda g, x: first(g, g.Trilu(last(g, x))),
    product=lambda g, x: first(g, last(g, x) @ g.weight(4, 4)),
    nothing_to_gain=lambda g, x: g.Elu(last(g, x)),
    larger_afterwards=lambda g, x: g.Tile(last(g, x) + last(g, g.Sin(x)), [1, 2, 1, 1]) * 1.0,
    channels_resized=lambda g, x: first(g, g.Resize(last(g, x), NO_ROI, np.float32([1, 1, 2, 2]))),
    scale_that_keeps_the_size=lambda g, x: last(
        g, g.Resize(first(g, x), NO_ROI, np.float32([1, 1, 1.2, 2]), mode="cubic")
    ),
    broadcast_to_more=lambda g, x: last(g, g.input("B", 4, 2, 1)) * last(g, g.input("B", 4, 1, 5)),
)
def test_transposes_do_not_grow_or_pass_what_needs_its_layout(case):
    g = Graph()
    model, _ = check(g, case(g, g.input("B", 4, 3, 5)), None)
    moved = [node.input[0] for node in model.graph.node if node.op_type == "Transpose"]
    made_by = {node.output[0]: node.op_type for node in model.graph.node}
    assert moved and not {made_by.get(name) for name in moved} & {"Tile", "Mul", "Elu"}


@cases(trailing=((0, 1, 3, 2), 0), leading=((0, 2, 1, 3), 2))
def test_an_old_softmax_keeps_the_axes_that_it_flattens(case):
    (order, left), g = case, Graph(11)
    y = g.transpose(g.Softmax(g.transpose(image(g), *order), axis=2), *order)
    check(g, y, None, {"Transpose": left})


def test_no_transpose_comes_between_a_convolution_and_its_quantizer():
    g, grid = Graph(), (np.float32(0.25), np.int8(0))
    weight = g.DequantizeLinear(np.ones((4, 4, 1, 1), np.int8), np.float32(0.5))
    convolved = quantized(g, g.Conv(quantized(g, image(g), *grid), weight), *grid)
    others = [first(g, g.input("B", "H", "W", 4)) for _ in range(2)]
    model, _ = check(g, last(g, convolved + others[0] * others[1]), None)
    (conv,) = (node for node in model.graph.node if node.op_type == "Conv")
    assert [n.op_type for n in model.graph.node if conv.output[0] in n.input] == ["QuantizeLinear"]


def squeeze_and_excite(g, x, between=lambda y: y):
    def conv(x):
        return last(g, g.Conv(first(g, x), g.weight(4, 4, 1, 1))) * g.weight(4) + g.weight(4)

    x = g.Relu(conv(x))
    return conv(x * g.Sigmoid(conv(between(g.Relu(conv(g.mean(x, 1, 2)))))))


@every_target
def test_a_network_with_its_channels_last_keeps_two(target):
    g = Graph(13)
    y = squeeze_and_excite(g, g.input("B", "H", "W", 4))
    check(g, y, RULE, {"Transpose": 2, "Reshape": 0, "Add": 1}, target=target)


def test_reshapes_that_stand_for_transposes_cancel():
    g = Graph()
    y = g.reshape(g.Elu(g.reshape(g.input("B", 4, 1, 1), 0, 1, 1, 4) + g.weight(4)), 0, 4, 1, 1)
    check(g, y, RULE, {"Reshape": 0})


def test_onnxruntime_is_left_no_more_work_than_it_makes_of_the_input(tmp_path):
    def loaded(model):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        ort.InferenceSession(model.SerializeToString(), options)
        return op_counts(onnx.load(options.optimized_model_filepath))

    g = Graph(13)
    y = squeeze_and_excite(g, g.input("B", 8, 8, 4))
    result, _ = check(g, y, None, disable=RULE)
    before, after = loaded(g.model(y)), loaded(result)
    assert after["Transpose"] + after["Reshape"] <= before["Transpose"] + before["Reshape"]


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_cheapest(seed):
    rng, members = random.Random(seed), [*"abcdef", "in", "out"]
    groups = [(rng.sample(members, rng.randint(2, 3)), rng.choice([1, 1, 5])) for _ in range(9)]

    def cost(side):
        return sum(price for group, price in groups if 0 < len(side & {*group}) < len(group))

    sides = ({"in", *c} for n in range(7) for c in itertools.combinations("abcdef", n))
    found = cheapest_side(groups, "in", "out") & {*members}
    assert (cost(found), len(found)) == min((cost(side), len(side)) for side in sides)
