"""Nothing that is written is open to more people than its source."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import onnxfuse
from tests.files.models import IS_ROOT, X, changing, link, posix_only, put

pytestmark = posix_only
as_root = pytest.mark.skipif(not IS_ROOT, reason="only root may give a file away")


def modes(top):
    paths = [Path(top), *Path(top).rglob("*")]
    return {p.relative_to(top).as_posix(): p.stat().st_mode & 0o7777 for p in paths}


def set_modes(top, wanted):
    for name, mode in wanted.items():
        Path(top, name).chmod(mode)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("output", ["out", "in"])
def test_each_file_and_folder_is_as_private_as_its_source(cli, output, earlier):
    changing("in/open/m.onnx")
    changing("in/own/m.onnx", "m.onnx_data")
    for name in (".env", "run.sh", "own/run.sh", "team.txt"):
        put(f"in/{name}")
    if earlier:
        Path("in/own/m.onnx_data").chmod(0o644)
        cli("optimize in out --no-verify")
    wanted = {".": 0o755, "open": 0o755, "open/m.onnx": 0o644, ".env": 0o600, "team.txt": 0o640}
    wanted |= {"own/m.onnx": 0o600, "own/m.onnx_data": 0o600, "own/run.sh": 0o700, "run.sh": 0o755}
    set_modes("in", wanted | {"own": 0o700})
    cli(f"optimize in {output} --no-verify")
    assert modes(output) == wanted | {"own": 0o755 if earlier and output == "out" else 0o700}


def test_a_private_folder_shields_its_files_wherever_they_go(cli):
    changing("in/m.onnx")
    put("in/sub/notes.txt")
    Path("in").chmod(0o700)
    cli("optimize in new/out --no-verify --report r.json")
    assert modes("new")["."] == modes("new")["out"] == 0o700 and modes(".")["r.json"] == 0o600
    Path("open").mkdir()
    cli("optimize in open --no-verify")
    assert modes("open") == {".": 0o755, "m.onnx": 0o600, "sub": 0o700, "sub/notes.txt": 0o600}


@pytest.mark.parametrize("private", ["m.onnx", "w.bin"])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_single_model_its_weights_and_its_reports(cli, private, earlier):
    changing("m.onnx", "w.bin")
    set_modes(".", {"m.onnx": 0o644, "w.bin": 0o644})
    line = "optimize m.onnx new/o.onnx --no-verify --report new/r.html --report new/sub/r.json"
    if earlier:
        cli(line)
        assert set(modes("new").values()) == {0o755, 0o644}
    Path(private).chmod(0o400)
    cli(line)
    assert set(modes("new").values()) == {0o755 if earlier else 0o700, 0o600}


@pytest.mark.parametrize("private", ["a.onnx", "b.onnx", "x.npz"])
def test_a_failing_input(cli, private):
    changing("a.onnx")
    changing("b.onnx", seed=1)
    np.savez("x.npz", x=X)
    Path(private).chmod(0o600)
    onnxfuse.verify("a.onnx", "b.onnx", inputs="x.npz", save_failing="new/failing.npz")
    assert modes("new") == {".": 0o700, "failing.npz": 0o600}


def test_a_model_behind_a_link_into_a_private_folder(cli):
    changing("private/m.onnx")
    Path("private").chmod(0o700)
    link("in/m.onnx", "../private/m.onnx")
    link("in/all", "../private")
    cli("optimize in out --no-verify")
    assert (modes("out")["m.onnx"], modes("out")["all"]) == (0o600, 0o700)


def test_an_earlier_file_stays_private_as_old(cli):
    changing("in/m.onnx")
    put("in/.env", "new")
    put("in/vocab.txt", "new")
    put("out/.env", "old", 0o600)
    link("out/vocab.txt", put("private/token").absolute())
    cli("optimize in out --no-verify")
    assert modes("out")[".env"] == modes("out")[".env.old"] == 0o600
    assert Path("out/vocab.txt.old").is_symlink() and Path("private/token").read_text() == "made up"


@pytest.mark.parametrize("optimize", [onnxfuse.optimize, onnxfuse.optimize_folder])
def test_nothing_is_open_while_the_run_lasts(cli, monkeypatch, optimize):
    changing("in/m.onnx", "w.bin")
    set_modes("in", {"m.onnx": 0o600, "w.bin": 0o600})
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("temporary").absolute()))
    seen = set()

    def look(_step):
        seen.update(p.stat().st_mode & 0o777 for p in Path().rglob(".onnxfuse-*"))

    optimize("in/m.onnx" if optimize is onnxfuse.optimize else "in", "out", progress=look)
    assert seen == {0o700}


@as_root
@pytest.mark.parametrize(("may_chown", "wanted"), [(True, (0o640, 54321)), (False, (0o600, 0))])
def test_the_group_is_that_of_the_source_or_gets_nothing(cli, monkeypatch, may_chown, wanted):
    def refuse(*_arguments):
        raise PermissionError

    changing("m.onnx")
    os.chown("m.onnx", 12345, 54321)
    Path("m.onnx").chmod(0o640)
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    cli("optimize m.onnx o.onnx --no-verify")
    status = Path("o.onnx").stat()
    assert (status.st_mode & 0o777, status.st_gid) == wanted
    assert status.st_uid == (12345 if may_chown else 0)


def test_an_access_list_does_not_open_the_file_to_its_group(cli):
    changing("m.onnx")
    # The owner, one other user, the group, the mask and everyone else.
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    try:
        os.setxattr("m.onnx", "system.posix_acl_access", packed)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access lists")
    cli("optimize m.onnx o.onnx --no-verify")
    assert (modes(".")["m.onnx"], modes(".")["o.onnx"]) == (0o640, 0o600)
