"""Every bad file gets one line that names the cause."""

import gzip
import io
import random
import zipfile

import onnx
import pytest
from onnx import TensorProto, helper

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, to_bytes
from tests.files.models import HEADER, parse, posix_only, refusal, save, weighted

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n"


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "x")
    return buffer.getvalue()


OTHER_FILES = {
    "empty": b"",
    "Git LFS": LFS,
    "HTML": b"\n<!DOCTYPE html><html>404</html>",
    "PyTorch": zipped("archive/data.pkl"),
    "zip archive": zipped("model.onnx"),
    "unpack": gzip.compress(b"model"),
    "safetensors": (8).to_bytes(8, "little") + b'{"w":{}}',
    ".ort": b"\x14\0\0\0ORTM" + bytes(40),
    "JSON": b'{"error": "not found"}',
    ".onnxtxt": HEADER.encode(),
    "zeros": bytes(5000),
    "not UTF-8": weighted().SerializeToString().replace(b"MatMul", b"Mat\xfful"),
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_a_file_of_another_kind_is_named(tmp_path, cause):
    path = tmp_path / "m.onnx"
    path.write_bytes(OTHER_FILES[cause])
    assert cause in refusal(path).removeprefix(str(path))


@posix_only
def test_paths_that_are_no_model(tmp_path):
    (tmp_path / "link.onnx").symlink_to("gone")
    assert refusal(tmp_path / "m.onnx") == f"{tmp_path / 'm.onnx'}: no such file"
    assert "broken link" in refusal(tmp_path / "link.onnx")
    assert "is a folder" in refusal(tmp_path)


def test_a_file_cut_anywhere_is_truncated(tmp_path):
    data = weighted().SerializeToString()
    for length in [*range(1, 150), 3000, len(data) - 1]:
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert "is truncated" in refusal(tmp_path / "m.onnx")


def test_a_damaged_file_is_refused_or_can_be_saved(tmp_path):
    model = weighted(width=2)
    model.graph.node.append(helper.make_node("Transpose", ["h"], ["t"], perm=[1, 0]))
    generator, outcomes = random.Random(0), set()
    for _ in range(1000):
        data = bytearray(model.SerializeToString())
        data[generator.randrange(len(data))] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            outcomes.add(bool(to_bytes(load_model(tmp_path / "m.onnx").model)))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../secret", "outside"),
        pytest.param("location", "link", "outside", marks=posix_only),
        ("location", "{folder}/secret", "outside"),
        ("location", "gone.bin", "'gone.bin' is missing"),
        ("location", "pointer", "Git LFS"),
        ("location", "", "names no file"),
        ("offset", "5000", "past the end"),
        ("offset", "-1", "offset '-1'"),
        ("length", "12", "needs 4,096 bytes"),
    ],
)
def test_bad_external_data_even_with_a_bare_name(tmp_path, monkeypatch, key, value, cause):
    path = save(weighted(), tmp_path / "in" / "m.onnx", "w.bin")
    (tmp_path / "secret").write_bytes(bytes(9000))
    if value == "link":
        path.with_name("link").symlink_to(tmp_path / "secret")
    path.with_name("pointer").write_bytes(LFS)
    model = onnx.load(path, load_external_data=False)
    entry = next(entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(folder=tmp_path)
    path.write_bytes(model.SerializeToString())
    monkeypatch.chdir(path.parent)
    assert cause in refusal("m.onnx")
    assert "pass the model's path" in refusal(model)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        ("y = Relu(x) y = Abs(x)", "defined twice"),
        ("x = Relu(x) y = Abs(x)", "defined twice"),
        ("z = Relu(x)", "its output 'y'"),
        ("y = If(x) <then_branch = t () => (float z) { z = Abs(y) }>", "cycle"),
    ],
)
def test_malformed_graphs(body, cause):
    assert cause in refusal(parse(f"g (float x) => (float y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [1 << 40, 1 << 40]}, "impossible shape"),
        ({"dims": [-1]}, "impossible shape"),
        ({"dims": [1] * 65}, "65 dimensions"),
        ({"dims": [1 << 35], "float_data": [1]}, "but holds 1"),
        ({"dims": [1 << 35], "raw_data": bytes(2048)}, "but holds 2,048"),
        ({"data_type": 99}, "element type 99"),
    ],
)
def test_absurd_tensors(tmp_path, fields, cause):
    model = weighted()
    model.graph.initializer.append(TensorProto(**{"name": "w", "data_type": 1} | fields))
    assert cause in refusal(save(model, tmp_path / "m.onnx"))


def nested(depth):
    body = f"y{depth} = Not(c)"
    for level in reversed(range(depth)):
        body = f"y{level} = If(c) <then_branch = t () => (bool[1] y{level + 1}) {{ {body} }}>"
    return f"{HEADER} g (bool[1] c) => (bool[1] y0) {{ {body} }}"


def test_the_limit_on_nesting(tmp_path):
    path = tmp_path / "m.onnxtxt"
    path.write_text(nested(30))
    assert len(list(load_model(path).model.graphs())) == 31
    for depth in 31, 40:
        path.write_text(nested(depth))
        assert "more than 30 deep" in refusal(path)


@pytest.mark.parametrize(
    ("count", "body", "last", "cause"),
    [
        (2, "y = local.NEXT(x)", "local.f0", "recursive"),
        (60, "t = local.NEXT(x) y = local.NEXT(t)", "Relu", "1,000,000 nodes"),
        (101, "y = local.NEXT(x)", "Relu", "more than 100 deep"),
    ],
)
def test_functions_without_end(count, body, last, cause):
    bodies = [body.replace("NEXT", f"f{i + 1}") for i in range(count)] + [f"y = {last}(x)"]
    head = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = " ".join(f"{head} f{i} (x) => (y) {{ {text} }}" for i, text in enumerate(bodies))
    assert cause in refusal(parse(f"g (float x) => (float y) {{ y = local.f0(x) }} {functions}"))
