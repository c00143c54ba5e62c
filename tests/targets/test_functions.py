"""With no flags each function has one body, since onnxruntime before 1.27 mixes up overloads."""

from collections import Counter

import onnx
import pytest
from click.testing import CliRunner

from onnxfuse import FusionPattern
from onnxfuse.cli import main
from tests.support.blocks import cases, dense, gelu, normalised, scores_of
from tests.support.check import check, op_counts
from tests.support.graphs import Graph


def norm(g, *shape, axes=(-1,), epsilon=1e-5, bias=True):
    shape = shape or ("B", 4, 8)
    weights = shape[axes[0] :]
    y = normalised(g, g.input(*shape), *axes, epsilon=epsilon) * g.weight(*weights, mean=1)
    return y + g.weight(*weights) if bias else y


def rms_norm(g, *shape, epsilon=1e-5):
    x = g.input(*shape)
    return x / g.Sqrt(g.mean(x**2.0) + epsilon) * g.weight(shape[-1], mean=1)


def attention(g, heads=2, size=4, scale=1.0, masked=False):
    query, key, value = (g.input("B", heads, "S", size) for _ in range(3))
    scores = scores_of(g, query, key) * scale
    scores = scores + g.input("B", 1, "S", "S") if masked else scores
    return g.Softmax(scores, axis=-1) @ value


def gemm(g, **settings):
    return g.Relu(g.Gemm(g.input("B", 8), g.input(8, 8), g.input(8), **settings))


def conv_hard_swish(g, *, bias=True, **settings):
    weights = [g.weight(2, 2, 3, 3), *([g.weight(2)] if bias else [])]
    return g.HardSwish(g.Conv(g.input("B", 2, 5, 5), *weights, **settings))


def overloads(model):
    return [each.overload for each in (*model.functions, *model.graph.node) if each.overload]


NORM, ATTENTION = ("layernorm", "ms.LayerNormalization"), ("attention", "ms.FusedAttention")
RMS_NORM = "rmsnorm", "onnxfuse.RMSNorm"
CONV = "conv-activation", "onnxfuse.ConvHardSwish"


@pytest.mark.parametrize("opset", [14, 18])
@cases(
    epsilon=(*NORM, lambda g: [norm(g), norm(g, epsilon=0.5)]),
    axis=(*NORM, lambda g: [norm(g), norm(g, axes=(-2, -1))]),
    rank=(*NORM, lambda g: [norm(g), norm(g, "B", 6)]),
    missing_bias=(*NORM, lambda g: [norm(g), norm(g, bias=False)]),
    rms_epsilon=(*RMS_NORM, lambda g: [rms_norm(g, "B", 8), rms_norm(g, "B", 8, epsilon=0.5)]),
    rms_rank=(*RMS_NORM, lambda g: [rms_norm(g, "B", 8), rms_norm(g, "B", "S", 6)]),
    heads=(*ATTENTION, lambda g: [attention(g), attention(g, heads=3)]),
    head_size=(*ATTENTION, lambda g: [attention(g), attention(g, size=8)]),
    scale=(*ATTENTION, lambda g: [attention(g), attention(g, scale=3.0)]),
    missing_mask=(*ATTENTION, lambda g: [attention(g), attention(g, masked=True)]),
    product_rank=(
        *("gemm-bias", "ms.FusedMatMulBias"),
        lambda g: [dense(g, g.input("B", 8)), dense(g, g.input("B", "S", 8))],
    ),
    gelu_product_rank=(
        *("gemm-bias-gelu", "onnxfuse.MatMulBiasGelu"),
        lambda g: [gelu(g, dense(g, g.input(*shape))) for shape in (("B", 8), ("B", "S", 8))],
    ),
    gemm_settings=(
        *("gemm-bias-relu", "onnxfuse.MatMulBiasRelu"),
        lambda g: [gemm(g, transB=1), gemm(g, alpha=0.5, beta=2.0)],
    ),
    conv_pads=(*CONV, lambda g: [conv_hard_swish(g), conv_hard_swish(g, pads=[1] * 4)]),
    conv_missing_bias=(*CONV, lambda g: [conv_hard_swish(g), conv_hard_swish(g, bias=False)]),
)
def test_calls_that_differ_share_one_body(case, opset):
    (rule, op, build), g = case, Graph(opset)
    # This also compares the results, and requires that a second run changes no byte.
    model, report = check(g, build(g), rule, {op: 2})
    assert report.fusions[rule] == 2
    assert [each.name for each in model.functions] == [op.partition(".")[2]]
    assert overloads(model) == []
    assert model.ir_version < 10
    assert [each.since for each in report.runs_on] == ["1.18"]


def test_a_call_that_the_body_cannot_serve_is_still_fused_and_counted():
    g = Graph()
    x = g.input("B", "S", 8)
    flat = g.Softmax(x @ g.transpose(g.input("B", "S", 8), 0, 2, 1), axis=-1) @ x
    model, report = check(g, [attention(g), attention(g, heads=3), flat], None)
    assert (report.fusions["attention"], op_counts(model)["Softmax"]) == (3, 0)
    assert (len(model.functions), overloads(model)) == (1, [])


PATTERN = FusionPattern("leaky-sine", ["LeakyRelu", "Sin"], "LeakySine")


def chains(g, *alphas):
    return [g.Sin(g.LeakyRelu(g.input("B", 8), alpha=alpha)) for alpha in alphas]


def test_a_pattern_whose_matches_agree_needs_no_overload():
    g, ops = Graph(), {"onnxfuse.LeakySine": 2}
    model, report = check(g, chains(g, 0.1, 0.1), PATTERN.name, ops, patterns=[PATTERN])
    assert (len(model.functions), overloads(model)) == (1, [])
    assert [each.since for each in report.runs_on] == ["1.18"]


def test_the_summary_says_that_a_pattern_with_overloads_needs_1_27(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    onnx.save(g.model(*chains(g, 0.1, 0.2)), "in.onnx")
    (tmp_path / "p.toml").write_text(
        '[[pattern]]\nname = "leaky-sine"\nops = ["LeakyRelu", "Sin"]\nreplacement = "LeakySine"'
    )
    result = CliRunner().invoke(main, "optimize in.onnx out.onnx --patterns p.toml")
    assert result.exit_code == 0
    assert "Runs on onnxruntime 1.27 and later" in " ".join(result.stdout.split())
    assert Counter(each.name for each in onnx.load("out.onnx").functions) == {"LeakySine": 2}


@pytest.mark.parametrize(("release", "calls"), [("1.20", 1), ("1.26", 1), ("1.27", 2)])
def test_a_second_body_is_declined_for_a_release_without_overloads(release, calls):
    g = Graph()
    model, report = check(
        *(g, chains(g, 0.1, 0.2), PATTERN.name, {"onnxfuse.LeakySine": calls, "Sin": 2 - calls}),
        declined="overload" if calls == 1 else None,
        patterns=[PATTERN],
        runtimes=[f"onnxruntime:{release}"],
    )
    assert len(model.functions) == report.fusions[PATTERN.name] == calls
    assert bool(overloads(model)) == (calls == 2)
