"""Shape inference claims only what holds on every input."""

import onnx
import onnx_ir as ir
import pytest

from onnxfuse.graph.bounds import bounds
from onnxfuse.graph.dims import Symbols, divide, symbol
from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.ops.inference import infer_model

A, B = symbol("A"), symbol("B")


def infer(text, edit=lambda proto: None):
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\n{text}')
    edit(proto)
    graph = ir.serde.deserialize_model(proto).graph
    facts = Facts(17)
    infer_model(graph, facts)
    return facts, ir.convenience.create_value_mapping(graph)


@pytest.mark.parametrize(
    ("dividend", "divisor", "quotient"),
    [
        (A * B * 6, B * 2, A * 3),
        ((A + B) * A * 4, A + B, A * 4),
        (A + 1, A, None),
        (A * 3, 2, None),
    ],
)
def test_division_is_exact_or_refused(dividend, divisor, quotient):
    assert divide(dividend, divisor) == quotient


def test_either_side_of_a_broadcast_may_be_1():
    symbols = Symbols()
    both = symbols.broadcast(A, B)
    assert both not in (A, B)
    assert symbols.broadcast(both, A) == both
    assert [symbols.evaluate(both, {"A": a, "B": b}) for a, b in ((1, 5), (5, 1), (0, 1))] == [
        5,
        5,
        0,
    ]


@pytest.mark.parametrize(
    "loose", [{}, {"dim_param": "?"}, {"dim_value": -1}, {"dim_param": "None"}]
)
def test_loosely_declared_axes_are_not_equal(loose):
    def declare(proto):
        for dim in proto.graph.input[0].type.tensor_type.shape.dim:
            dim.CopyFrom(onnx.TensorShapeProto.Dimension(**loose))

    facts, values = infer("g (float[2,2] x) => (float[M,N] y) { y = Relu (x) }", declare)
    rows, columns = facts.shape(values["y"])
    assert rows != columns
    assert not isinstance(rows, int)


def test_a_stale_stored_shape_is_ignored():
    facts, values = infer(
        "g (float[A,4] x) => (float[1,4] y) <float[1,4] t> { t = Relu (x)\n y = Neg (t) }"
    )
    assert facts.shape(values["y"]) == (A, 4)


def test_an_overridable_initializer_is_no_constant():
    facts, values = infer(
        "g (float[6] x, int64[2] s = {2, 3}) => (float[M,N] y) { y = Reshape (x, s) }"
    )
    assert tensor_of(values["s"]) is None
    assert not any(isinstance(dim, int) for dim in facts.shape(values["y"]))


def test_shapes_survive_torchscripts_expand():
    facts, values = infer("""
        g (float[A,1,4] x, float[B] z) => (float[A,B,4] y)
        <int64[1] keep = {-1}, int64 minus = {-1}> {
            length = Shape (z)
            wanted = Concat <axis = 0> (keep, length, keep)
            rank = Shape (wanted)
            ones = ConstantOfShape <value = int64[1] {1}> (rank)
            flags = Mul (ones, minus)
            same = Equal (wanted, flags)
            target = Where (same, ones, wanted)
            y = Expand (x, target)
        }""")
    assert facts.shape(values["y"]) == (A, B, 4)


def test_a_node_that_is_invalid_for_its_shapes_is_only_unknown():
    facts, values = infer("g (float[A] x) => (float[A] y) { y = Transpose <perm = [2, 0, 1]> (x) }")
    assert facts.dims(values["y"]) is None


def test_bounds_follow_a_mask_and_its_overflow():
    facts, values = infer("""
        g (bool[A] keep) => (float[A] twice) <float zero = {0}, float low = {-3e38}> {
            once = Where (keep, zero, low)
            twice = Add (once, once)
        }""")
    assert bounds(values["once"], facts) == (pytest.approx(-3e38), 0)
    assert bounds(values["twice"], facts) == (float("-inf"), 0)
