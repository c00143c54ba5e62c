"""Runs models in onnxruntime and compares results, with none of the product's own parity code."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

# The optimizer knows nothing of this domain. To run, each op becomes the standard one of its name.
OPAQUE = "test.opaque"

# Relative to an output's largest element. Swapping the two forms of GELU costs ten times more.
_TOLERANCE = {"float16": 8e-3, "float32": 1e-5, "float64": 1e-11}
_JITTER = {"float16": 2e-3, "float32": 2e-6, "float64": 1e-14}
_JITTER_TRIALS = 12


def nodes_in(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


def _copy(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def run(model, feeds, *, optimised=False):
    """The outputs by name, for each feed."""
    if any(opset.domain == OPAQUE for opset in model.opset_import):
        model = _copy(model)
        for node in nodes_in(model.graph):
            node.domain = "" if node.domain == OPAQUE else node.domain
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    inputs = {value.name for value in model.graph.input}
    names = [value.name for value in model.graph.output]
    given = ({name: array for name, array in feed.items() if name in inputs} for feed in feeds)
    return [dict(zip(names, session.run(names, feed), strict=True)) for feed in given]


def _jittered(array, rng):
    size = _JITTER.get(array.dtype.name)
    if size is None or array.size == 1:
        return array
    with np.errstate(over="ignore"):
        moved = (array * (1 + size * rng.uniform(-1, 1, array.shape))).astype(array.dtype)
    return np.where(np.isfinite(moved), moved, array)


def _distance(a, b):
    both = np.isfinite(a) & np.isfinite(b)
    return np.abs(a[both].astype(float) - b[both]).max(initial=0)


def rounding_noise(model, feeds, expected):
    """How far each output moves when the last digits of the inputs and the weights change."""
    rng, noise = np.random.default_rng(0), [dict.fromkeys(each, 0.0) for each in expected]
    for _ in range(_JITTER_TRIALS):
        moved = _copy(model)
        for tensor in moved.graph.initializer:
            array = _jittered(numpy_helper.to_array(tensor), rng)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        nearby = [{name: _jittered(array, rng) for name, array in feed.items()} for feed in feeds]
        for worst, wanted, found in zip(noise, expected, run(moved, nearby), strict=True):
            for name in worst:
                worst[name] = max(worst[name], _distance(wanted[name], found[name]))
    return noise


def _difference(wanted, found, noise, precision):
    if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
        return f"is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind != "f":
        return None if np.array_equal(wanted, found) else "holds other values"
    finite = np.isfinite(wanted) & np.isfinite(found)
    if not np.array_equal(wanted[~finite], found[~finite], equal_nan=True):
        return "has NaN or infinity in other places"
    tolerance = max(_TOLERANCE[wanted.dtype.name], _TOLERANCE[precision])
    allowed = tolerance * np.abs(wanted[finite].astype(float)).max(initial=0.1) + 4 * noise
    error = _distance(wanted, found)
    return None if error <= allowed else f"is off by {error:.2e}, where {allowed:.2e} is allowed"


def first_difference(expected, actual, noise=None, precision="float64"):
    """`precision` is the narrowest type that the model computes in."""
    for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
        for name, array in found.items():
            own = noise[index][name] if noise else 0
            if problem := _difference(wanted[name], array, own, precision):
                return f"on feed {index}, '{name}' {problem}"
    return None
