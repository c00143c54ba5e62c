"""What worked with the released commits 2330e0d and 6345f3e still works.

`released/COMMIT.json` is the output of `released/surface.py` on that commit. Each `.onnx` file in
`released/models` is what 2330e0d made of the `.onnxtxt` file beside it, with no flags.
`released/6345f3e` holds what that commit made of the same texts, and one of each other kind of file
that it stored.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from tests.released import surface
from tests.support import runtime
from tests.support.blocks import every_target

FOLDER = Path(__file__).parent / "released"
COMMITS = ["2330e0d", "6345f3e"]
SURFACES = {each: json.loads((FOLDER / f"{each}.json").read_bytes()) for each in COMMITS}
STORED = FOLDER / "6345f3e"
WITH_OVERLOADS = ["two_attention_forms", "two_layernorm_forms", "gemm_two_ranks", "gemm_settings"]

every_model = pytest.mark.parametrize("name", [*WITH_OVERLOADS, "rmsnorm", "conv_hardswish"])
every_commit = pytest.mark.parametrize("commit", COMMITS)


def every_entry(part):
    """Each name and record of one part of the surfaces."""
    found = {f"{c} {name}": (name, v) for c in COMMITS for name, v in SURFACES[c][part].items()}
    return pytest.mark.parametrize(("name", "then"), found.values(), ids=found)


def cli(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def written(name, commit="2330e0d"):
    return (STORED if commit == "6345f3e" else FOLDER / "models") / f"{name}.onnx"


def source(name):
    return onnx.parser.parse_model(written(name).with_suffix(".onnxtxt").read_text())


@every_commit
def test_every_public_name_is_still_exported(commit):
    assert set(SURFACES[commit]["public_names"]) <= set(surface.public_names())
    assert [name for name in SURFACES[commit]["public_names"] if not hasattr(onnxfuse, name)] == []


@pytest.mark.parametrize("part", ["keywords", "attributes", "commands"])
@every_commit
def test_no_keyword_attribute_or_flag_is_gone(commit, part):
    today = getattr(surface, part)()
    gone = [
        (owner, name)
        for owner, names in SURFACES[commit][part].items()
        for name in names
        if name not in today.get(owner, ())
    ]
    assert gone == []


@every_entry("signatures")
def test_every_released_call_still_binds(name, then):
    def names(parameters, test):
        return [each["name"] for each in parameters if test(each)]

    def positional(parameter):
        return parameter["kind"].startswith("POSITIONAL")

    def required(parameter):
        return parameter["required"]

    now = surface.signatures()[name]
    assert {(p["name"], p["kind"]) for p in then} <= {(p["name"], p["kind"]) for p in now}
    assert set(names(now, required)) <= set(names(then, required))
    order = names(then, positional)
    assert names(now, positional)[: len(order)] == order


@every_commit
def test_each_error_keeps_its_exit_code(commit):
    assert SURFACES[commit]["error_exit_codes"].items() <= surface.error_exit_codes().items()


@every_entry("runs")
def test_a_command_line_keeps_its_exit_code_and_its_report_fields(name, then):
    now = surface.run(then["line"])
    assert now["exit_code"] == then["exit_code"]
    assert set(then["fields"]) - set(now["fields"]) == set()


@every_commit
def test_every_rule_name_is_still_listed_and_taken_by_disable_and_require(commit):
    names = SURFACES[commit]["rule_names"]
    assert set(names) <= set(surface.rule_names())
    flags = [word for name in names for word in ("--disable", name, "--require", name)]
    result = cli("optimize", written("rmsnorm"), "--dry-run", "--no-verify", *flags)
    # An unknown name is exit 2. A known one that is switched off misses its gate.
    assert result.exit_code == 4, result.output


def test_a_released_patterns_file_still_fuses_its_chain():
    model = Path(__file__).parents[1] / "models" / "tiny_classifier.onnx"
    result, report = onnxfuse.optimize(model, patterns=[FOLDER / "patterns.toml"])
    assert (report.fusions["pooler"], report.parity.status) == (1, "passed")
    assert ("com.example", "Pooler") in {(each.domain, each.name) for each in result.functions}


def test_a_released_patterns_file_still_declares_its_op():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "com.example" : 1]>
        g (int64[2,3] ids) => (int64[3] y) { h = com.example.Embed(ids) y = Shape(h) }""")
    for patterns, shapes_left in (([], 1), ([FOLDER / "patterns.toml"], 0)):
        report = onnxfuse.optimize(model, patterns=patterns, verify=False).report
        assert report.after.ops.get("Shape", 0) == shapes_left


@pytest.mark.parametrize("name", WITH_OVERLOADS)
def test_inspect_says_that_released_overloads_need_1_27(name):
    assert len({each.overload for each in onnx.load(written(name)).functions}) > 1
    result = cli("inspect", written(name))
    assert result.exit_code == 0
    assert "onnxruntime 1.27 and later" in " ".join(result.stdout.split())


@every_model
@every_commit
def test_a_released_output_opens_in_inspect_and_verify(commit, name):
    assert cli("inspect", written(name, commit)).exit_code == 0
    assert onnxfuse.verify(source(name), written(name, commit)).status == "passed"


@every_target
@every_model
@every_commit
def test_a_released_output_is_optimized_again_without_overloads(commit, name, target):
    result, report = onnxfuse.optimize(written(name, commit), target=target)
    assert report.parity.status == "passed"
    onnx.checker.check_model(result)
    assert [each.name for each in (*result.functions, *result.graph.node) if each.overload] == []
    assert target == "fused" or not result.functions

    original, rng = source(name), np.random.default_rng(0)
    feed = {
        value.name: rng.standard_normal(
            [dim.dim_value or 3 for dim in value.type.tensor_type.shape.dim], np.float32
        )
        for value in original.graph.input
    }
    expected, actual = (runtime.run(each, [feed]) for each in (original, result))
    assert runtime.first_difference(expected, actual) is None


@pytest.mark.parametrize("name", ["fp16", "int8", "int8-dynamic", "int4"])
def test_a_stored_narrow_model_is_optimized_again(name, tmp_path):
    output = tmp_path / "out.onnx"
    assert onnxfuse.optimize(STORED / f"{name}.onnx", output).report.parity.status == "passed"
    assert onnxfuse.verify(STORED / "external.onnx", output, max_error=0.3).status == "passed"


def test_a_stored_pattern_still_gives_the_same_op_and_its_model_still_opens():
    stored = onnx.load(STORED / "own_pattern.onnx")
    again = onnxfuse.optimize(source("gemm_settings"), patterns=STORED / "patterns.toml").model
    assert [n.op_type for n in again.graph.node] == [n.op_type for n in stored.graph.node]
    result = onnxfuse.optimize(stored).model
    assert onnxfuse.verify(source("gemm_settings"), result).status == "passed"


def test_stored_weights_are_read_and_later_known_as_stale(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    model = tmp_path / "external.onnx"
    assert cli("optimize", model, model, "--precision", "fp16").exit_code == 0
    (then,), (now,) = (each.glob("external.onnx.*.data") for each in (STORED, tmp_path))
    assert now.name != then.name


def test_a_stored_failing_input_still_shows_its_mismatch():
    first, second = (onnx.parser.parse_model(surface.MODEL.replace("BIAS", n)) for n in "12")
    parity = onnxfuse.verify(first, second, inputs=STORED / "failing.npz")
    assert parity.status == "failed" and "failing.npz" in parity.message


@pytest.mark.parametrize("name", ["report.json", "report.md", "report.html"])
def test_a_stored_report_is_still_known_as_one(name, tmp_path):
    shutil.copy(STORED / "rmsnorm.onnx", tmp_path)
    report = Path(shutil.copy(STORED / name, tmp_path))
    # Within a folder of models, a report replaces nothing but an earlier report.
    assert cli("inspect", tmp_path, "--report", report).exit_code == 0
    assert "rmsnorm.onnx" in report.read_text(encoding="utf-8")
