"""One bad rewrite does not cost the user the run."""

import json
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse import rules
from onnxfuse.cli import main
from onnxfuse.engine.rule import rule
from onnxfuse.ops import OPS
from onnxfuse.pipeline import recovery
from onnxfuse.targets import respelling

BERT = Path(__file__).parents[1] / "models" / "tiny_bert.onnx"


@pytest.fixture(autouse=True)
def no_recovery():
    """Unlike all other tests, these run as a user does."""
    assert recovery.MAX_ROUNDS > 0


def parse(body, opset=17):
    imports = f'["" : {opset}, "com.microsoft" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> {body}")


def ops_of(model):
    return [node.op_type for node in model.graph.node]


def test_a_wrong_rule_is_left_out_and_the_rest_is_saved(tanh_for_erf, tmp_path):
    out, report = tmp_path / "out.onnx", tmp_path / "report.json"
    done = CliRunner().invoke(main, ["optimize", str(BERT), str(out), "--report", str(report)])
    assert done.exit_code == 0 and "fault in onnxfuse" in done.output
    found = json.loads(report.read_text())
    assert {each["rule"] for each in found["left_out"]} == {"gelu"}
    assert found["fusions"]["attention"] == 2 and found["rewrite_checks"]["faults"] == []
    assert len(found["notes"]) == len(set(found["notes"]))
    assert ops_of(onnx.load(out)).count("Erf") == 2
    assert onnxfuse.verify(BERT, out).status == "passed"


@pytest.mark.parametrize("incomparable", [None, "only the whole model can be compared"])
def test_only_the_wrong_place_is_left_out(plant, incomparable):
    @rule("planted", "Neg", role="fusion")
    def planted(node, build):
        build.incomparable = incomparable
        return build.op(
            "Mul", *node.inputs, build.like(-build.facts.rank(*node.inputs), *node.inputs)
        )

    plant(planted)
    model = parse("""g (float[N] a, float[N,2] b) => (float[N] x, float[N,2] y) {
        x = Neg(a) y = Neg(b) }""")
    result, report = onnxfuse.optimize(model)
    assert sorted(ops_of(result)) == ["Mul", "Neg"]
    assert [(each.rule, each.node) for each in report.left_out] == [("planted", "y")]


def test_a_result_that_fails_the_full_check_is_made_again_even_without_parity(plant):
    plant(rule("planted", "Neg", role="fusion")(lambda n, b: b.op("Add", *n.inputs, b.const(1))))
    model = parse("g (float[N] a) => (float[N] y) { y = Neg(a) }")
    result, report = onnxfuse.optimize(model, verify=False)
    assert ops_of(result) == ["Neg"] and report.left_out[0].rule == "planted"


def test_a_wrong_change_of_opset_holds_the_opset(monkeypatch):
    right = respelling.raised

    def wrong(crossed, node, build):
        return (
            build.op("Abs", *node.inputs) if node.op_type == "Neg" else right(crossed, node, build)
        )

    monkeypatch.setattr(respelling, "raised", wrong)
    model = parse("""g (float[N] a) => (float[N] y)
        <float half = {0.5}, float one = {1}, float root = {1.4142135}> {
        x = Neg(a) d = Div(x, root) e = Erf(d) s = Add(e, one) m = Mul(x, s) y = Mul(m, half) }""")
    _, report = onnxfuse.optimize(model, target="onnx")
    assert report.after.opset == 17 and not report.left_out[0].can_disable


SKIP_NORM = """g (float[1,2,4] x, float[1,2,4] r, float[4] s) => (float[1,2,4] y) {
    y = com.microsoft.SkipLayerNormalization(x, r, s) }"""


@pytest.fixture
def wrong_decomposition(monkeypatch):
    op = OPS["ms.SkipLayerNormalization"]
    wrong = type(op)(
        **vars(op) | {"expansion": lambda node, build: build.op("Add", *node.inputs[:2])}
    )
    monkeypatch.setitem(OPS, "ms.SkipLayerNormalization", wrong)


def test_a_wrong_decomposition_is_left_out_where_the_op_may_stay(wrong_decomposition):
    result, report = onnxfuse.optimize(parse(SKIP_NORM))
    assert ops_of(result) == ["SkipLayerNormalization"] and report.left_out[0].rule == "decompose"
    assert not onnxfuse.optimize(parse(SKIP_NORM), disable="decompose").report.left_out


def test_it_is_exit_1_when_no_result_passes(wrong_decomposition):
    with pytest.raises(onnxfuse.ParityError, match="Rule decompose"):
        onnxfuse.optimize(parse(SKIP_NORM), target="onnx")


def test_a_miss_of_the_users_own_tolerance_is_still_exit_1():
    with pytest.raises(onnxfuse.ParityError):
        onnxfuse.optimize(BERT, rtol=0, atol=1e-12)


def test_a_users_own_pattern_is_never_left_out(monkeypatch):
    from onnxfuse.targets import chains

    right = chains.define

    def wrong(workspace):
        functions = right(workspace)
        for node in (node for function in functions for node in function):
            node.op_type = {"Tanh": "Sigmoid"}.get(node.op_type, node.op_type)
        return functions

    monkeypatch.setattr(chains, "define", wrong)
    model = parse("g (float[N] a) => (float[N] y) { t = Tanh(a) y = Neg(t) }")
    with pytest.raises(onnxfuse.ParityError, match="--disable mine"):
        onnxfuse.optimize(model, patterns=[onnxfuse.FusionPattern("mine", ["Tanh", "Neg"], "Mine")])


def test_every_decline_names_a_rule_that_can_be_disabled():
    fused = onnxfuse.optimize(BERT, verify=False).model
    report = onnxfuse.optimize(fused, target="onnx", opset=13, verify=False).report
    named = {each.rule for each in report.declines}
    assert "decompose" in named and named <= {each.name for each in rules.catalog()}
