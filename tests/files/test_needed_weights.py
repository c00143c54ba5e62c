"""Weights never change under a file that stays and names them."""

import os
import shutil
from pathlib import Path

import onnx
import pytest

from onnxfuse.files.readers import locations_in, with_suffixes
from tests.files.models import agrees, changing, contents, copy_model, link, posix_only, put


def copy_as(source, name, form="protobuf", location=None):
    model = onnx.load(source, load_external_data=False)
    for tensor in model.graph.initializer if location else ():
        tensor.external_data[0].value = location
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(onnx.serialization.registry.get(form).serialize_proto(model))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["protobuf", "onnxtxt", "textproto", "json"])
@pytest.mark.parametrize("location", ["w.bin", "poids é 🦊.bin"])
def test_each_form_of_a_model_tells_its_weights(cli, form, location):
    changing("m.onnx", "w.bin")
    copy_as("m.onnx", "copy", form, location)
    assert locations_in(Path("copy")) == {location}
    Path("copy").write_bytes(with_suffixes(Path("copy"), {location: ".old"}))
    assert locations_in(Path("copy")) == {f"{location}.old"}


@pytest.mark.parametrize("first", ["graph", "opset_import", "producer_name", "model_version"])
def test_a_model_is_known_whichever_field_comes_first(cli, first):
    model = changing("m/a.onnx", "w.bin")
    rest, start = (onnx.load("m/a.onnx", load_external_data=False) for _ in range(2))
    start.producer_name, start.model_version = "p", 300
    rest.ClearField(first)
    for field, _ in start.ListFields():
        if field.name != first:
            start.ClearField(field.name)
    Path("m/a.onnx").write_bytes(start.SerializeToString() + rest.SerializeToString())
    shutil.copy("m/a.onnx", "m/backup")
    assert "weights of" in cli("optimize m/a.onnx m/w.bin", 2)
    cli("optimize m m --no-verify")
    assert agrees("m/backup", model)


def test_other_files_name_no_weights(cli):
    put("notes.json", '{"location": "w.bin"}')
    Path("int8").write_bytes(b"\x08" * 5000)
    assert [locations_in(Path(each)) for each in ("notes.json", "int8", "gone", ".")] == [set()] * 4


@pytest.mark.parametrize("output", ["m", "out"])
@pytest.mark.parametrize(
    ("backup", "location"),
    [
        ("sub/model.onnx.bak", None),
        ("sub/original", None),
        ("sub/.model.data", "./model.onnx_data"),
        ("top.pb", "sub/model.onnx_data"),
        ("old/model.onnx~", "../sub/model.onnx_data"),
    ],
)
def test_a_backup_keeps_its_weights(cli, backup, location, output):
    model = changing("m/sub/model.onnx", "model.onnx_data")
    copy_as("m/sub/model.onnx", f"m/{backup}", location=location)
    assert "which needs it" in cli(f"optimize m {output} --no-verify")
    assert agrees(f"{output}/{backup}", model) and agrees(f"{output}/sub/model.onnx", model)
    once = contents(output)
    cli(f"optimize m {output} --no-verify")
    assert contents(output) == once


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("way", ["text", "hard link", pytest.param("link", marks=posix_only)])
def test_other_kinds_of_backup(cli, way):
    changing("m/model.onnx", "model.onnx_data")
    if way == "text":
        copy_as("m/model.onnx", "m/model.onnxtxt", "onnxtxt")
    elif way == "hard link":
        os.link("m/model.onnx", "m/model.bak")
    else:
        copy_as("m/model.onnx", "m/old/model.bak")
        link("m/old/model.onnx_data", "../model.onnx_data")
    before = contents("m")
    cli("optimize m m --no-verify")
    after = contents("m")
    assert {name for name in before if before[name] != after[name]} == {"model.onnx"}


@pytest.mark.parametrize(
    ("reader", "location"), [("out/model.bak", None), ("beside.onnx", "out/model.onnx_data")]
)
def test_a_file_in_or_above_the_output_stops_the_run(cli, reader, location):
    changing("in/model.onnx", "model.onnx_data")
    changing("out/model.onnx", "model.onnx_data", seed=1)
    copy_as("out/model.onnx", reader, location=location)
    before = contents()
    assert f"{Path(reader).name} needs it" in cli("optimize in out", 2)
    assert contents() == before


@posix_only
def test_a_backup_behind_a_link_of_the_output_stops_the_run(cli):
    changing("in/sub/model.onnx", "model.onnx_data")
    changing("far/model.bak", "model.onnx_data", seed=1)
    link("out/sub", "../far")
    assert "model.bak needs it" in cli("optimize in out", 2)


@pytest.mark.parametrize("is_same_graph", [False, True])
def test_a_model_that_is_kept_as_old_takes_its_weights_along(cli, is_same_graph):
    new = changing("in/m.onnx", "m.onnx_data")
    old = changing("in/best/m.onnx", "m.onnx_data", seed=1)
    if is_same_graph:
        cli("optimize in/best in/best --no-verify")
    cli("optimize in in/best --no-verify")
    assert agrees("in/best/m.onnx.old", old) and agrees("in/best/m.onnx", new)
    once = contents()
    cli("optimize in in/best --no-verify")
    assert contents() == once


@pytest.mark.parametrize(
    ("backup", "folder"),
    [("sub/out.onnx.bak", ""), ("sub/copy.data", ""), ("top", "sub/"), ("sub/old/m", "../")],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_single_save_keeps_old_weights_that_are_named(cli, in_place, backup, folder):
    model = changing("in.onnx")
    changing("other.onnx", seed=1)
    copy_model("in.onnx", Path("sub/out.onnx"), external_data=True)
    (weights,) = Path("sub").glob("*.data")
    copy_as("sub/out.onnx", backup, location=folder + weights.name)
    source = "sub/out.onnx" if in_place else "other.onnx"
    cli(f"optimize {source} sub/out.onnx --external-data --no-verify")
    assert len(list(Path("sub").glob("out.onnx.*.data"))) == 2
    assert agrees(backup, model)
    Path(backup).unlink()
    cli("optimize other.onnx sub/out.onnx --no-verify")
    assert not weights.exists()


def test_the_weights_of_the_input_are_never_stale(cli):
    model = changing("in.onnx")
    copy_model("in.onnx", Path("out.onnx"), external_data=True)
    shutil.copy("out.onnx", "copy.onnx")
    cli("optimize copy.onnx out.onnx --no-verify")
    assert agrees("copy.onnx", model)
