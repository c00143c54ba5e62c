"""Whole jobs, on the paths and streams that differ between Windows and the rest."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onnxfuse
from tests.files.models import IS_WINDOWS, agrees, changing, contents, put

MODELS = Path(__file__).parents[2] / "models"
COMMAND = [sys.executable, "-m", "onnxfuse"]


@pytest.fixture(autouse=True)
def nothing_left_behind(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    yield
    assert not list(tmp_path.rglob("*onnxfuse-*"))


@pytest.fixture
def job(cli):
    """Runs the command as a process, with pipes in an old encoding."""

    def run(*words, exit_code=0, encoding="cp1252"):
        environment = os.environ | {"PYTHONIOENCODING": encoding}
        done = subprocess.run([*COMMAND, *words], env=environment, capture_output=True)
        said = (done.stdout + done.stderr).decode(encoding)
        assert done.returncode == exit_code, said
        return said

    return run


def test_the_first_command_of_the_readme(job):
    shutil.copytree(MODELS, "models", copy_function=shutil.copy)  # Wine 8 lacks what copy2 calls.
    assert "Parity passed; wrote out.onnx" in job("optimize", "models/tiny_bert.onnx", "out.onnx")


@pytest.mark.parametrize("weights", [None, "m.onnx_data"])
def test_saving_in_place_again_and_again(cli, weights):
    model = changing("m.onnx", weights)
    cli("optimize m.onnx m.onnx --external-data")
    assert agrees("m.onnx", model)
    cli("optimize m.onnx m.onnx --precision fp16 --rename y=z")
    assert len(list(Path().glob("m.onnx.*.data"))) == 1


def test_a_folder_then_again_then_in_place(cli):
    Path("in/onnx/weights").mkdir(parents=True)
    model = changing("in/onnx/m.onnx", "weights/m.bin")
    put("in/config.json", "{}")
    cli("optimize in out")
    put("out/config.json", "edited")
    cli("optimize in out")
    cli("optimize in in --report in/report.md")
    assert agrees("in/onnx/m.onnx", model) and agrees("out/onnx/m.onnx", model)
    assert contents("out")["config.json.old"] == b"edited"
    assert "every model matches" in cli("verify in out")


def test_names_that_the_streams_cannot_spell(job):
    source, output = "模型 é/m.onnx", "出力/résultat 🦊.onnx"
    changing("plain/m.onnx", "w.bin")
    Path("plain").rename(Path(source).parent)
    reports = [word for kind in ("json", "md", "html") for word in ("--report", f"報告/r.{kind}")]
    assert "\\u51fa\\u529b" in job("optimize", source, output, *reports)
    assert json.loads(Path("報告/r.json").read_bytes())["output"] == output
    assert all("出力" in Path(f"報告/r.{kind}").read_text("utf-8") for kind in ("md", "html"))
    assert "no such file" in job("inspect", "無.onnx", exit_code=2, encoding="cp437")
    assert "--report" in job("optimize", "--help", encoding="ascii")


def test_verify_bench_and_inspect(cli, job):
    changing("a.onnx", "a.bin")
    changing("b.onnx", seed=1)
    cli("verify a.onnx b.onnx --save-failing new/failing.npz", 1)
    cli("verify a.onnx a.onnx --inputs new/failing.npz")
    models = ["*.onnx"] if IS_WINDOWS else ["a.onnx", "b.onnx"]
    assert "b.onnx" in job("bench", *models, "--seconds", "0.01", "--profile")
    assert "MatMul" in cli("inspect a.onnx")


def test_a_failed_run_leaves_nothing(cli):
    changing("m.onnx", "w.bin")
    cli("optimize m.onnx new/o.onnx --max-size 1", 4)
    cli("optimize m.onnx new/o.onnx --precision fp16 --max-size 1", 4)
    assert not Path("new").exists()


def test_a_star_in_the_name_of_an_output_is_not_taken_for_files(job):
    changing("m.onnx")
    put("y.npy")
    job("optimize", "m.onnx", "o.onnx", "--outputs", "y*", "--no-verify")


def test_a_reader_that_leaves_does_not_change_the_exit_code():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "rules"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_the_library_holds_no_file_once_it_returns(cli):
    changing("work/m.onnx", "w.bin")
    result = onnxfuse.optimize("work/m.onnx", "work/o.onnx")
    assert onnxfuse.verify("work/m.onnx", result.model).status == "passed"
    shutil.rmtree("work")


@pytest.mark.skipif(not IS_WINDOWS, reason="only Windows locks a file that is open")
@pytest.mark.parametrize("line", ["optimize in/z.onnx out/z.onnx", "optimize in out"])
def test_an_output_that_another_program_holds_stays_whole(cli, line):
    for name in ("a", "z"):
        changing(f"in/{name}.onnx", f"{name}.bin")
        changing(f"out/{name}.onnx", f"{name}.bin", seed=1)
    before = contents()
    with Path("out/z.onnx").open("rb"):
        assert "another program may have it open" in cli(f"{line} --no-verify", 2)
    assert contents() == before


@pytest.mark.skipif(not IS_WINDOWS, reason="elsewhere a mode is not inherited")
def test_staging_makes_no_owner_only_access_list(cli, monkeypatch):
    changing("in/m.onnx")
    modes, mkdir = set(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: modes.add(mode) or mkdir(path, mode))
    for line in ("in new/out", "in new/out", "in/m.onnx other/m.onnx"):
        cli(f"optimize {line} --no-verify --report reports/r.json")
    assert modes == {0o777}
