"""Where models lie, and what saving does to the files around them."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse.errors import InputError
from onnxfuse.files import (
    Guard,
    SideFile,
    check_destination,
    load_model,
    read_proto,
    runnable,
    stage_model,
    write,
)
from tests.files.models import (
    HEADER,
    IS_ROOT,
    IS_WINDOWS,
    computes,
    copy_model,
    listing,
    parse,
    posix_only,
    refusal,
    run,
    save,
    weighted,
)


def runs_unchanged(source, model):
    with runnable(source) as path:
        return np.array_equal(run(path), run(model))


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("output", ["out.onnx", "new/folder/m.onnx", "../déjà vu/a..b é.onnx"])
def test_relative_names_and_new_folders(tmp_path, monkeypatch, output, external):
    monkeypatch.chdir(save(weighted(), tmp_path / "mes modèles" / "m.onnx", "w.bin").parent)
    weights_mode = Path("w.bin").stat().st_mode
    staged = copy_model("m.onnx", Path(output), external_data=external)
    assert computes(output, weighted()) and computes("m.onnx", weighted())
    assert staged.external == external and staged.size > 8192
    assert Path(output).stat().st_mode == Path("m.onnx").stat().st_mode & weights_mode
    assert read_proto(output).graph.initializer == weighted().graph.initializer


def test_several_hard_linked_files_in_a_read_only_folder(tmp_path):
    path = save(weighted(), tmp_path / "in" / "m.onnx", all_tensors_to_one_file=False)
    os.link(path.with_name("a"), tmp_path / "link")
    before = listing(path.parent)
    path.parent.chmod(0o555)
    loaded = load_model(path)
    assert loaded.external and loaded.size == sum(map(len, before.values()))
    assert computes(copy_model(path, tmp_path / "m.onnx").path, weighted())
    assert listing(path.parent) == before
    path.parent.chmod(0o755)


@posix_only
@pytest.mark.parametrize("link_weights", [True, False])
def test_links_into_a_blob_store(tmp_path, link_weights):
    blob = save(weighted(), tmp_path / "blobs" / "0a", "w.bin")
    link = tmp_path / "snapshot" / "m.onnx"
    link.parent.mkdir()
    link.symlink_to(blob)
    if link_weights:
        link.with_name("w.bin").symlink_to(blob.with_name("w.bin").rename(blob.with_name("0b")))
    before = listing(blob.parent)
    assert runs_unchanged(link, weighted())
    assert computes(copy_model(link, link, external_data=True).path, weighted())
    assert listing(blob.parent) == before


def test_text_as_windows_saves_it(tmp_path):
    path, body = tmp_path / "m.onnxtxt", "g (float[1,32] x) => (float[1,32] y) {\n y = Neg(x)\n}"
    path.write_text(f"# é\n{HEADER}{body}", encoding="utf-8-sig", newline="\r\n")
    assert runs_unchanged(path, parse(body))
    path.write_text(HEADER + body.replace("(x)", "(x"))
    assert "line 4" in refusal(path)
    path.write_text(HEADER + body, encoding="utf-16")
    assert "not UTF-8" in refusal(path)


def test_runnable_copies_only_when_it_must(tmp_path):
    model = weighted()
    with runnable(save(model, tmp_path / "m.onnx")) as path:
        assert path == tmp_path / "m.onnx"
    for node in model.graph.node:
        node.name = "same"
    assert runs_unchanged(model, weighted())
    assert runs_unchanged(save(model, tmp_path / "m.onnx"), weighted())


def test_in_place_twice_keeps_the_users_weights_and_no_stale_ones(tmp_path):
    path = save(weighted(), tmp_path / "m.onnx", "m.onnx.data")
    weights = listing(tmp_path)["m.onnx.data"]
    assert copy_model(path, path, external_data=True).left_behind == [tmp_path / "m.onnx.data"]
    once = listing(tmp_path)
    copy_model(path, path, external_data=True)
    assert listing(tmp_path) == once and computes(path, weighted())
    tensor = load_model(path).model.graph.initializers["a"].const_value
    copy_model(path, path)
    assert listing(tmp_path).keys() == {"m.onnx", "m.onnx.data"}
    assert listing(tmp_path)["m.onnx.data"] == weights
    assert IS_WINDOWS or tensor.tobytes() == weighted().graph.initializer[0].raw_data


def test_old_weights_stay_while_a_renamed_output_needs_them(tmp_path):
    path = tmp_path / "m.onnx"
    copy_model(weighted(0), path, external_data=True).path.rename(tmp_path / "backup")
    for seed in 1, 2:
        copy_model(weighted(seed), path, external_data=True)
    assert computes(tmp_path / "backup", weighted(0)) and computes(path, weighted(2))
    assert len(listing(tmp_path)) == 4


def test_external_data_is_chosen_past_the_protobuf_limit(tmp_path, monkeypatch):
    size = copy_model(weighted(), tmp_path / "m.onnx").size
    for limit, external in (size, False), (size - 1, True):
        monkeypatch.setattr(write, "MAX_PROTOBUF_BYTES", limit)
        assert copy_model(weighted(), tmp_path / "m.onnx").external == external
        assert computes(tmp_path / "m.onnx", weighted())


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_streamed(tmp_path, external):
    path = save(weighted(width=1500), tmp_path / "m.onnx")
    tracemalloc.start()
    copy_model(path, tmp_path / "out.onnx", external_data=external)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert read_proto(tmp_path / "out.onnx").graph.initializer == onnx.load(path).graph.initializer


def test_an_unpublished_model_leaves_nothing(tmp_path):
    model = load_model(weighted()).model
    with stage_model(model, tmp_path / "a" / "b" / "m.onnx", external_data=True) as staged:
        with stage_model(model, tmp_path / "a" / "b" / "m.onnx") as second:
            assert computes(second.path, weighted())
        assert computes(staged.path, weighted())
    assert listing(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (".", "is a folder"),
        ("w.bin", "holds the weights"),
        ("m.onnx/out.onnx", "not a folder"),
        ("out.onnxtxt", "binary"),
        pytest.param("pipe", "device or a pipe", marks=posix_only),
        ("x" * 300, "cannot write" if IS_WINDOWS else "too long"),
    ],
)
def test_bad_destinations(tmp_path, name, cause):
    guard = Guard([save(weighted(), tmp_path / "m.onnx", "w.bin")])
    if name == "pipe":
        os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=cause):
        check_destination(tmp_path / name, guard)


@pytest.mark.skipif(IS_ROOT or IS_WINDOWS, reason="the mode would not stop a write")
def test_an_unwritable_folder(tmp_path):
    (tmp_path / "locked").mkdir(mode=0o555)
    with pytest.raises(InputError, match="Permission denied"):
        check_destination(tmp_path / "locked" / "m.onnx", Guard([]))


@posix_only
def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "new" / "report.json"
    file = SideFile(path, "--report", Guard([]), lambda _path: True)
    file.write(b"old")
    path.chmod(0o600)
    file.write(b"new")
    assert listing(path.parent) == {"report.json": b"new"}
    assert path.stat().st_mode & 0o777 == 0o600
