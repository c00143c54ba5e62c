"""What worked with the released commit 2330e0d still works.

`released/2330e0d.json` is the output of `released/surface.py` on that commit. Each `.onnx` file in
`released/models` is what that commit made of the `.onnxtxt` file beside it, with no flags.
"""

import json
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
RELEASED = json.loads((FOLDER / "2330e0d.json").read_text(encoding="utf-8"))
WITH_OVERLOADS = ["two_attention_forms", "two_layernorm_forms", "gemm_two_ranks", "gemm_settings"]

every_model = pytest.mark.parametrize("name", [*WITH_OVERLOADS, "rmsnorm", "conv_hardswish"])


def cli(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def written(name):
    return FOLDER / "models" / f"{name}.onnx"


def source(name):
    return onnx.parser.parse_model(written(name).with_suffix(".onnxtxt").read_text())


def test_every_public_name_is_still_exported():
    assert set(RELEASED["public_names"]) <= set(surface.public_names())
    assert [name for name in RELEASED["public_names"] if not hasattr(onnxfuse, name)] == []


@pytest.mark.parametrize("part", ["keywords", "attributes", "commands"])
def test_no_keyword_attribute_or_flag_is_gone(part):
    today = getattr(surface, part)()
    gone = [
        (owner, name)
        for owner, names in RELEASED[part].items()
        for name in names
        if name not in today.get(owner, ())
    ]
    assert gone == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_released_call_still_binds(name):
    def names(parameters, test):
        return [each["name"] for each in parameters if test(each)]

    def positional(parameter):
        return parameter["kind"].startswith("POSITIONAL")

    def required(parameter):
        return parameter["required"]

    then, now = RELEASED["signatures"][name], surface.signatures()[name]
    assert {(p["name"], p["kind"]) for p in then} <= {(p["name"], p["kind"]) for p in now}
    assert set(names(now, required)) <= set(names(then, required))
    order = names(then, positional)
    assert names(now, positional)[: len(order)] == order


def test_each_error_keeps_its_exit_code():
    assert RELEASED["error_exit_codes"].items() <= surface.error_exit_codes().items()


@pytest.mark.parametrize("then", RELEASED["runs"].values(), ids=RELEASED["runs"])
def test_a_command_line_keeps_its_exit_code_and_its_report_fields(then):
    now = surface.run(then["line"])
    assert now["exit_code"] == then["exit_code"]
    assert set(then["fields"]) - set(now["fields"]) == set()


def test_every_rule_name_is_still_listed_and_taken_by_disable_and_require():
    names = RELEASED["rule_names"]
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
def test_a_released_output_opens_in_inspect_and_verify(name):
    assert cli("inspect", written(name)).exit_code == 0
    assert onnxfuse.verify(source(name), written(name)).status == "passed"


@every_target
@every_model
def test_a_released_output_is_optimized_again_without_overloads(name, target):
    result, report = onnxfuse.optimize(written(name), target=target)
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
