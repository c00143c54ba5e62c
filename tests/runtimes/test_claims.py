"""Runs what the profiles claim, in real runtimes.

The installed ones are always tried. ONNXFUSE_TEST_PYTHONS adds the interpreters of further
environments, separated as in PATH; `.ci/run` gives it onnxruntime's oldest release and 1.20.1.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnxfuse.cli import main
from onnxfuse.runtimes.profile import Profile
from onnxfuse.runtimes.releases import parse_release
from onnxfuse.runtimes.runtime import runtime_named
from scripts import kernel_table
from scripts.matrix import subjects
from scripts.matrix.environments import Python
from scripts.matrix.trials import Trials, faults_of

OLD = [each for each in os.environ.get("ONNXFUSE_TEST_PYTHONS", "").split(os.pathsep) if each]
BESIDE = [each for each in ("openvino", "nxrt") if importlib.util.find_spec(each)]
RELEASED = Path(__file__).parents[1] / "released" / "models"

every_onnxruntime = pytest.mark.parametrize("python", [sys.executable, *OLD])


@pytest.fixture(scope="module")
def here():
    python = Python(optimize=False)
    yield python
    python.close()


@pytest.fixture
def start():
    started = []
    yield lambda *given, **more: started.append(Python(*given, **more)) or started[-1]
    for each in started:
        each.close()


def profile_of(there):
    return Profile(runtime_named(there.runtime), parse_release(there.version))


@pytest.mark.parametrize("group", [subjects.forms, subjects.examples])
@pytest.mark.parametrize(
    ("python", "runtime"),
    [*((each, "onnxruntime") for each in OLD), *((sys.executable, each) for each in BESIDE)],
)
def test_an_output_runs_alike_wherever_its_input_ran(python, runtime, group, here, start, tmp_path):
    there, trials = start(python, runtime=runtime), []
    for number, subject in enumerate(group(tmp_path)):
        (folder := tmp_path / str(number)).mkdir()
        trials.append(Trials(subject, here, folder).run(there, every_target=True))
    assert faults_of(trials) == []
    assert sum(each.input_ran for each in trials) > len(trials) / 2


@every_onnxruntime
def test_it_reads_the_opset_and_the_ir_version_of_its_profile(python, start, tmp_path):
    there = start(python)
    profile = profile_of(there)
    model = onnx.parser.parse_model(f"""
        <ir_version: {profile.ir_version}, opset_import: ["" : {profile.opset}]>
        g (float[2] x) => (float[2] y) {{ y = Neg(x) }}""")
    onnx.save(model, tmp_path / "model.onnx")
    assert there.run(tmp_path / "model.onnx", {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


@every_onnxruntime
def test_it_has_every_kernel_of_its_profile(python, start):
    profile = profile_of(start(python))
    dump = json.loads(subprocess.check_output([python, "-c", kernel_table.DUMP]))
    registry, checked, missing = kernel_table.kernels_in(dump), 0, []
    for op, version in (each for each in list(registry) if each[1] <= profile.opset):
        for dtype, since in profile.runtime.kernels(op, version).items():
            if dtype is not None and since <= profile.release:
                checked += 1
                missing += [] if dtype.short_name() in registry[op, version] else [(op, dtype)]
    assert checked > 1000 and missing == []


@pytest.mark.parametrize("python", OLD)
def test_verify_sees_what_an_old_release_makes_of_overloads(python, tmp_path):
    source = RELEASED / "two_attention_forms.onnxtxt"
    words = ["verify", str(source), str(source.with_suffix(".onnx"))]
    assert CliRunner().invoke(main, words).exit_code == 0
    assert CliRunner().invoke(main, [*words, "--runtime-python", python]).exit_code == 1
    words = ["optimize", str(source), str(tmp_path / "out.onnx"), "--runtime-python", python]
    assert CliRunner().invoke(main, words).exit_code == 0
