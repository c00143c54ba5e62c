import numpy as np
import onnx
import pytest

from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import load_model, to_bytes
from onnxfuse.shrink import strip
from onnxfuse.shrink.lossless import weights
from onnxfuse.targets.bodies import SIGNATURE
from tests.shrink.models import normal, ops, ops_at_load, parse, run, target_for, to_ir, to_proto

TWO_PRODUCTS = "g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, a)  y = MatMul(h, b) }"
TIED = "g (int64[N] ids) => (float[N, 100] y) { h = Gather(table, ids)  y = MatMul(h, head) }"
X = normal(3, 64)


@pytest.fixture(params=["memory", "file"])
def load(request, tmp_path):
    def from_file(proto):
        onnx.save(proto, tmp_path / "model.onnx")
        return load_model(tmp_path / "model.onnx").model

    return to_ir if request.param == "memory" else from_file


def compact(model):
    return weights.compact(Workspace(model, target_for(model)))


def test_equal_weights_are_stored_once(load):
    proto = parse(TWO_PRODUCTS, a=normal(64, 64), b=normal(64, 64))
    model = load(proto)
    assert compact(model) == {"equal weights": 64 * 64 * 4}
    assert list(model.graph.initializers) == ["a"]
    np.testing.assert_array_equal(run(model, x=X), run(proto, x=X))


@pytest.mark.parametrize(("own", "other"), [(0.0, -0.0), (1.0, np.nextafter(*np.float32([1, 2])))])
def test_one_bit_that_no_sample_sees_keeps_weights_apart(load, own, other):
    a, b = normal(64, 64), normal(64, 64)
    a[5, 40], b[5, 40] = own, other
    assert compact(load(parse(TWO_PRODUCTS, a=a, b=b))) == {}
    assert compact(load(parse(TWO_PRODUCTS, a=a, b=b.T.copy()))) == {}


@pytest.mark.parametrize(
    "signature",
    [
        "(float[N, 64] x, float[64, 64] a, float[64, 64] b) => (float[N, 64] y)",
        "(float[N, 64] x) => (float[N, 64] y, float[64, 64] a, float[64, 64] b)",
    ],
)
def test_weights_in_the_interface_stay(signature):
    ones = np.ones((64, 64), np.float32)
    proto = parse(f"g {signature} {{ h = MatMul(x, a)  y = MatMul(h, b) }}", a=ones, b=ones)
    assert compact(to_ir(proto)) == {}


def test_a_tied_head_is_transposed_at_load(load, tmp_path):
    table, ids = normal(100, 64), np.array([3, 99])
    proto = parse(TIED, head=table.T.copy(), table=table)
    model = load(proto)
    assert compact(model) == {"transposed weights": table.nbytes}
    assert list(model.graph.initializers) == ["table"]
    assert ops_at_load(to_proto(model), tmp_path) == ops_at_load(proto, tmp_path)
    np.testing.assert_array_equal(run(model, ids=ids), run(proto, ids=ids))


def test_a_constant_of_one_value_is_not_stored(load):
    almost = np.full((64, 64), 0.5, np.float32)
    almost[5, 40] = 1
    proto = parse(TWO_PRODUCTS, a=np.full((64, 64), 0.5, np.float32), b=almost)
    model = load(proto)
    assert compact(model) == {"constants of one value": almost.nbytes}
    assert ops(to_proto(model))["ConstantOfShape"] == 1
    np.testing.assert_array_equal(run(model, x=X), run(proto, x=X))


def test_constant_of_shape_needs_its_opset():
    proto = parse(TWO_PRODUCTS, opset=8, a=np.ones((64, 64), np.float32), b=normal(64, 64))
    assert compact(to_ir(proto)) == {}


def test_operands_of_a_quantized_group_stay_stored():
    proto = parse(
        """g (float[N, 8] x) => (float[N, 4096] y) {
            w = DequantizeLinear(q, scales)  y = Gemm(x, w, bias) }""",
        q=np.ones((8, 4096), np.int8),
        scales=np.full(4096, 0.5, np.float32),
        bias=np.zeros(4096, np.float32),
    )
    assert compact(to_ir(proto)) == {}


def test_a_second_call_changes_nothing():
    w, ones = normal(64, 64), np.ones((64, 64), np.float32)
    weights = {"a": w, "b": w.T.copy(), "c": w.T.copy(), "d": ones, "e": ones}
    proto = parse(
        "g (float[64, 64] x) => (float[64, 64] y) { y = Sum(x, a, b, c, d, e) }", **weights
    )
    model = to_ir(proto)
    assert sum(compact(model).values()) == 4 * w.nbytes
    once = to_bytes(model)
    assert compact(model) == {}
    assert to_bytes(model) == once
    np.testing.assert_array_equal(run(model, x=w), run(proto, x=w))


def test_strip_drops_notes_and_keeps_what_programs_read(load):
    proto = parse(
        """g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w)  y = com.microsoft.F(h) }
        <domain: "com.microsoft", opset_import: ["": 17]> F (a) => (b) { b = Relu(a) }""",
        w=normal(64, 64),
    )
    proto.functions[0].doc_string = SIGNATURE
    proto.metadata_props.add(key="labels", value="cat, dog")
    graph = proto.graph
    noted = [graph, graph.node[0], graph.input[0], graph.initializer[0], proto.functions[0].node[0]]
    for part in noted:
        part.doc_string = "debug"
        part.metadata_props.add(key="trace", value="debug")
    model = load(proto)
    assert strip(model) >= len(noted) * len("debug" * 3)
    result = to_proto(model)
    assert b"debug" not in result.SerializeToString()
    assert result.metadata_props == proto.metadata_props
    assert result.functions[0].doc_string == SIGNATURE
