from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.float16.audit import disagreements
from onnxfuse.shrink.float16.rounding import force_rounding
from onnxfuse.targets.finish import reopen
from tests.shrink.models import (
    error,
    normal,
    ops,
    parse,
    run,
    stored_types,
    target_for,
    to_ir,
    to_proto,
    two_layers,
    unmeasured,
)

MODELS = Path(__file__).parents[2] / "models"


def in_float16(model):
    facts = reopen(model, target_for(model)).facts
    nodes = [node for node in model.graph if node.op_type != "Cast"]
    return [node.op_type for node in nodes if facts.dtype(node.outputs[0]).name == "FLOAT16"]


def test_a_chain_is_cast_only_at_the_interface():
    proto, x = two_layers(), normal(5, 64)
    result = to_proto(unmeasured(proto, "mixed-fp16").model)
    assert ops(result)["Cast"] == 2
    assert stored_types(result) == {"float16": 2}
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)
    assert error(run(proto, x=x), run(result, x=x)) < 0.002


def test_norm_statistics_and_positions_stay_float32():
    proto = parse(
        """g (float[N, 64] x, int64[N, 1] at) => (float[N, 64] y) <float eps = {1e-12}> {
            h = MatMul(x, w)  s = Mul(h, h)  m = ReduceMean<axes = [1]>(s)  e = Add(m, eps)
            r = Sqrt(e)  n = Div(h, r)
            p = Cast<to = 1>(at)  angle = MatMul(p, rates)  y = Add(n, angle) }""",
        w=normal(64, 64),
        rates=normal(1, 64),
    )
    assert in_float16(unmeasured(proto, "mixed-fp16").model) == ["MatMul"]


def test_a_mask_is_clamped_so_that_a_masked_row_stays_finite():
    proto = parse(
        """g (float[1, 4, 64] x, bool[1, 1, 4, 4] keep) => (float[1, 4, 64] y)
            <float zero = {0}, float lowest = {-3.4e38}> {
            mask = Where(keep, zero, lowest)  q = MatMul(x, w)
            y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, x, x, "", "", mask) }""",
        w=normal(64, 64, scale=0.1),
    )
    model = unmeasured(proto, "mixed-fp16").model
    assert in_float16(model) == ["MatMul", "MultiHeadAttention"]
    force_rounding(model)
    feed = {"x": normal(1, 4, 64), "keep": np.tri(4, k=-1, dtype=bool)[None, None]}
    (wanted,), (found,) = run(proto, **feed), run(model, **feed)
    assert np.isfinite(found).all()
    assert error([wanted[:, 1:]], [found[:, 1:]]) < 0.002


def test_an_observed_overflow_keeps_its_node_wide():
    proto = parse(
        """g (float[N, 64] x) => (float[N, 64] y) {
            [loud] a = MatMul(x, big)  t = Sin(a)  [quiet] y = MatMul(t, w) }""",
        big=normal(64, 64, scale=5000),
        w=normal(64, 64),
    )
    shrink = onnxfuse.optimize(proto, precision="mixed-fp16").report.shrink
    assert shrink.kept_wide == {"loud": "float32: outside float16's range"}


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_kernel_without_float16_is_taken_apart(activation):
    proto = parse(
        f"""g (float[1, 16, 5, 5] x) => (float[1, 16, 3, 3] y) {{
            y = com.microsoft.FusedConv<activation = "{activation}",
                activation_params = [0.16666667, 0.5]>(x, w) }}""",
        opset=13,
        w=normal(16, 16, 3, 3, scale=0.1),
    )
    model, x = unmeasured(proto, "mixed-fp16").model, normal(1, 16, 5, 5)
    assert "Conv" in in_float16(model)
    assert error(run(proto, x=x), run(to_proto(model), x=x)) < 0.002


def test_forced_rounding_equals_real_float16():
    model = to_ir(
        parse(
            """g (float16[N] a, float16[N] b) => (float16[N] y) {
                p = Mul(a, b)  s = Add(p, a)  y = Div(s, b) }"""
        )
    )
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 9999)) * 10 ** rng.uniform(-5, 4, (2, 9999))).astype(np.float16)
    with np.errstate(all="ignore"):
        wanted = (a * b + a) / b
    assert np.isinf(wanted).any()
    force_rounding(model)
    np.testing.assert_array_equal(run(model, a=a, b=b)[0], wanted)


def test_the_audit_lists_nodes_that_break_the_policy():
    text = """g (float16[N] h, float[N] f) => (float16[N] y) {
        [soft] s = Softmax(h)  [mixed] y = Add(s, f) }"""
    assert list(disagreements(to_ir(parse(text)), Target())) == ["soft", "mixed"]


@pytest.mark.parametrize("name", ["tiny_bert", "tiny_convnet"])
def test_an_optimized_model_halves(name):
    model, report = onnxfuse.optimize(MODELS / f"{name}.onnx", precision="mixed-fp16")
    onnx.checker.check_model(model)
    assert report.after.bytes < 0.55 * report.before.bytes
    assert not disagreements(to_ir(model), Target())
    assert 0 < report.shrink.error <= 0.01
