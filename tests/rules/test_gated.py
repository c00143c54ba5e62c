"""Only CUDA has these kernels, so their documented formulas stand in for them."""

import math

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import onnxfuse
from tests.support import runtime
from tests.support.blocks import cases, dense, gelu
from tests.support.check import check, op_counts
from tests.support.graphs import END, Graph
from tests.support.judge import NEWEST

WIDTH = 2560


class BiasSplitGelu(OpRun):
    op_domain = "com.microsoft"

    def _run(self, x, bias):
        left, right = np.split(x + bias, 2, axis=-1)
        return (left * right * (1 + np.vectorize(math.erf)(right / math.sqrt(2))) / 2,)


class SwiGLU(OpRun):
    op_domain = "com.microsoft"

    def _run(self, gate, up=None, activation_alpha=1.0, **_standard_defaults):
        gate, up = np.split(gate, 2, axis=-1) if up is None else (gate, up)
        return (gate / (1 + np.exp(-activation_alpha * gate)) * up,)


def by_formula(model, feed):
    return ReferenceEvaluator(model, new_ops=[BiasSplitGelu, SwiGLU]).run(None, feed)[0]


def for_cuda(model, runtimes=NEWEST):
    return onnxfuse.optimize(model, provider="cuda", runtimes=runtimes)


def halves(g, width=WIDTH):
    return g.split(dense(g, g.input("B", "S", 4), 4, width), -1, width // 2, width // 2)


def sliced(g):
    y = dense(g, g.input("B", "S", 4), 4, WIDTH)
    return gelu(g, g.slice(y, 2, WIDTH // 2, END)) * g.slice(y, -1, 0, WIDTH // 2)


def silu_gated(g, alpha=1.0, width=8):
    gate = (x := g.input("B", "S", 4)) @ g.weight(4, 8)
    return (x @ g.weight(4, width)) * (gate * g.Sigmoid(gate * alpha))


@cases(
    split=(lambda g: (parts := halves(g))[0] * gelu(g, parts[1]), "geglu", "ms.BiasSplitGelu"),
    sliced=(sliced, "geglu", "ms.BiasSplitGelu"),
    silu=(silu_gated, "swiglu", "ms.SwiGLU"),
    scaled=(lambda g: silu_gated(g, 1.702), "swiglu", "ms.SwiGLU"),
)
def test_cuda_gets_the_kernel_and_the_cpu_gets_it_taken_apart(case):
    (build, rule, kernel), g = case, Graph()
    y = build(g)
    model, feed = g.model(y), g.feeds()[0]
    fused, report = for_cuda(model)
    assert (report.fusions[rule], op_counts(fused)[kernel]) == (1, 1)
    assert any(f"{kernel[3:]}, so there" in note for note in report.parity.notes)
    assert report.rewrite_checks.checked == report.rewrite_checks.total
    assert for_cuda(fused).model == fused
    apart = onnxfuse.optimize(fused, target="onnx", verify=False).model
    (expected,), (actual,) = (runtime.run(each, [feed])[0].values() for each in (model, apart))
    np.testing.assert_allclose(by_formula(fused, feed), expected, atol=1e-5)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    check(g, y, rule, declined=f"has no {kernel[3:]} kernel")


@cases(
    first_half_gates=lambda g: (parts := halves(g))[1] * gelu(g, parts[0]),
    other_width=lambda g: (parts := halves(g, 64))[0] * gelu(g, parts[1]),
    two_tensors=lambda g: halves(g)[0] * gelu(g, halves(g)[1]),
    broadcast=lambda g: silu_gated(g, width=1),
)
def test_near_misses(case):
    g = Graph()
    assert not {"geglu", "swiglu"} & for_cuda(g.model(case(g))).report.fusions.keys()


def test_an_older_release_gets_no_swiglu():
    g = Graph()
    model = g.model(silu_gated(g))
    assert "swiglu" not in for_cuda(model, "onnxruntime:1.30").report.fusions
    assert [each.since for each in for_cuda(model).report.runs_on] == ["1.32"]


@cases(
    packed="y = com.microsoft.SwiGLU <activation_alpha = 0.5> (x)",
    standard="n = Neg (x) y = SwiGLU <alpha = 0.5> (x, n)",
)
def test_an_input_that_holds_one_is_taken_apart(case):
    header = '<ir_version: 10, opset_import: ["" : 28, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[2,4] x) => (float[2,W] y) {{ {case} }}")
    feed = {"x": np.float32([[1, -2, 3, 4], [0.5, 6, -7, 8]])}
    apart = onnxfuse.optimize(model, target="onnx", opset=21, verify=False).model
    (actual,) = runtime.run(apart, [feed])[0].values()
    gate, up = np.split(feed["x"], 2, -1) if "microsoft" in case else (feed["x"], -feed["x"])
    np.testing.assert_allclose(actual, gate / (1 + np.exp(-gate / 2)) * up, rtol=1e-5)
