from tests.support.blocks import cases, gelu, layer_norm
from tests.support.check import check
from tests.support.graphs import Graph


def conv(g, x, **settings):
    return g.Conv(x, g.weight(8, 8, 3, spread=0.2), g.weight(8), **settings)


@cases(alike=("B", "S", 8), broadcast=(1, "S", 8))
def test_the_residual_before_a_norm_becomes_sum(case):
    g = Graph()
    y = layer_norm(g, g.input(*case) + g.input("B", "S", 8))
    check(g, y, "residual-sum", {"Sum": 1, "Add": 0}, target="ort")


@cases(
    padded={"pads": [2, 1]},
    same={"auto_pad": "SAME_LOWER", "strides": [2]},
    dilated={"pads": [4, 0], "dilations": [2], "kernel_shape": [3]},
)
def test_a_one_dimensional_convolution_gets_a_height(case):
    g = Graph()
    check(g, conv(g, g.input("B", 8, "L"), **case), "conv-2d", {"Conv": 1})


@cases(
    residual=lambda g, x, y: y + x,
    for_each_channel=lambda g, x, y: g.PRelu(y, g.weight(8, 1)),
    for_each_position=lambda g, x, y: y * g.input("L"),
    gelu=lambda g, x, y: gelu(g, y),
    selection=lambda g, x, y: g.Where(g.Greater(y, x), y, 0.5),
    norm_over_length=lambda g, x, y: g.Softmax(y, axis=2),
)
def test_work_between_two_convolutions_keeps_its_axes(case):
    g = Graph()
    x = g.input("B", 8, "L")
    y = conv(g, case(g, x, conv(g, x, pads=[1, 1])), pads=[1, 1])
    check(g, y, "conv-2d", {"Conv": 2})


def test_other_runtimes_get_neither():
    g = Graph()
    x = g.input("B", 8, 8)
    y = layer_norm(g, conv(g, x, pads=[1, 1]) + x)
    check(g, y, "conv-2d", target="onnx")
    check(g, y, "residual-sum", target="onnx")
