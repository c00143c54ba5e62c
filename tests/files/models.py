"""Small models, and ways to save and run them."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, stage_model, to_bytes

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n'
X = np.ones((1, 32), np.float32)

IS_WINDOWS = sys.platform == "win32"
IS_ROOT = not IS_WINDOWS and os.geteuid() == 0
posix_only = pytest.mark.skipif(IS_WINDOWS, reason="it needs symbolic links, modes or signals")


def parse(text):
    return onnx.parser.parse_model(HEADER + text)


def weighted(seed=0, width=32):
    model = parse(
        f"g (float[1,{width}] x) => (float[1,{width}] y) {{ h = MatMul(x, a) y = MatMul(h, b) }}"
    )
    random = np.random.default_rng(seed)
    for name in "ab":
        array = random.standard_normal((width, width), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def save(model, path, weights=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights or options:
        options |= {"save_as_external_data": True, "location": weights}
    onnx.save(onnx.load_from_string(model.SerializeToString()), path, **options)
    return path


def run(model, **feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source).run(None, feed or {"x": X})[0]


def computes(path, model):
    onnx.checker.check_model(path)
    return np.array_equal(run(path), run(model))


def copy_model(source, destination, **options):
    with stage_model(load_model(source).model, destination, **options) as staged:
        staged.publish()
    return staged


def saved(model):
    return onnx.load_from_string(to_bytes(model.clone()))


def round_trip(proto):
    return saved(load_model(proto).model)


def listing(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def refusal(source):
    with pytest.raises(InputError) as caught:
        load_model(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def changing(path, weights=None, seed=0):
    """Saves a model whose weights the optimizer changes, and gives it."""
    model = weighted(seed)
    model.graph.node[0].input[1] = "t"
    model.graph.node.insert(0, onnx.helper.make_node("Transpose", ["a"], ["t"]))
    save(model, Path(path), weights)
    return model


def put(path, content="made up", mode=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    if mode is not None:
        path.chmod(mode)
    return path


def link(path, target):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).symlink_to(target)


def contents(top="."):
    """What each file below `top` holds, and where each link points."""
    paths = (Path(at, name) for at, folders, files in os.walk(top) for name in [*folders, *files])
    return {
        p.relative_to(top).as_posix(): p.readlink() if p.is_symlink() else p.read_bytes()
        for p in paths
        if p.is_symlink() or p.is_file()
    }


def agrees(path, model):
    """Whether the file, with the weights that it finds beside its name, computes `model`."""
    loaded = onnx.load(path, "protobuf", load_external_data=False)
    for tensor in loaded.graph.initializer:
        if place := {each.key: each.value for each in tensor.external_data}:
            data = (Path(path).parent / place["location"]).read_bytes()
            tensor.raw_data = data[int(place["offset"]) :][: int(place["length"])]
            tensor.ClearField("data_location")
    return np.allclose(run(loaded), run(model), rtol=1e-4, atol=1e-3)
