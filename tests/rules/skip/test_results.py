"""Outputs of an If or a Loop that nothing reads."""

import numpy as np
import pytest

import onnxfuse
from tests.support.check import op_counts
from tests.support.networks import parse

ATTENTION = """{0} () => (float[] {0}_y, float[] {0}_p) {{
    {0}_k = Transpose<perm = [0, 1, 3, 2]>(x)  {0}_s = MatMul(x, {0}_k)
    {0}_p = Softmax<axis = -1>({0}_s)  {0}_y = MatMul({0}_p, {1}) }}"""
MERGED = f"""(float[B, 2, S, 4] x, float[B, 2, S, 4] v, bool c) => (float[B, 2, S, 4] y OUTPUTS) {{
    y, weights = If<then_branch = {ATTENTION.format("a", "x")},
                    else_branch = {ATTENTION.format("b", "v")}>(c) }}"""
LOOP = """(float[3] x) => (float[] {outputs}) {{
    first, second, third, trail = Loop<body = b (int64 i, bool go, float[3] p, float[3] q,
        float[3] r) => (bool on, float[3] p2, float[3] q2, float[3] r2, float[3] seen) {{
        {condition}  p2 = Add(p, q)  q2 = Tanh(q)  r2 = Sin(r)  seen = Cos(p)
    }}>(count, yes, x, x, x) }}"""


def optimized(model, **options):
    result, report = onnxfuse.optimize(model, **options)
    assert report.parity.status == "passed"
    assert onnxfuse.optimize(result, **options).model == result
    return result, report


def merged(outputs=", float[B, 2, S, S] weights"):
    return parse(MERGED.replace("OUTPUTS", outputs))


def test_an_unread_output_of_an_if_does_not_block_fusion():
    assert optimized(merged(""))[1].fusions["attention"] == 2


def test_outputs_prunes_through_an_if():
    assert optimized(merged(), outputs="y")[1].fusions["attention"] == 2


def test_declines_in_two_branches_count_as_two_under_one_name():
    model = merged()
    for branch in model.graph.node[0].attribute:
        for node in branch.g.node:
            node.name = node.name[2:]
    report = optimized(model)[1]
    assert [each.node for each in report.declines] == ["p", "p"]
    assert report.suggestions == ["--outputs y is exact, and lets 2 more attention blocks fuse."]


@pytest.mark.parametrize(
    ("outputs", "condition", "kept"),
    [
        ("first", "on = Identity(go)", {"Add", "Tanh"}),
        ("second", "on = Identity(go)", {"Tanh"}),
        ("trail", "on = Identity(go)", {"Add", "Tanh", "Cos"}),
        ("third, float[] trail", "on = Identity(go)", {"Add", "Tanh", "Sin", "Cos"}),
        ("second", "m = ReduceMax<keepdims = 0>(r)  on = Greater(m, low)", {"Tanh", "Sin"}),
    ],
)
def test_a_loop_keeps_only_what_its_read_outputs_need(outputs, condition, kept):
    constants = {"count": np.array(3), "yes": np.array(True), "low": np.array(0.1)}
    result, _ = optimized(parse(LOOP.format(outputs=outputs, condition=condition), **constants))
    assert {op for op in ("Add", "Tanh", "Sin", "Cos") if op_counts(result)[op]} == kept


def test_an_old_loop_keeps_one_carried_value():
    text = LOOP.format(outputs="trail", condition="on = Identity(go)").replace("Cos(p)", "Cos(x)")
    result, _ = optimized(parse(text, 10, count=np.array(3), yes=np.array(True)))
    assert not op_counts(result)["Sin"]
