"""Small models that tempt an optimizer into a wrong rewrite.

The product's parity check is off, so that it can neither hide a wrong rule nor judge itself.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse.options import TARGETS
from tests.support.judge import NEWEST
from tests.traps.directives import parse_directives

TRAPS = sorted(Path(__file__).with_name("models").glob("*.onnxtxt"))
# These ops have no standard form.
WITH_CONTRIB_OPS = ("beam_search_names", "quantized_table_norm")
DIM_SIZES = (3, 5)
SIZE_SLACK = 4096


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
@pytest.mark.parametrize("runtimes", [(), NEWEST], ids=["default", "newest"])
def test_trap(path, target, runtimes):
    text = path.read_text(encoding="utf-8")
    directives = parse_directives(text)
    if not runtimes and path.stem == "fuse_rmsnorm":
        directives.max_nodes = None  # Its one-node form needs opset 23.
    original = onnx.parser.parse_model(text)
    options = {"target": target, "runtimes": runtimes} | directives.options
    try:
        optimized, _ = onnxfuse.optimize(original, verify=False, **options)
    except onnxfuse.InputError:
        assert directives.may_refuse or (target == "onnx" and path.stem in WITH_CONTRIB_OPS)
        return

    assert original == onnx.parser.parse_model(text), "the argument was changed"
    assert passes_full_check(optimized) or not passes_full_check(original)
    assert_same_interface(original, optimized)
    reference, candidate = load(original), load(optimized)
    given = dict(np.load(stored)) if (stored := path.with_suffix(".npz")).exists() else {}
    compared = given.pop("compared", ...)
    for feed in [given] if given else trials(original, directives.feed):
        results = reference.run(None, feed), candidate.run(None, feed)
        for declared, want, got in zip(optimized.graph.output, *results, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), declared.name
            assert_declaration_holds(declared, want.shape)
            if directives.compare:
                assert_same_values(want[compared], got[compared], declared.name)
    assert_directives_hold(directives, original, optimized, is_newest=bool(runtimes))


def passes_full_check(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def load(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def required_inputs(model):
    defaults = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in defaults]


def fixed_dims(value):
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]


def random_feed(values, size, flip):
    """`flip` inverts the inputs, so that both branches of an If run."""
    rng = np.random.default_rng(size)
    feed = {}
    for value in values:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [size if dim is None else dim for dim in fixed_dims(value)]
        if dtype.kind == "f":
            data = rng.standard_normal(shape) * (-1 if flip else 1)
        else:
            data = rng.integers(0, 2, shape) ^ int(flip)
        feed[value.name] = np.asarray(data, dtype=dtype)
    return feed


def trials(model, overridden):
    required = required_inputs(model)
    declared = {value.name: value for value in model.graph.input}
    optional = [declared[name] for name in overridden]
    for size in DIM_SIZES:
        for flip in (False, True):
            yield random_feed(required, size, flip)
            if optional:
                yield random_feed(required + optional, size, flip)


def assert_same_interface(original, optimized):
    def signature(values):
        return [(value.name, value.type.tensor_type.elem_type) for value in values]

    inputs = required_inputs(original), required_inputs(optimized)
    assert signature(inputs[1]) == signature(inputs[0])
    assert signature(optimized.graph.output) == signature(original.graph.output)
    for before, after in zip(*inputs, strict=True):
        assert fixed_dims(after) == fixed_dims(before), before.name


def assert_declaration_holds(declared, shape):
    for axis, length in enumerate(fixed_dims(declared)):
        assert length is None or shape[axis : axis + 1] == (length,), declared.name


def assert_same_values(want, got, name):
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    rtol, atol = (1e-2, 1e-2) if want.dtype == np.float16 else (1e-3, 1e-4)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, equal_nan=True, err_msg=name)


def assert_directives_hold(directives, original, optimized, *, is_newest):
    ops = count_inlined_ops(optimized)
    # Older releases need a few more nodes around some kernels.
    if directives.max_nodes is not None and (is_newest or not ops["LayerNormalization"]):
        assert ops.total() - ops["Constant"] <= directives.max_nodes, ops
    if directives.max_growth is not None:
        assert optimized.ByteSize() <= directives.max_growth * original.ByteSize() + SIZE_SLACK
    assert {op: ops[op] for op in directives.keeps} == directives.keeps


def count_inlined_ops(model):
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    def walk(nodes):
        for node in nodes:
            body = bodies.get((node.domain, node.op_type, node.overload))
            yield from [node.op_type] if body is None else walk(body)
            for attribute in node.attribute:
                for graph in (attribute.g, *attribute.graphs):
                    yield from walk(graph.node)

    return Counter(walk(model.graph.node))


def test_a_contrib_ops_subgraph_declares_what_it_reads_from_outside():
    """onnxruntime up to 1.25 refuses the model otherwise."""
    path = next(each for each in TRAPS if each.stem == "beam_search_names")
    model, _ = onnxfuse.optimize(path, verify=False)
    (decoder,) = (each.g for each in model.graph.node[0].attribute if each.name == "decoder")
    read = {name for node in decoder.node for name in node.input}
    outer = read & {each.name for each in model.graph.initializer}
    assert {each.name for each in decoder.value_info} == outer != set()
    assert onnxfuse.optimize(model, verify=False).model == model
