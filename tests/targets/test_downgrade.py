"""An `--opset` below the model's own respells each node, or refuses it."""

import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import cases, encoder_layer
from tests.support.check import check
from tests.support.graphs import Graph


@cases(
    reductions=lambda g, x: [g.mean(x, 1), g.reduce("Max", x, 0, -1), g.ReduceMin(x)],
    uneven_split=lambda g, x: g.Split(x, axis=2, num_outputs=3, outputs=3),
    encoder=encoder_layer,
    in_a_branch=lambda g, x: g.branch(g.input(dtype=bool), lambda: g.mean(x), lambda: -g.mean(x)),
    part_of_a_shape=lambda g, x: g.Shape(x, start=1),
    heads=lambda g, x: g.Reshape(x, g.sizes(g.size(x, 1), g.size(x, 0), 8), allowzero=1),
    layernorm=lambda g, x: g.LayerNormalization(x, g.weight(8)),
    gelu=lambda g, x: g.Gelu(x),
)
def test_nodes_are_respelled(case):
    g = Graph(20)
    _, report = check(g, case(g, g.input("B", "S", 8)), None, target="onnx", opset=13)
    assert report.after.opset == 13


@cases(
    new_op=lambda g, x: g.Mish(x),
    new_attribute=lambda g, x: g.AveragePool(x, kernel_shape=[2], dilations=[2]),
    new_input=lambda g, x: g.Pad(x, [1, 1], None, [2]),
    new_pad_mode=lambda g, x: g.pad(x, [0, 0, 1] * 2, mode="wrap"),
    new_resize_mode=lambda g, x: g.Resize(
        x, None, [1.0, 1.0, 1.3], coordinate_transformation_mode="half_pixel_symmetric"
    ),
    new_reduction=lambda g, x: g.ScatterElements(
        x, np.zeros((1, 1, 2), int), np.ones((1, 1, 2)), reduction="max"
    ),
    computed_axes=lambda g, x: g.ReduceMax(x, g.mask(1)),
)
def test_a_node_with_no_older_form_is_refused(case):
    g = Graph(20)
    with pytest.raises(onnxfuse.InputError, match="below the model's own opset"):
        onnxfuse.optimize(g.model(case(g, g.input("B", "S", 8))), opset=16, verify=False)
