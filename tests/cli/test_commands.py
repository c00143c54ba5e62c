"""Each command, end to end on a real model."""

import json
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper


def report():
    return json.loads(Path("r.json").read_text())


def test_optimize_saves_a_verified_model_and_three_reports(cli):
    result = cli("optimize in.onnx out.onnx --report r.json --report r.md --report r.html")
    found = report()
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1] == found["verdict"]
    assert (found["written"], found["parity"]["status"]) == (True, "passed")
    assert found["after"]["bytes"] == Path("out.onnx").stat().st_size
    assert "BatchNormalization" in Path("r.md").read_text(encoding="utf-8")
    assert "<svg" in Path("r.html").read_text(encoding="utf-8")


def test_a_dry_run_writes_no_model(cli):
    result = cli("optimize in.onnx --dry-run --no-verify")
    assert result.exit_code == 0
    assert "--no-verify" in result.stdout
    assert [path.name for path in Path().iterdir()] == ["in.onnx"]


def test_a_missed_gate_exits_4_and_writes_no_model(cli):
    result = cli("optimize in.onnx out.onnx --no-verify --max-size 1kB --report r.json")
    assert result.exit_code == report()["exit_code"] == 4
    assert "FAILED" in result.stdout
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    "line", ["optimize {} out.onnx", "verify in.onnx {}", "bench {}", "inspect {}"]
)
def test_a_missing_model_exits_2_with_one_line(cli, line):
    result = cli(f"{line.format('absent.onnx')} --report r.json")
    assert result.exit_code == report()["exit_code"] == 2
    (message,) = result.output.splitlines()
    assert "absent.onnx" in message


def test_verify_passes_an_equal_model(cli):
    result = cli("verify in.onnx in.onnx --report r.json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1] == f"Passed: {report()['parity']['message']}"


def test_verify_fails_a_changed_model_and_says_where(cli):
    model = onnx.load("in.onnx")
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "hidden.bias")
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
    onnx.save(model, "changed.onnx")

    result = cli("verify in.onnx changed.onnx --report r.json --save-failing bad.npz")

    assert result.exit_code == report()["exit_code"] == 1
    assert "/hidden/Gemm" in result.stdout
    assert len(result.stderr.splitlines()) == 1
    assert Path("bad.npz").exists()


def test_verify_exits_3_when_the_original_cannot_run(cli):
    model = onnx.load("in.onnx")
    model.graph.node[-1].domain = "unknown"
    model.opset_import.append(onnx.helper.make_opsetid("unknown", 1))
    onnx.save(model, "custom.onnx")
    result = cli("verify custom.onnx custom.onnx --report r.json")
    assert result.exit_code == report()["exit_code"] == 3


def test_bench_times_each_model(cli):
    result = cli("bench in.onnx in.onnx --seconds 0.05 --threads 1 --profile --report r.json")
    assert result.exit_code == 0
    assert "Speedup" in result.stdout
    assert "Conv" in result.stdout
    assert len(report()["cases"][0]["timings"]) == 2


def test_inspect_costs_the_model_at_the_given_dimensions(cli):
    result = cli("inspect in.onnx --dim batch=4 --report r.json")
    assert result.exit_code == 0
    assert "[batch, 3, 32, 32]" in result.stdout
    assert report()["cost"]["input_bytes"] == 4 * 3 * 32 * 32 * 4


def test_rules_lists_each_on_one_line(cli):
    from onnxfuse.rules import catalog

    _header, *lines = cli("rules").stdout.splitlines()
    assert [line.split()[0] for line in lines] == [rule.name for rule in catalog()]
