"""Small models for the pattern tests."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

EXAMPLES = Path(__file__).parents[2] / "models"
# A LayerNorm from `t` to `y`. Fusing it needs the type of `t`, and opset 17 for its kernel.
NORM = """m = ReduceMean<axes=[-1]>(t)  d = Sub(t, m)  q = Mul(d, d)  v = ReduceMean<axes=[-1]>(q)
    e = Constant<value = float {0.001}>()  w = Add(v, e)  s = Sqrt(w)  y = Div(d, s)"""


def model(text, opset=17, domains=()):
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]>\n{text}")


def example(name):
    return onnx.load(EXAMPLES / f"tiny_{name}.onnx")


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def scaled_tanh(extra_output="", extra_node=""):
    return model(f"""
        g (float[n,4] x, float[4] gain, float[4] shift) => (float[n,4] y {extra_output}) {{
            scaled = Mul(gain, x)
            squashed = Tanh(scaled)
            y = Sub(shift, squashed)
            {extra_node}
        }}""")


def run(proto, feed):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


def tokens():
    ids = np.random.default_rng(0).integers(0, 256, (2, 5))
    return {"input_ids": ids, "attention_mask": np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])}
