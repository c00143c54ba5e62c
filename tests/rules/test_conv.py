import numpy as np
import pytest

from tests.support.blocks import cases, gelu, with_special_values
from tests.support.check import check
from tests.support.graphs import Graph
from tests.support.judge import NEWEST

FOR_NEWEST = {"target": "ort", "runtimes": NEWEST}
SPATIAL = [0, 0, 1, 2, 0, 0, 3, 0]


@pytest.mark.parametrize("opset", [9, 18])
@cases(
    plain={},
    padded={"pads": [1, 0, 0, 2]},
    valid={"auto_pad": "VALID"},
    strided={"strides": [2, 3], "dilations": [2, 1]},
)
def test_zeros_fold_into_the_pads(case, opset):
    g = Graph(opset)
    y = g.Conv(g.pad(g.input("B", 2, "H", "W"), SPATIAL), g.weight(3, 2, 2, 2), **case)
    check(g, y, "fold-pad", {"Pad": 0, "Conv": 1})


@cases(depthwise=(16, 1, 1, 1), pointwise=(16, 16, 1, 1), usual=(16, 16, 3, 3))
def test_pads_may_exceed_the_kernel(case):
    g = Graph()
    padded = g.pad(g.input("B", 16, "H", "W"), [0, 0, 4, 4, 0, 0, 4, 4])
    y = g.Conv(padded, g.weight(*case), g.weight(16), group=16 // case[1])
    check(g, y, "fold-pad", {"Pad": 0})


def test_a_pad_may_name_its_axes():
    g = Graph(18)
    y = g.Conv(g.Pad(g.input("B", 2, 4, 4), [1, 2, 0, 3], None, [-1, 2]), g.weight(3, 2, 2, 2))
    check(g, y, "fold-pad", {"Pad": 0})


@cases(plain={}, output_padding={"output_padding": [1]})
def test_zeros_fold_into_the_crop_of_a_transposed_convolution(case):
    g = Graph()
    padded = g.pad(g.input("B", 2, "L"), [0, 0, 1, 0, 0, 1])
    y = g.ConvTranspose(padded, g.weight(2, 3, 4), g.weight(3), strides=[2], pads=[2, 3], **case)
    check(g, y, "fold-pad", {"Pad": 0})


@cases(
    ones=lambda g, x, w: g.Conv(g.pad(x, SPATIAL, 1.0), w),
    reflection=lambda g, x, w: g.Conv(g.pad(x, SPATIAL, mode="reflect"), w),
    crop=lambda g, x, w: g.Conv(g.pad(x, [0, 0, -1, 0, 0, 0, 1, 0]), w),
    batch=lambda g, x, w: g.Conv(g.pad(x, [1, 0, 1, 1, 0, 0, 0, 0]), w),
    same=lambda g, x, w: g.Conv(g.pad(x, SPATIAL), w, auto_pad="SAME_UPPER"),
    overridable_fill=lambda g, x, w: g.Conv(g.pad(x, SPATIAL, g.overridable(0.0)), w),
    nothing_to_crop=lambda g, x, w: g.ConvTranspose(g.pad(x, SPATIAL), w),
)
def test_pad_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 2, 5, 5), g.weight(2, 2, 2, 2)), "fold-pad")


AROUND, WINDOW = [0, 0, 1, 1, 0, 0, 1, 1], {"kernel_shape": [3, 3]}


@pytest.mark.parametrize("opset", [9, 19])
@cases(
    average=lambda g, x: g.AveragePool(g.pad(x, AROUND), strides=[2, 1], **WINDOW),
    counted_already=lambda g, x: g.AveragePool(
        g.pad(x, AROUND), pads=[1, 0, 0, 1], count_include_pad=1, **WINDOW
    ),
    maximum=lambda g, x: g.MaxPool(g.pad(x, AROUND, -np.inf), **WINDOW),
    after_relu=lambda g, x: g.MaxPool(g.pad(g.Relu(x), AROUND), strides=[2, 2], **WINDOW),
    relu_further_back=lambda g, x: g.MaxPool(
        g.pad(g.transpose(g.Relu(x), 0, 1, 3, 2), AROUND), **WINDOW
    ),
    rounding_changes_nothing=lambda g, x: g.MaxPool(
        g.pad(g.Sigmoid(x), AROUND), ceil_mode=g.opset > 9 or None, **WINDOW
    ),
    edges=lambda g, x: g.MaxPool(g.pad(x, AROUND, mode="edge"), **WINDOW),
)
def test_a_pad_folds_into_a_pool(case, opset):
    g = Graph(opset)
    check(g, case(g, g.input("B", 2, 5, 4)), "fold-pad", {"Pad": 0})


@cases(
    average=lambda g, x: g.AveragePool(g.pad(x, AROUND), **WINDOW),
    maximum=lambda g, x: g.MaxPool(g.pad(g.Relu(x), AROUND), **WINDOW),
)
def test_a_pad_stays_before_a_pool_whose_input_may_be_empty(case):
    g = Graph()
    sizes = [{"H": 4}, {"H": 0}]
    check(g, case(g, g.input(2, 2, "H", 4)), "fold-pad", sizes=sizes)
    g = Graph()
    convolved = g.Conv(g.input("B", 2, "H", "W"), g.weight(2, 2, 1, 1))
    check(g, case(g, convolved), "fold-pad", {"Pad": 0})


def test_no_average_counts_its_padding_for_a_runtime_that_would_not():
    g = Graph()
    y = g.AveragePool(g.pad(g.input("B", 2, 5, 4), AROUND), **WINDOW)
    check(g, y, "fold-pad", runtimes="opencv:4")


@cases(
    zeros_may_win=lambda g, x: g.MaxPool(g.pad(x, AROUND), **WINDOW),
    above_the_floor=lambda g, x: g.MaxPool(g.pad(g.Relu(x), AROUND, 0.5), **WINDOW),
    own_pads_not_counted=lambda g, x: g.AveragePool(g.pad(x, AROUND), pads=[1] * 4, **WINDOW),
    average_of_edges=lambda g, x: g.AveragePool(g.pad(x, AROUND, mode="edge"), **WINDOW),
    window_of_padding=lambda g, x: g.MaxPool(g.pad(g.Relu(x), SPATIAL), **WINDOW),
    rounded_up=lambda g, x: g.AveragePool(g.pad(x, AROUND), ceil_mode=1, strides=[3, 3], **WINDOW),
    dilated=lambda g, x: g.MaxPool(g.pad(x, AROUND, mode="edge"), dilations=[2, 2], **WINDOW),
)
def test_a_pad_that_a_pool_cannot_do_stays(case):
    g = Graph()
    check(g, case(g, g.input("B", 2, 5, 5)), "fold-pad")


activations = cases(
    relu=lambda g, x: g.Relu(x),
    tanh=lambda g, x: g.Tanh(x),
    sigmoid=lambda g, x: g.Sigmoid(x),
    leaky=lambda g, x: g.LeakyRelu(x),
    steep=lambda g, x: g.LeakyRelu(x, alpha=-2.0),
    clip=lambda g, x: g.clip(x, -0.3, 0.4),
    floor_alone=lambda g, x: g.Clip(x, 0.1),
    ceiling_alone=lambda g, x: g.Clip(x, None, 0.1),
    crossed_limits=lambda g, x: g.clip(x, 0.5, -0.5),
    hard_sigmoid=lambda g, x: g.HardSigmoid(x, beta=0.3),
    hard_swish=lambda g, x: g.HardSwish(x),
    spelled_hard_swish=lambda g, x: x * g.clip(x + 3.0, 0.0, 6.0) / 6.0,
)


@activations
def test_activations_join_the_convolution(case):
    g = Graph()
    y = case(g, g.Conv(g.input("B", 2, "H", "W"), g.weight(3, 2, 3, 3), pads=[1] * 4))
    check(g, y, "conv-activation", {"ms.FusedConv": 1, "Conv": 0}, **FOR_NEWEST)


def test_the_default_target_joins_only_what_onnxruntime_does_not_at_load():
    g = Graph()
    first, second = (g.Conv(g.input("B", 2, 5), g.weight(3, 2, 3)) for _ in range(2))
    ops = {"ms.FusedConv": 1, "HardSwish": 0, "Relu": 1}
    check(g, [g.HardSwish(first), g.Relu(second)], "conv-activation", ops, runtimes=NEWEST)


@pytest.mark.parametrize(
    ("target", "ops"), [("fused", {"onnxfuse.ConvHardSwish": 3}), ("ort", {"HardSigmoid": 3})]
)
def test_hard_swish_gets_no_kernel_that_only_new_releases_have(target, ops):
    g = Graph()
    x = g.HardSwish(g.Conv(g.input("B", 2, 9), g.weight(3, 2, 3)))
    x = g.HardSwish(g.Conv(x, g.weight(3, 1, 3), g.weight(3), group=3, pads=[1, 1]))
    y = g.HardSwish(g.Conv(x, g.weight(2, 3, 1), strides=[2]))
    _, report = check(g, y, "conv-activation", ops | {"ms.FusedConv": 0}, target=target)
    assert report.wrappers == report.fusions == {"conv-activation": 3}


@activations
def test_a_fused_convolution_keeps_nan_and_infinity(case):
    g = Graph()
    y = case(g, g.Conv(g.input(1, 1, 4, 4, fill=with_special_values), g.weight(2, 1, 1, 1)))
    check(g, y, "conv-activation", {"ms.FusedConv": 1}, **FOR_NEWEST)


@cases(gelu=gelu, computed_limit=lambda g, x: g.Clip(x, g.input()), elu=lambda g, x: g.Elu(x))
def test_other_activations_stay(case):
    g = Graph()
    check(
        g, case(g, g.Conv(g.input("B", 2, 5), g.weight(3, 2, 3))), "conv-activation", target="ort"
    )


@cases(onnx=(np.float32, "onnx", "not a standard op"), float16=(np.float16, "ort", "no FusedConv"))
def test_a_missing_kernel_is_declined(case):
    dtype, target, reason = case
    g = Graph(dtype=dtype)
    y = g.Relu(g.Conv(g.input("B", 2, 5), g.weight(3, 2, 3)))
    check(g, y, "conv-activation", declined=reason, target=target)
