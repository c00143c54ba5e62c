"""Small models, and ways to run them, for the tests of shrinking."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import numpy_helper

from onnxfuse.files import load_model, to_bytes
from onnxfuse.options import Options
from onnxfuse.runtimes.deployment import Deployment
from onnxfuse.shrink import Narrower

CPU = "CPUExecutionProvider"


def target_for(model, provider=CPU, **settings):
    return Deployment.of((), None, provider, settings.get("opset")).target_for(
        model.opset_imports[""]
    )


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parse(text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header} {text}")
    proto.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return proto


def to_ir(proto):
    return load_model(proto).model


def to_proto(model):
    proto = onnx.ModelProto.FromString(to_bytes(model))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def unmeasured(proto, precision, **options):
    model = to_ir(proto)
    return Narrower(
        model, Options(precision=precision, **options), None, target_for(model)
    ).narrowed()


def run(model, **feed):
    data = to_bytes(model) if isinstance(model, ir.Model) else model.SerializeToString()
    return ort.InferenceSession(data, providers=[CPU]).run(None, feed)


def error(wanted, found):
    pairs = zip(wanted, found, strict=True)
    return max(
        np.linalg.norm(a.astype(float) - b) / np.linalg.norm(a.astype(float)) for a, b in pairs
    )


def ops(proto):
    return Counter(node.op_type for node in proto.graph.node)


def ops_at_load(proto, folder):
    """What onnxruntime runs once it has optimised the model."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    ort.InferenceSession(proto.SerializeToString(), options, providers=[CPU])
    return ops(onnx.load(folder / "loaded.onnx"))


def stored_types(proto):
    """The element types of the large weights."""
    arrays = map(numpy_helper.to_array, proto.graph.initializer)
    return Counter(array.dtype.name for array in arrays if array.size >= 1024)


def two_layers():
    return parse(
        """g (float[N, 64] x) => (float[N, 64] y) {
            a = MatMul(x, w1)  b = Add(a, bias)  h = Relu(b)  y = MatMul(h, w2) }""",
        w1=normal(64, 128, seed=1, scale=0.1),
        bias=normal(128, seed=2),
        w2=normal(128, 64, seed=3, scale=0.1),
    )


def one_sensitive_weight():
    """The output takes the small difference of two products, so their weights must be exact."""
    big = normal(64, 64, seed=1)
    return parse(
        """g (float[N, 64] x) => (float[N, 64] y) {
            [first] a = MatMul(x, plus)  [second] b = MatMul(x, minus)  [gap] d = Sub(a, b)
            h = Tanh(d)  [last] y = MatMul(h, easy) }""",
        plus=big + normal(64, 64, seed=2, scale=0.01),
        minus=big,
        easy=normal(64, 64, seed=3),
    )


def branching():
    """Both branches read one outer weight, and one has a weight of its own."""
    proto = parse(
        """g (float[N, 64] x, bool c) => (float[N, 64] y) {
            y = If(c) <
                then_branch = t () => (float[N, 64] p) { q = MatMul(x, w)  p = MatMul(q, inner) },
                else_branch = e () => (float[N, 64] r) { r = MatMul(x, w) }> }""",
        w=normal(64, 64, seed=1),
    )
    inner = numpy_helper.from_array(normal(64, 64, seed=2), "inner")
    proto.graph.node[0].attribute[0].g.initializer.append(inner)
    return proto
