"""Runs the one provider beside the CPU that needs no device.

ONNXFUSE_TEST_OPENVINO_PROVIDER_PYTHON names an interpreter that has onnxruntime-openvino.
"""

import os

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.options import RunOptions
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from scripts.matrix import subjects
from scripts.matrix.environments import Python
from scripts.matrix.trials import Trials, distance, faults_of
from tests.runtimes.forms import form
from tests.runtimes.test_deployment import BERT, cli, optimized
from tests.runtimes.test_providers import covered
from tests.support.networks import parse

PYTHON = os.environ.get("ONNXFUSE_TEST_OPENVINO_PROVIDER_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs onnxruntime-openvino")


@pytest.fixture(scope="module")
def places():
    here, there = Python(optimize=False), Python(PYTHON, provider="openvino")
    yield here, there
    here.close()
    there.close()


@pytest.mark.slow
def test_every_form_runs_alike_wherever_its_input_ran(places, tmp_path):
    (here, there), trials = places, []
    for number, subject in enumerate(subjects.forms(tmp_path)):
        (folder := tmp_path / str(number)).mkdir()
        trials.append(Trials(subject, here, folder).run(there, every_target=False))
    assert faults_of(trials) == []
    assert sum(each.input_ran for each in trials) > len(trials) * 0.9


@pytest.mark.parametrize(
    ("name", "earlier"),
    [
        ("encoder", {}),
        ("encoder", {"target": "onnx"}),
        ("gemm_with_settings", {"target": "ort"}),
        ("attention_with_a_weak_fill", {"target": "ort"}),
    ],
    ids=["function", "standard attention", "FusedGemm", "branches"],
)
def test_what_it_gets_wrong_is_not_claimed_and_is_mended(name, earlier, places, tmp_path):
    (here, there), (source, feed), path = places, form(name), tmp_path / "model.onnx"
    onnx.save(source, path)
    expected = here.run(path, feed)
    optimized(source, output=path, **earlier)
    before = there.run(path, feed)
    assert isinstance(before, str) or distance(expected, before) > 0.1
    assert "openvino" not in covered(path)
    optimized(path, output=path, provider="openvino")
    assert distance(expected, there.run(path, feed)) < 1e-4
    assert "openvino" in covered(path)


def test_the_check_runs_on_it_and_says_so():
    report = onnxfuse.optimize(BERT, provider="openvino", runtime_pythons=PYTHON).report
    assert report.parity.runtimes[-1].endswith(" on openvino") and report.runs_on[0].checked_on
    assert not any("ran on the CPU" in note for note in report.parity.notes)


def test_verify_and_bench_use_it(tmp_path):
    there = "--provider", "openvino", "--runtime-python", PYTHON
    optimized(BERT, output=tmp_path / "default.onnx")
    code, text = cli("verify", BERT, tmp_path / "default.onnx", *there)
    assert (code, "on openvino" in text) == (1, True), text
    code, text = cli("bench", BERT, "--seconds", "0.1", *there)
    assert (code, "OpenVINOExecutionProvider" in text) == (0, True), text


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_an_original_that_the_cpu_has_no_kernel_for_runs_on_it(provider):
    model = parse("(int64[2] x) => (int64[2] y) { d = Add(x, x)  y = Erf(d) }", opset=11)
    with Runner(RunOptions(provider=provider), PYTHON) as runner:
        result = Session(runner, model.SerializeToString()).run({"x": np.int64([0, 0])})
    assert isinstance(result, dict) == runner.used_provider == (provider == "openvino"), result
