"""Exactly the dead and the repeated units go, in every spelling, and the outputs stay."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

import onnxfuse
from tests.shrink.models import error, ops, run
from tests.shrink.pruning import models
from tests.shrink.pruning.models import feeds

ROWS, TOKENS, MAPS = (
    ((64, 32), (5, 32)),
    ((10, 9, 32), (3, 17, 32)),
    ((10, 16, 8, 8), (1, 16, 11, 6)),
)
GELU = """r = Div(h, root) e = Erf(r) f = Add(e, one) m = Mul(h, f) a = Mul(m, half)"""
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
RESIZE, DOUBLE = 'b = Resize<mode="linear">(f, "", s)', np.float32([1, 1, 2, 2])
PAD, BORDER = 'b = Pad<mode="reflect">(f, s)', np.array([0, 0, 1, 1] * 2)
PLANTED = {
    "relu": (models.feed_forward, ROWS, [39]),
    "gemm": (partial(models.feed_forward, gemm=True), ROWS, [39]),
    "gelu": (partial(models.feed_forward, GELU, **NUMBERS), ROWS, [39]),
    "gated": (partial(models.gated, packed=False), TOKENS, [21]),
    "packed gate": (partial(models.gated, packed=True), TOKENS, [21]),
    "heads": (models.attention, TOKENS, [4]),
    "packed heads": (partial(models.attention, packed=True), TOKENS, [4]),
    "shared heads": (partial(models.attention, shared=True), TOKENS, [4]),
    "biased heads": (partial(models.attention, biased=True), TOKENS, [4]),
    "bottleneck": (models.bottleneck, MAPS, [9, 8]),
    "strided": (partial(models.bottleneck, "strides=[2,1], pads=[0,1,2,0]"), MAPS, [9, 8]),
    "same": (partial(models.bottleneck, 'auto_pad="SAME_UPPER", strides=[2,2]'), MAPS, [9, 8]),
    "dilated": (partial(models.bottleneck, "dilations=[2,1]"), MAPS, [9, 8]),
    "resized": (partial(models.bottleneck, between=RESIZE, s=DOUBLE), MAPS, [9, 8]),
    "reflected": (partial(models.bottleneck, between=PAD, s=BORDER), MAPS, [9, 8]),
    "inverted": (models.inverted_block, MAPS, [20]),
}


@pytest.fixture(autouse=True)
def untimed(speeds):
    speeds(1.0, 1.5)


def pruned(model, shape, **options):
    options = {"prune": True, "max_error": 1e-3, "inputs": feeds(*shape)} | options
    return onnxfuse.optimize(model, **options)


@pytest.mark.parametrize("name", PLANTED)
def test_exactly_the_planted_units_go(name):
    build, (shape, unseen), widths = PLANTED[name]
    result, report = pruned(model := build(), shape)
    cut = [each.after for each in report.shrink.pruning.layers if each.after < each.before]
    assert cut == widths
    (feed,) = feeds(*unseen, count=1, seed=99)
    assert error(run(model, **feed), run(result, **feed)) < 2e-4
    assert report.saved_bytes["pruning"] > 0
    assert result.graph.input == model.graph.input and len(result.graph.output) == 1


@pytest.mark.parametrize("name", ["gelu", "heads", "bottleneck"])
def test_a_pruned_model_has_the_nodes_of_the_exact_one_and_nothing_more_to_lose(name):
    build, (shape, _), _ = PLANTED[name]
    result, _ = pruned(build(), shape)
    assert ops(result) <= ops(onnxfuse.optimize(build()).model)
    assert result == pruned(build(), shape).model
    again, report = pruned(result, shape)
    assert report.shrink.pruning.work_kept == 1 and again == result


def test_a_sublayer_that_adds_nothing_goes_whole():
    result, report = pruned(model := models.two_blocks(second=1e-7), ROWS[0], max_error=1e-5)
    assert [each.after for each in report.shrink.pruning.layers] == [64, 0]
    (feed,) = feeds(7, 32, count=1, seed=99)
    assert error(run(model, **feed), run(result, **feed)) < 1e-5
    assert sum(len(each.dims) == 2 for each in result.graph.initializer) == 2


def again(text, **more):
    return partial(models.feed_forward, more=text, outputs=", float[n,k] other", **more)


NORM = "r = Relu(h) a = LayerNormalization(r, gain)"
DECLINED = {
    "the output": again("other = Identity(a)"),
    "a norm over those channels": partial(models.feed_forward, NORM, gain=np.ones(48, np.float32)),
    "a norm over": partial(models.feed_forward, "a = Softmax(h)"),
    "several layers read them": again("other = MatMul(a, w)", w=np.eye(48, 9, dtype=np.float32)),
    "shares the weight": again("z = Neg(x) other = MatMul(z, up)"),
    "CumSum": partial(models.feed_forward, "r = Relu(h) a = CumSum(r, axis)", axis=np.array(1)),
    "which onnxfuse does not know": again("other = EyeLike(a)"),
    "the output k2": partial(models.attention, cached=True),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_units_that_something_else_needs_stay(reason):
    model = DECLINED[reason]()
    result, report = pruned(model, TOKENS[0] if "k2" in reason else ROWS[0])
    assert report.shrink.pruning.work_kept == 1 and result == onnxfuse.optimize(model).model
    assert any(each.startswith("Nothing was pruned") for each in report.notes)
    assert reason in " ".join(report.shrink.pruning.declined.values())


def test_a_layer_that_the_user_keeps_stays_whole():
    _, report = pruned(models.bottleneck(), MAPS[0], keep_float=["first"])
    assert [(each.name, each.after) for each in report.shrink.pruning.layers] == [("last", 8)]
    assert report.shrink.pruning.declined["middle"] == "a layer is named by --keep-float"


def test_channels_that_a_pad_shifts_stay():
    model = models.bottleneck(between="b = Pad(f, s)", s=np.array([0, 1, 0, 0, 0, -1, 0, 0]))
    pruning = pruned(model, MAPS[0])[1].shrink.pruning
    assert "Pad" in pruning.declined["middle"]


def test_the_measuring_is_not_held_to_the_named_runtime():
    report = pruned(models.feed_forward(gemm=True), ROWS[0], runtimes="opencv")[1]
    assert [each.after for each in report.shrink.pruning.layers] == [39]


def test_a_layer_with_a_factor_is_declined_with_its_reason():
    model = models.feed_forward(gemm=True)
    model.graph.node[2].attribute.append(helper.make_attribute("alpha", 0.5))
    report = pruned(model, ROWS[0], disable="fold-scale")[1]
    assert "factors" in report.shrink.pruning.declined["down"]
