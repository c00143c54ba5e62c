import json
import sys
import venv
from pathlib import Path

import onnxruntime
import pytest
from click.testing import CliRunner

from onnxfuse.cli import main

MODEL = str(Path(__file__).parents[2] / "models" / "tiny_convnet.onnx")
COMMANDS = [
    ["optimize", MODEL, "--dry-run"],
    ["verify", MODEL, MODEL],
    ["bench", MODEL, "--seconds", "0.1"],
]

every_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])


def run(command, python, *more):
    words = [*command, "--runtime-python", str(python), *map(str, more)]
    done = CliRunner().invoke(main, words, catch_exceptions=False)
    return done.exit_code, " ".join(done.output.split())


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder / "bin" / "python"


@every_command
def test_a_command_runs_there_and_says_so(command):
    code, text = run(command, sys.executable)
    assert code == 0 and onnxruntime.__version__.rpartition(".")[0] in text, text


def test_optimize_takes_its_profile_from_the_environment(tmp_path):
    assert run(COMMANDS[0], sys.executable, "--report", tmp_path / "report.json")[0] == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert f"onnxruntime {onnxruntime.__version__}" in report["parity"]["runtimes"]
    assert [each["runtime"] for each in report["runs_on"]] == ["onnxruntime"]


@every_command
def test_a_bad_environment_is_exit_2(command, bare_python, tmp_path):
    for python, cause in (
        (tmp_path / "absent", "no such file"),
        (tmp_path, "this is a folder"),
        (MODEL, "it cannot be run"),
        (bare_python, "numpy and a runtime"),
    ):
        code, text = run(command, python)
        assert (code, cause in text) == (2, True), text
