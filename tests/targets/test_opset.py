"""A fusion that raises the opset must leave every other node with its meaning."""

import numpy as np
import pytest

from tests.support.blocks import cases, layer_norm, rms_norm
from tests.support.check import check
from tests.support.graphs import Graph

ENLARGED = [1.0, 1.0, 2.0, 1.5]


def top_two(g, x):
    return g.TopK(x, outputs=2, k=2) if g.opset < 10 else g.TopK(x, [2], outputs=2)


def upsampled(g, x, mode):
    if g.opset < 9:
        return g.Upsample(x, scales=ENLARGED, mode=mode)
    if g.opset < 11:
        return g.op("Upsample" if g.opset < 10 else "Resize", x, ENLARGED, mode=mode)
    return g.Resize(x, np.zeros(0), ENLARGED, mode=mode)


def with_bystander(opset, bystander, norm=rms_norm):
    g = Graph(opset)
    results = bystander(g, g.input("B", 4, 3, 4))
    return g, [norm(g, g.input("B", 8)), *(results if isinstance(results, list) else [results])]


@pytest.mark.parametrize("opset", [7, 9, 11])
@cases(
    softmax=lambda g, x: [g.Softmax(x), g.LogSoftmax(x, axis=2), g.Hardmax(x, axis=3)],
    reductions=lambda g, x: [
        g.reduce("Sum", x, 1),
        g.reduce("L2", x, 2, keepdims=0),
        g.ReduceMax(x),
    ],
    layout=lambda g, x: [g.squeeze(g.Sin(g.unsqueeze(x, 0, 2)), 2), g.slice(x, 3, 1, -1)],
    split=lambda g, x: [*g.split(x, 1, 1, 3), *g.Split(x, axis=3, outputs=2)],
    clip=lambda g, x: [g.clip(x, -0.5, 0.5), g.Clip(x / 0.0)],
    pad=lambda g, x: [g.pad(x, [0, 0, 1, 0] * 2, 2.0), g.pad(x, [0, 0, 0, 1] * 2, mode="reflect")],
    top_k=top_two,
    nearest=lambda g, x: upsampled(g, x, "nearest"),
    linear=lambda g, x: upsampled(g, x, "linear"),
    dropout=lambda g, x: g.Dropout(x, ratio=0.3),
    batch_norm=lambda g, x: g.BatchNormalization(x, *(g.weight(4, mean=2) for _ in range(4))),
    pools=lambda g, x: [
        g.AveragePool(x, kernel_shape=[2, 2], pads=[1] * 4, strides=[2, 2]),
        g.MaxPool(x, kernel_shape=[2, 3], auto_pad="SAME_UPPER"),
        g.LpPool(x, kernel_shape=[2, 2]),
    ],
    in_a_branch=lambda g, x: g.branch(
        g.input(dtype=bool),
        lambda: g.Softmax(x),
        lambda: g.clip(x - g.reduce("Sum", x, 1), 0.0, 1.0),
    ),
)
def test_old_nodes_are_carried_to_the_newest_opset(case, opset):
    g, outputs = with_bystander(opset, case)
    _, report = check(g, outputs, "rmsnorm", {"RMSNormalization": 1}, target="onnx")
    assert report.after.opset == 23


@cases(
    shrinking_resize=(10, "Resize", lambda g, x: g.Resize(x, [1.0, 1.0, 0.7, 0.6])),
    dropout_mask=(11, "Dropout", lambda g, x: g.Dropout(x, outputs=2)),
    scatter=(9, "Scatter", lambda g, x: g.Scatter(x, np.zeros((1,) * 4, int), np.ones((1,) * 4))),
)
def test_a_node_that_cannot_be_carried_is_named(case):
    opset, op, bystander = case
    g, outputs = with_bystander(opset, bystander, layer_norm)
    check(g, outputs, "layernorm", declined=f"the model's {op} node", target="onnx")


@cases(
    grid_sample=(16, lambda g, x: g.GridSample(x, g.input("B", 2, 2, 2), mode="bicubic")),
    resize_to_sizes=(11, lambda g, x: g.Resize(x, *[np.zeros(0)] * 2, g.Shape(x) * [1, 1, 2, 2])),
    last_window=(
        11,
        lambda g, x: g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    ),
    normalised=(11, lambda g, x: g.MeanVarianceNormalization(x)),
)
def test_ops_that_changed_later_keep_their_meaning(case):
    g, outputs = with_bystander(*case)
    check(g, outputs, "rmsnorm", {"RMSNormalization": 1}, target="onnx")


def test_the_opset_rises_no_further_than_onnxruntime_has_kernels():
    def aligned(g, x):
        return g.RoiAlign(x, [[0.0, 0.0, 2.0, 1.5]], [0], output_height=2)

    check(*with_bystander(11, aligned, layer_norm), "layernorm", {"RoiAlign": 1}, target="onnx")
    check(*with_bystander(11, aligned), "rmsnorm", declined="RoiAlign node", target="onnx")
