import numpy as np

from tests.support.blocks import cases, every_target
from tests.support.check import check
from tests.support.graphs import Graph

RULE = "transposed-operands"


def swapped(g, x):
    return g.transpose(x, 0, 2, 1)


@every_target
@cases(
    gemm=lambda g, a, b: g.Gemm(g.Transpose(a), g.Transpose(b)),
    flags_cancel=lambda g, a, b: g.Gemm(g.Transpose(b), g.Transpose(a), transA=1, transB=1),
    result=lambda g, a, b: g.Transpose(b @ a),
    before_a_classifier=lambda g, a, b: g.Softmax(g.Transpose(a) @ g.Transpose(b)),
    matmul=lambda g, a, b: g.Transpose(a) @ g.Transpose(b),
)
def test_matrices_go_into_the_flags_of_gemm(case, target):
    g = Graph(13)
    y = case(g, g.input(4, "N"), g.input(2, 4))
    check(g, y, RULE, {"Transpose": 0, "Gemm": 1}, target=target)


def test_a_batch_goes_into_fused_matmul_only_for_onnxruntime():
    g = Graph()
    y = swapped(g, g.input("B", 4, "S")) @ swapped(g, g.input(1, 3, 4))
    check(g, y, RULE, {"Transpose": 0, "ms.FusedMatMul": 1})
    check(g, y, RULE, target="onnx")
    check(g, y, RULE, runtimes="nxrt")


@cases(
    other_axes=lambda g, x: g.transpose(x, 1, 0, 2) @ g.input(4, 4),
    read_twice=lambda g, x: (y := swapped(g, x)) @ x + g.Trilu(y),
    weight=lambda g, x: swapped(g, x) @ g.weight(4, 3),
    vector=lambda g, x: swapped(g, x) @ g.input(4),
    integers=lambda g, x: swapped(g, y := g.cast(x * 9.0, np.int64)) @ y,
)
def test_near_misses(case):
    g = Graph()
    check(g, case(g, g.input("B", 4, 4)), RULE)
