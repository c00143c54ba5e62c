import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.engine.rule import rule
from tests.support.judge import NEWEST
from tests.support.networks import TOKENIZER

MODELS = Path(__file__).parents[1] / "models"
BERT = MODELS / "tiny_bert.onnx"


def parse(body):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\n{body}')


def test_the_argument_is_unchanged_and_metadata_is_kept():
    original = onnx.load(BERT)
    onnx.helper.set_model_props(original, {"author": "someone"})
    original.doc_string = "about"
    before = original.SerializeToString()
    model, report = onnxfuse.optimize(original)
    assert original.SerializeToString() == before
    assert (model.metadata_props, model.doc_string) == (original.metadata_props, "about")
    assert (model.graph.input, model.graph.output) == (original.graph.input, original.graph.output)
    assert report.parity.status == "passed"


def test_a_fused_node_keeps_its_output_name_and_tells_its_origin():
    original = onnx.load(BERT)
    model, _ = onnxfuse.optimize(original, verify=False)
    norm = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    last = next(node for node in original.graph.node if node.output[0] == norm.output[0])
    names = norm.doc_string.removeprefix("onnxfuse layernorm: ").split(", ")
    assert last.op_type == "Add"
    assert len(names) == 9
    assert last.name in names


@pytest.mark.parametrize("target", ["fused", "ort", "onnx"])
@pytest.mark.parametrize("path", sorted(MODELS.glob("*.onnx")), ids=lambda path: path.stem)
def test_output_is_deterministic_and_a_second_run_changes_nothing(path, target):
    first, again = (onnxfuse.optimize(path, target=target, verify=False).model for _ in range(2))
    second, report = onnxfuse.optimize(first, target=target, verify=False)
    assert first.SerializeToString() == again.SerializeToString() == second.SerializeToString()
    assert not report.fusions
    onnx.checker.check_model(first, full_check=True)


def test_a_wrong_rule_exits_1_and_writes_only_the_report(tanh_for_erf, tmp_path):
    out, report = tmp_path / "out.onnx", tmp_path / "report.json"
    result = CliRunner().invoke(main, ["optimize", str(BERT), str(out), "--report", str(report)])
    assert result.exit_code == 1
    assert list(tmp_path.iterdir()) == [report]
    assert json.loads(report.read_text())["rewrite_checks"]["faults"][0]["rule"] == "gelu"


def test_a_wrong_rule_is_caught_in_a_branch_that_no_input_takes(plant):
    plant(rule("planted", "Tanh", role="fusion")(lambda node, build: build.op("Sin", *node.inputs)))
    model = parse("""
        g (float[N,4] x) => (float[N,4] y) <float huge = {1e30}> {
            top = ReduceMax <keepdims = 0> (x)
            rare = Greater (top, huge)
            y = If (rare) <
                then_branch = a () => (float[N,4] r) { r = Tanh (x) },
                else_branch = b () => (float[N,4] r) { r = Neg (x) }
            >
        }""")
    with pytest.raises(onnxfuse.ParityError, match="--disable planted"):
        onnxfuse.optimize(model)


def test_bisecting_names_a_rewrite_that_cannot_be_checked_alone(plant, tmp_path):
    def wrong(node, build):
        build.incomparable = "it says so"
        return build.op("Sigmoid", *node.inputs)

    plant(rule("planted", "Erf", role="fusion")(wrong))
    out = tmp_path / "out.onnx"
    out.write_bytes(b"earlier")
    with pytest.raises(onnxfuse.ParityError, match="--disable planted") as caught:
        onnxfuse.optimize(BERT, out)
    (fault,) = caught.value.report.rewrite_checks.faults
    first_erf = next(node for node in onnx.load(BERT).graph.node if node.op_type == "Erf")
    assert (fault.rule, fault.node) == ("planted", first_erf.name)
    assert out.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"require": {"attention": 3}}, "--require attention wants at least 3, found 2"),
        ({"max_size": 1000}, "--max-size wants at most 1,000 bytes"),
        ({"min_speedup": 1000}, "--min-speedup wants at least 1000x"),
    ],
)
def test_a_missed_gate_writes_nothing(gate, message, tmp_path):
    with pytest.raises(onnxfuse.GateError, match=message) as caught:
        onnxfuse.optimize(BERT, tmp_path / "out.onnx", verify=False, **gate)
    assert caught.value.report.exit_code == 4
    assert not list(tmp_path.iterdir())


def test_a_dry_run_meets_its_gates_and_writes_nothing(tmp_path):
    options = {"dry_run": True, "require": {"attention": 2}, "verify": False}
    report = onnxfuse.optimize(BERT, tmp_path / "out.onnx", **options).report
    assert [gate.passed for gate in report.gates] == [True]
    assert not list(tmp_path.iterdir())


def test_tuning_reports_each_choice_and_keeps_parity(monkeypatch):
    monkeypatch.setattr("onnxfuse.pipeline.tuning._SECONDS", 0.01)
    report = onnxfuse.optimize(MODELS / "tiny_classifier.onnx", tune=True, runtimes=NEWEST).report
    assert {"standard-attention", "padding"} <= {each.choice for each in report.tuning}
    assert all(each.kept in each.milliseconds for each in report.tuning)
    assert report.parity.status == "passed"


def test_tuning_finds_the_tokenizer_beside_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr("onnxfuse.pipeline.tuning._SECONDS", 0.01)
    (tmp_path / "model.onnx").write_bytes(BERT.read_bytes())
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (tmp_path / "lines.txt").write_text("red fox\n")
    given = {"inputs": tmp_path / "lines.txt", "fix_dims": {"batch": 1}, "verify": False}
    model, report = onnxfuse.optimize(tmp_path / "model.onnx", tune=True, **given)
    assert report.tuning and all(each.milliseconds for each in report.tuning)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable": ["layer-norm"]}, "did you mean layernorm"),
        ({"target": "tensorrt"}, "--target must be one of"),
        ({"provider": "qnn"}, "not installed"),
        ({"outputs": ["logits"]}, "it has last_hidden_state"),
        ({"fix_dims": {"height": 1}}, "there are batch"),
        ({"max_error": 0.1}, "--precision"),
        ({"opset": 9}, "no lower than 13"),
    ],
)
def test_a_wrong_option_names_its_cause(options, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(BERT, **options)


def test_an_opaque_op_cannot_be_verified_but_can_be_optimized_around():
    model = parse("g (float[N] x) => (float[N] y) { a = Identity (x)\n y = mine.Op (a) }")
    model.opset_import.add(domain="mine", version=1)
    with pytest.raises(onnxfuse.UnverifiableError, match="--custom-op-library"):
        onnxfuse.optimize(model)
    assert [node.op_type for node in onnxfuse.optimize(model, verify=False).model.graph.node] == [
        "Op"
    ]


@pytest.mark.parametrize("opset", [13, 17, 20])
def test_our_output_comes_back_as_standard_onnx_at_a_lower_opset(opset):
    fused = onnxfuse.optimize(MODELS / "tiny_decoder.onnx", runtimes=NEWEST, verify=False).model
    model, report = onnxfuse.optimize(fused, target="onnx", opset=opset)
    assert {node.domain for node in model.graph.node} == {""}
    assert report.after.opset == opset
    onnx.checker.check_model(model, full_check=True)


def test_one_name_or_feed_needs_no_list():
    feed = {name: np.ones((1, 3), np.int64) for name in ("input_ids", "attention_mask")}
    report = onnxfuse.optimize(BERT, disable="attention", inputs=feed).report
    assert "attention" not in report.fusions
    assert len(report.parity.cases) == 1


def test_a_rewrite_that_looks_through_a_shared_node_raises_no_alarm():
    model = parse("""
        g (float[1,4] x, float[3,4] z) => (float[3,4] y, float[3,4] wide) <int64[2] size = {3, 4}> {
            wide = Expand (x, size)
            keep = Greater (z, x)
            y = Where (keep, wide, x)
        }""")
    report = onnxfuse.optimize(model).report
    assert report.simplifications == {"implicit-broadcast": 1}
    assert report.rewrite_checks.checked == 1


@pytest.mark.parametrize("declared", ["-1,4", "-1,-1", "-1,5"])
def test_the_output_passes_the_full_check_if_the_input_does(declared):
    # Until the target is folded, onnx's inference cannot see that the declaration is off.
    model = parse(f"""g (float[2,4] x) => (float[{declared}] y) <int64[2] one = {{1, 1}}> {{
        s = Shape(x) t = Div(s, one) c = Cast<to = 6>(t) d = Cast<to = 7>(c)
        a = Abs(x) r = Reshape(a, d) y = Neg(r) }}""")
    onnx.checker.check_model(model, full_check=True)
    result, report = onnxfuse.optimize(model, verify=False)
    onnx.checker.check_model(result, full_check=True)
    assert any("declared size of y" in note for note in report.notes)


def test_skip_padding_follows_tokens_that_are_added_to_their_types():
    model = onnx.load(BERT)
    graph = model.graph
    index, lookup = next(
        (index, node)
        for index, node in enumerate(graph.node)
        if node.op_type == "Gather" and node.input[1] == "input_ids"
    )
    graph.input.add().CopyFrom(graph.input[0])
    graph.input[-1].name = "token_type_ids"
    embedded, lookup.output[0] = lookup.output[0], "words"
    types = onnx.helper.make_node("Gather", [lookup.input[0], "token_type_ids"], ["types"])
    graph.node.insert(index + 1, types)
    graph.node.insert(index + 2, onnx.helper.make_node("Add", ["words", "types"], [embedded]))
    _, report = onnxfuse.optimize(model, skip_padding=True)
    assert report.fusions["padding"] == 1
    assert report.parity.status == "passed"


def test_a_buffer_that_onnxruntime_shares_on_some_loads_is_no_false_alarm():
    """With unequal axes of one name, about half of all loads of this model fail."""
    trap = Path(__file__).parent / "traps" / "models" / "conv_bn_shared_weight.onnxtxt"
    for _ in range(8):
        assert onnxfuse.optimize(trap).report.left_out == []
