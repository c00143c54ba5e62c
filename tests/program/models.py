"""Small models, and functions that use them as programs would."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper


def save(text, path, *, opsets='"" : 17', external=False, **weights):
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]>\n{text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    location = f"{Path(path).name}.data"
    onnx.save(model, path, save_as_external_data=external, location=location, size_threshold=0)
    return path


def line(path, gain=1.0, shift=0.0, **settings):
    """y = (x - 5000) · gain + shift, which only a program would feed the right values."""
    text = (
        "g (float[n,1] x) => (float[n,1] y) { d = Sub(x, at) e = Mul(d, gain) y = Add(e, shift) }"
    )
    return save(text, path, at=[5000], gain=[gain], shift=[shift], **settings)


def layers(path, seed=0, width=64, outputs=8, **settings):
    rng = np.random.default_rng(seed)
    text = f"""g (float[n,{width}] x) => (float[n,{outputs}] y) {{
        a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w) }}"""
    sizes = {"u": width, "v": width, "w": outputs}
    weights = {name: rng.normal(0, (2 / width) ** 0.5, (width, n)) for name, n in sizes.items()}
    return save(text, path, **weights, **settings)


def rows(count, width=64, seed=1):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def outputs_of(path, x):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(str(path), options).run(None, {"x": x})[0]
