"""`optimize`, `verify` and `inspect` on folders."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.files import tree
from tests.cli.conftest import MODELS
from tests.files.models import computes, parse, save, weighted


@pytest.fixture
def folder(cli):
    save(weighted(), Path("in/onnx/first.onnx"), "first.onnx_data")
    save(
        parse("g (float[N] a) => (float[N] b, float[N] c) { b = Neg(a) c = Abs(a) }"),
        Path("in/second.onnx"),
    )
    Path("in/config.json").write_text("{}")
    Path("in/.gitattributes").write_text("*.onnx filter=lfs")
    return Path("in")


def listing(top):
    return {
        p.relative_to(top).as_posix(): p.read_bytes() for p in Path(top).rglob("*") if p.is_file()
    }


def earlier_output():
    save(weighted(seed=5), Path("out/second.onnx"))
    Path("out/onnx").mkdir()
    Path("out/onnx/notes.txt").write_text("mine")
    return listing("out")


def test_the_result_has_the_same_names_and_the_other_files_unchanged(cli, folder):
    done = cli("optimize in out --report report.json --report report.html")
    before, after = listing("in"), listing("out")
    assert done.exit_code == 0 and after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("config.json", ".gitattributes"))
    assert computes(Path("out/onnx/first.onnx"), weighted())
    models = json.loads(Path("report.json").read_text())["models"]
    assert {name: each["output"] for name, each in models.items()} == {
        "onnx/first.onnx": "out/onnx/first.onnx",
        "second.onnx": "out/second.onnx",
    }
    assert cli("verify in out").exit_code == 0
    assert cli("optimize out out").exit_code == 0 and listing("out") == after


@pytest.mark.parametrize("from_inside", [False, True])
def test_no_file_of_the_user_is_lost(cli, folder, monkeypatch, from_inside):
    earlier_output()
    Path("out/config.json").write_text("edited")
    Path("out/link").symlink_to("nowhere")
    out = Path("out").absolute()
    monkeypatch.chdir(out if from_inside else ".")
    assert cli(f"optimize {out.parent / 'in'} {'.' if from_inside else 'out'}").exit_code == 0
    found = listing("." if from_inside else out)
    assert found.keys() == {*listing(out.parent / "in"), "onnx/notes.txt", "config.json.old"}
    assert (found["onnx/notes.txt"], found["config.json.old"]) == (b"mine", b"edited")
    assert (out / "link").is_symlink()


@pytest.mark.parametrize(
    ("damage", "flags", "exit_code", "cause"),
    [
        (lambda: Path("in/z.onnx").write_bytes(b"\x08\x07:\xff"), "", 2, "z.onnx"),
        (lambda: Path("in/onnx/first.onnx_data").unlink(), "", 2, "is missing"),
        (lambda: Path("in/loop").symlink_to("."), "", 2, "a folder that holds it"),
        (lambda: Path("in/gone").symlink_to("nowhere"), "", 2, "broken link"),
        (
            lambda: save(
                parse("g (float[2] a) => (float[2] b) { b = local.Odd(a) }"), Path("in/z.onnx")
            ),
            "",
            3,
            "z.onnx",
        ),
        (lambda: None, "--outputs b,nothing*", 2, "no model in the folder has an output"),
        (lambda: None, "--fix-dim M=2", 2, "no model in the folder has a dimension"),
        (lambda: None, "--last-token", 2, "no output holds logits"),
        (lambda: None, "--report in/config.json", 2, "would take the place of in/config.json"),
        (lambda: None, "--require attention", 4, "--require attention"),
        (lambda: None, "--max-size 8kB", 4, "--max-size"),
        (lambda: np.savez("x.npz", z=np.ones(2)), "--inputs x.npz", 2, "takes these --inputs"),
    ],
)
def test_a_failure_leaves_the_output_as_it_was(cli, folder, damage, flags, exit_code, cause):
    before = earlier_output()
    damage()
    for output in ("out", "new/folder"):
        done = cli(f"optimize in {output} {flags}")
        assert done.exit_code == exit_code and cause in done.output
    assert listing("out") == before and not Path("new").exists()
    assert not list(Path().glob(".onnxfuse*"))


def test_a_killed_run_leaves_the_output_as_it_was(cli, folder):
    before = earlier_output()
    script = """if True:
        import os, signal, onnxfuse
        from onnxfuse.files import tree
        link = tree._link_missing
        tree._link_missing = lambda *both: (link(*both), os.kill(os.getpid(), signal.SIGKILL))
        onnxfuse.optimize_folder("in", "out", verify=False)"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert listing("out") == before
    assert cli("optimize in out").exit_code == 0 and not list(Path().glob(".onnxfuse*"))


@pytest.mark.parametrize("renames", range(1, 6))
def test_moving_files_one_by_one_is_undone_if_it_is_interrupted(folder, monkeypatch, renames):
    before, rename, left = earlier_output(), tree.move, iter(range(renames - 1, -99, -1))

    def interrupted(self, target):
        if not next(left):
            raise KeyboardInterrupt
        return rename(self, target)

    monkeypatch.setattr(tree, "can_swap", lambda _folder: False)
    monkeypatch.setattr(tree, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        onnxfuse.optimize_folder("in", "out", verify=False)
    assert listing("out") == before and not list(Path("out").glob(".onnxfuse*"))


def test_flags_apply_to_the_models_that_have_what_they_name(folder):
    shutil.copy(MODELS / "tiny_decoder.onnx", folder)
    feed = {"a": np.float32([1, -2])}
    flags = {"outputs": "c", "fix_dims": {"N": 2}, "atol": {"y": 1}, "require": {"attention": 2}}
    report = onnxfuse.optimize_folder("in", "out", last_token=True, inputs=feed, **flags)
    graphs = {name: onnx.load(f"out/{name}").graph for name in report.models}
    assert [len(each.output) for each in graphs.values()] == [1, 1, 5]
    assert graphs["second.onnx"].input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert graphs["tiny_decoder.onnx"].output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert len(report.models["second.onnx"].parity.cases) == 1
    assert "were invented" in report.models["onnx/first.onnx"].notes[0]


def test_a_budget_applies_to_the_models_of_its_kind(folder):
    for name in ("tiny_bert.onnx", "tiny_classifier.onnx"):
        shutil.copy(MODELS / name, folder)
    models = onnxfuse.optimize_folder("in", precision="fp16", min_top1=0.9).models
    assert models["tiny_classifier.onnx"].shrink.min_top1 == 0.9
    assert models["tiny_bert.onnx"].shrink.min_top1 is None
    assert models["second.onnx"].shrink is None


def test_weights_in_several_files_and_in_a_shared_one(folder):
    save(weighted(1), Path("in/split/m.onnx"), all_tensors_to_one_file=False)
    shutil.copy("in/onnx/first.onnx", "in/onnx/twin.onnx")
    report = onnxfuse.optimize_folder("in", "in/best")
    found = listing("in/best")
    assert len(found["split/a"]) == len(found["split/b"]) == 4096
    assert computes(Path("in/best/split/m.onnx"), weighted(1))
    assert computes(Path("in/best/onnx/twin.onnx"), weighted()) and "shared" in report.notes[0]
    assert len(onnxfuse.optimize_folder("in", "in/best", verify=False).models) == 4


@pytest.mark.parametrize("store", ["cache/blobs/cd", "cache/models--a--b/blobs", "other/blobs/cd"])
def test_a_snapshot_in_the_cache_of_the_hub(cli, store):
    model = save(weighted(), Path("cache/blobs/ab/ab01"), "model.onnx_data").absolute()
    snapshot, weights = Path("cache/models--a--b/snapshots/1"), Path(store, "cd01").absolute()
    os.renames(model.with_name("model.onnx_data"), weights)
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(model)
    (snapshot / "model.onnx_data").symlink_to(weights)
    done = cli(f"optimize {snapshot} out")
    if store.startswith("other"):
        assert done.exit_code == 2 and "is refused" in done.output
    else:
        assert listing("out").keys() == {"model.onnx", "model.onnx_data"}
        assert computes(Path("out/model.onnx"), weighted())


def test_verify_names_the_model_that_differs_or_is_missing(cli, folder):
    shutil.copytree("in", "out")
    Path("out/second.onnx").unlink()
    assert "second.onnx: it is missing" in cli("verify in out").output
    save(weighted(seed=1), Path("out/onnx/first.onnx"))
    done = cli("verify in out --report report.json")
    assert done.exit_code == 1 and "onnx/first.onnx: output y differs" in done.output
    assert len(json.loads(Path("report.json").read_text())["models"]) == 2


def test_inspect_has_a_row_for_each_model(cli, folder):
    done = cli("inspect in --dim N=3 --report report.json")
    assert "onnx/first.onnx" in done.output and "second.onnx" in done.output
    assert json.loads(Path("report.json").read_text())["models"]["second.onnx"]["cost"]["dims"] == {
        "N": 3
    }


def test_a_folder_without_models_and_an_output_that_is_a_file(cli, folder):
    Path("empty").mkdir()
    assert "no .onnx file" in cli("optimize empty out").output
    assert "it is a file" in cli("optimize in in.onnx").output


def test_an_earlier_file_gets_a_name_that_nothing_else_takes(cli, folder):
    earlier_output()
    Path("out/config.json").write_text("edited")
    Path("in/config.json.old").write_text("older")
    assert cli("optimize in out --report out/report.md").exit_code == 0
    assert Path("out/config.json.old1").read_text() == "edited"
    assert cli("optimize in out --report out/report.md").exit_code == 0
    assert cli("optimize in fresh --report fresh/config.json").exit_code == 2


def test_weights_that_another_model_in_the_output_needs_are_not_replaced(cli, folder):
    mine = save(weighted(seed=3), Path("out/onnx/mine.onnx"), "first.onnx_data")
    done = cli("optimize in out")
    assert done.exit_code == 2 and "mine.onnx needs it" in done.output
    assert computes(mine, weighted(seed=3))


def test_a_model_below_the_input_is_not_lost_to_an_output_there(cli, folder):
    save(weighted(seed=3), Path("in/onnx/second.onnx"))
    before = Path("in/onnx/second.onnx").read_bytes()
    assert cli("optimize in in/onnx").exit_code == 0
    assert Path("in/onnx/second.onnx.old").read_bytes() == before


def test_a_mistyped_name_is_named(cli, folder):
    assert "no folder nope" in cli("verify in nope").output
    assert cli("optimize in ''").exit_code == 2 and not Path("config.json").exists()
