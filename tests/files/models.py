"""Small models, and ways to save and run them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, stage_model, to_bytes

HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n'
X = np.ones((1, 32), np.float32)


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
