"""No flag or command replaces what the run reads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxfuse
from tests.files.models import X, agrees, changing, contents, link, posix_only, put

PATTERNS = '[[pattern]]\nname = "p"\nops = ["Gemm", "Tanh"]\nreplacement = "com.example::P"'
FLAGS = (
    "--inputs x.npz --inputs x=one.npy --expect y.npz --tokenizer words.json "
    "--preprocessor settings --custom-op-library ops.so"
)
READ = ["m/a.onnx", "m/w.json", "x.npz", "one.npy", "y.npz", "words.json", "ops.so"]
READ_UNNAMED = [
    "m/config.json",
    "m/generation_config.json",
    "tokenizer.json",
    "settings/preprocessor_config.json",
]


@pytest.fixture
def files(cli):
    changing("m/a.onnx", "w.json")
    changing("b.onnx", seed=1)
    np.savez("x.npz", x=X)
    np.savez("y.npz", y=X)
    np.save("one.npy", X)
    put("p.toml", PATTERNS)
    for name in ("words.json", "ops.so", *READ_UNNAMED):
        put(name, "{}")
    return contents()


def refused(cli, line):
    before = contents()
    said = cli(line, 2)
    assert contents() == before
    return said


@pytest.mark.parametrize("name", [*READ, *READ_UNNAMED, "b.onnx"])
@pytest.mark.parametrize("command", ["verify m/a.onnx b.onnx", "optimize m/a.onnx b.onnx"])
def test_save_failing_replaces_nothing_in_use(cli, files, command, name):
    assert "--save-failing" in refused(cli, f"{command} {FLAGS} --save-failing {name}")


@pytest.mark.parametrize("name", [*READ[1:], *READ_UNNAMED, "p.toml"])
def test_out_replaces_only_the_input_model(cli, files, name):
    line = f"optimize m/a.onnx {name} {FLAGS} --patterns p.toml"
    assert "cannot write" in refused(cli, line)


@pytest.mark.parametrize("name", ["m/w.json", "words.json", *READ_UNNAMED])
@pytest.mark.parametrize(
    "command", ["optimize m/a.onnx o.onnx", "optimize m o", "bench m/a.onnx", "verify m m --what"]
)
def test_a_report_replaces_nothing_in_use(cli, files, command, name):
    refused(cli, f"{command} --tokenizer words.json --preprocessor settings --report {name}")


@pytest.mark.parametrize(
    "way",
    [
        "hard link",
        "detour",
        *(pytest.param(each, marks=posix_only) for each in ("link", "chain", "linked folder")),
    ],
)
@pytest.mark.parametrize("flag", ["--save-failing", "--report"])
def test_every_way_to_a_file_is_seen(cli, files, flag, way):
    name = {"detour": "settings/../m/w.json", "linked folder": "via/w.json"}.get(way, "r.json")
    if way == "hard link":
        os.link("m/w.json", name)
    elif way != "detour":
        link("via", "m")
        link("step", "via/w.json")
        link("r.json", "step" if way == "chain" else "m/w.json")
    assert "would overwrite" in refused(cli, f"verify m/a.onnx b.onnx {flag} {name}")


def test_the_library_is_guarded_too(files):
    for call in (
        lambda: onnxfuse.verify("m/a.onnx", "b.onnx", save_failing="m/w.json"),
        lambda: onnxfuse.verify("m/a.onnx", "b.onnx", inputs="x.npz", save_failing=Path("x.npz")),
        lambda: onnxfuse.optimize("m/a.onnx", "x.npz", inputs=[Path("x.npz")]),
        lambda: onnxfuse.optimize("m/a.onnx", "o.onnx", save_failing="o.onnx"),
        lambda: onnxfuse.optimize_folder("m", "o", save_failing="m/config.json"),
        lambda: onnxfuse.optimize_folder("m", "o", save_failing="o/a.onnx"),
    ):
        with pytest.raises(onnxfuse.InputError, match=r"would|this run reads"):
            call()
    assert contents() == files


def test_the_files_of_a_model_that_is_not_read_are_safe_too(cli, files):
    changing("c.onnx", "c.bin")
    assert "weights of" in refused(cli, "optimize b.onnx c.bin")
    assert "weights of" in refused(cli, "inspect b.onnx --report m/w.json")
    assert "a model" in refused(cli, "verify b.onnx b.onnx --save-failing c.onnx")


def test_an_earlier_report_and_failing_input_are_replaced(cli, files):
    changing("n/a.onnx", seed=1)
    for _ in range(2):
        cli("verify m n --save-failing n/failing.npz --report m/report.json", 1)
    assert np.load("n/failing.npz")["x"].shape == X.shape
    assert json.loads(Path("m/report.json").read_bytes())["exit_code"] == 1
    assert "would overwrite" in refused(cli, "verify m n --save-failing r.json --report r.json")


@posix_only
@pytest.mark.parametrize("from_inside", [False, True])
@pytest.mark.parametrize("output", ["copy", "in"])
def test_a_folder_run_never_writes_through_a_link(cli, monkeypatch, output, from_inside):
    model = changing("shared/deep/model.onnx", "model.onnx_data")
    put("shared/config.json")
    changing("in/unet/model.onnx")
    link("in/vae", "../shared")
    shutil.copytree("in", "copy", symlinks=True)
    before, top = contents("shared"), Path.cwd()
    monkeypatch.chdir(output if from_inside else ".")
    assert "vae was a link" in cli(f"optimize {top / 'in'} {top / output} --no-verify")
    once = contents(top / output)
    assert contents(top / "shared") == before
    assert once["vae/deep/model.onnx"] != before["deep/model.onnx"]
    assert agrees(top / output / "vae/deep/model.onnx", model)
    assert (top / output / "vae/config.json").samefile(top / "shared/config.json")
    cli(f"optimize {top / 'in'} {top / output} --no-verify")
    assert contents(top / output) == once


@posix_only
@pytest.mark.parametrize("target", ["../in/sub", "../elsewhere"])
def test_a_link_of_the_output_alone_is_not_followed(cli, target):
    changing("in/sub/m.onnx")
    changing("elsewhere/m.onnx", seed=1)
    link("out/sub", target)
    before = contents("in"), contents("elsewhere")
    cli("optimize in out --no-verify")
    assert (contents("in"), contents("elsewhere")) == before and not Path("out/sub").is_symlink()


@posix_only
@pytest.mark.parametrize(
    "links",
    [
        {"in/sub": "../out/sub"},
        {"in/sub/m.onnx": "../../out/sub/m.onnx"},
        {"in/sub": "../via/sub", "via": "out"},
        {"in/far": "../out/far", "out/far": "sub"},
    ],
)
def test_an_input_that_leads_into_the_output_is_not_replaced(cli, links):
    changing("out/sub/m.onnx")
    for name, target in links.items():
        link(name, target)
    assert "this run reads" in refused(cli, "optimize in out")


@posix_only
@pytest.mark.parametrize("target", ["../far/vae", "../far"])
def test_a_model_of_an_output_that_the_input_links_to_is_kept(cli, target):
    changing("in/m.onnx")
    linked = changing("far/vae/m.onnx", seed=1)
    link("in/vae", target)
    cli("optimize in far/vae --no-verify")
    assert agrees("far/vae/m.onnx.old", linked)


def test_an_input_inside_the_output(cli):
    model = changing("top/in/m.onnx")
    before = contents("top/in")
    cli("optimize top/in top --no-verify")
    assert agrees("top/m.onnx", model) and contents("top/in") == before
    changing("top/in/in/m.onnx", seed=1)
    assert "this run reads" in refused(cli, "optimize top/in top --no-verify")


def test_an_output_of_hard_links_leaves_the_input_alone(cli):
    model = changing("in/m.onnx", "m.onnx_data")
    put("in/config.json")
    shutil.copytree("in", "out", copy_function=os.link)
    before = contents("in")
    cli("optimize in out --no-verify")
    assert contents("in") == before != contents("out") and agrees("out/m.onnx", model)


def test_a_folder_run_does_not_replace_its_inputs(cli):
    changing("in/m.onnx")
    np.savez("in/x.npz", x=X)
    cli("optimize in out --no-verify")
    cli("optimize in out --inputs out/x.npz")
    np.savez("out/x.npz", x=X * 2)
    assert "this run reads" in refused(cli, "optimize in out --inputs out/x.npz")
