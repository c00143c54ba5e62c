"""The options that change what the rules may do."""

import numpy as np
import pytest

import onnxfuse
from tests.support.blocks import cases, dense, gelu, layer_norm, rms_norm, self_attention
from tests.support.check import check
from tests.support.graphs import Graph


@cases(
    layernorm=("layernorm", layer_norm, 17),
    gelu=("gelu", gelu, 20),
    rmsnorm=("rmsnorm", rms_norm, 23),
    attention=("attention", self_attention, 23),
)
def test_the_opset_rises_as_far_as_needed_and_allowed(case):
    (rule, block, needed), g = case, Graph(13)
    y = block(g, g.input("B", "S", 8))
    _, report = check(g, y, rule, {}, target="onnx")
    assert report.after.opset == needed
    assert any(f"from 13 to {needed}" in note for note in report.notes)
    _, report = check(g, y, rule, declined=f"opset {needed}", target="onnx", opset=needed - 1)
    assert report.after.opset == 13


def test_the_default_target_fuses_under_a_low_ceiling():
    g = Graph(11)
    y = gelu(g, layer_norm(g, self_attention(g, g.input("B", "S", 8))))
    ops = {"ms.LayerNormalization": 1, "ms.FusedAttention": 1, "ms.Gelu": 1}
    _, report = check(g, y, "layernorm", ops, opset=11)
    assert report.after.opset == 11


def test_a_ceiling_below_the_model_lowers_it():
    g = Graph(20)
    y = gelu(g, g.input("B", 8))
    _, report = check(g, y, "gelu", declined="opset 20", target="onnx", opset=13)
    assert report.after.opset == 13


def test_other_outputs_take_their_work_with_them():
    g = Graph()
    hidden = dense(g, g.input("B", "S", 8))
    first = g.Gather(hidden, 0, axis=1)
    outputs = [hidden, g.op("opaque.Sin", hidden), first]
    check(g, outputs, "unread-rows", {"opaque.Sin": 0}, outputs=[first.name])


def test_a_fixed_dimension_folds_what_depends_on_it():
    g = Graph()
    x = g.input("B", "S", 8)
    y = g.branch(g.Equal(g.size(x, 0), 1), lambda: g.Sin(x), lambda: g.Cos(x))
    sizes = [{"B": 1, "S": 3}, {"B": 1, "S": 1}]
    check(g, y, "constant-if", {"If": 0, "Sin": 1}, sizes=sizes, fix_dims={"B": 1})


@cases(output=({"outputs": ["y"]}, "no output 'y'"), dim=({"fix_dims": {"N": 1}}, "dimension 'N'"))
def test_unknown_names_are_refused(case):
    (options, message), g = case, Graph()
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(g.model(g.Sin(g.input("B"))), verify=False, **options)


def test_frozen_initializers_count_as_constants():
    g = Graph()
    x = g.input("B", 8)
    y = x * (g.Erf(x / np.sqrt(2)) + 1.0) * g.overridable(0.5)
    _, report = check(g, y, "gelu")
    assert any("--freeze-initializers" in each for each in report.suggestions)
    check(g, y, "gelu", {"ms.Gelu": 1}, freeze_initializers=True)
