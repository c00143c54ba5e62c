"""The builder makes only what the target allows, and nothing twice."""

import onnx_ir as ir
import pytest

from onnxfuse.ops import DeclinedError
from onnxfuse.runtimes.deployment import Deployment
from tests.engine.toys import builder_of, ops, snapshot, value
from tests.support.blocks import cases


def target(*runtimes, style=None, opset=None):
    return Deployment.of(runtimes, style, "cpu", opset).target_for(17)


def test_new_nodes_have_facts_and_stay_outside_the_graph():
    build = builder_of()
    flags = build.op("IsNaN", build.transpose(value(build.workspace, "x"), [1, 0]))
    assert (build.facts.dtype(flags), build.facts.shape(flags)) == (ir.DataType.BOOL, (3, 2))
    assert [node.op_type for node in build.nodes] == ["Transpose", "IsNaN"]
    assert ops(build.workspace) == ["Relu"]


def test_new_names_avoid_those_of_the_model():
    build = builder_of("sin_1 = Abs(x) y = Relu(sin_1)")
    assert build.op("Sin", value(build.workspace, "x")).name == "sin_2"


@pytest.mark.parametrize(("op", "shared"), [("Add", True), ("Sub", False)])
def test_swapped_operands_are_one_node_only_if_the_op_commutes(op, shared):
    build = builder_of()
    x, z = build.graph.inputs
    first = build.op(op, x, z)
    assert build.op(op, x, z) is first
    assert (build.op(op, z, x) is first) == shared


def test_other_attributes_and_random_draws_make_new_nodes():
    build = builder_of()
    x = value(build.workspace, "x")
    assert build.op("Elu", x, alpha=1.0) is not build.op("Elu", x, alpha=2.0)
    assert build.op("RandomNormalLike", x) is not build.op("RandomNormalLike", x)


def test_equal_constants_are_one_value():
    build = builder_of("y = Mul(x, two)", constants="float two = {2}")
    assert build.like(2, value(build.workspace, "x")) is value(build.workspace, "two")
    assert build.const(2) is not value(build.workspace, "two")


@pytest.mark.parametrize(("opset", "inputs"), [(17, 1), (18, 2)])
def test_axes_are_spelled_as_the_opset_wants(opset, inputs):
    build = builder_of(opset=opset)
    mean = build.reduce("ReduceMean", value(build.workspace, "x"), -1).producer()
    assert (len(mean.inputs), "axes" in mean.attributes) == (inputs, inputs == 1)


def test_a_copy_keeps_the_name_and_changes_only_what_is_asked():
    build = builder_of("y = Selu <alpha = 2.0, gamma = 3.0> (x)")
    copy = build.copy(build.graph[0], [value(build.workspace, "z")], gamma=None)
    assert (copy.name, copy.inputs[0].name) == ("y_node", "z")
    assert {name: each.value for name, each in copy.attributes.items()} == {"alpha": 2.0}


def test_abandoning_leaves_no_reader_behind():
    build = builder_of()
    before = snapshot(build.workspace)
    x = value(build.workspace, "x")
    abandoned = build.op("Sin", x)
    assert snapshot(build.workspace) != before
    build.abandon()
    assert snapshot(build.workspace) == before
    assert build.op("Sin", x) is not abandoned


@cases(
    contrib_op=("ms.Gelu", 1, target(style="onnx"), target(style="ort"), "not a standard op"),
    function=("onnxfuse.RMSNorm", 2, target(style="ort"), target(), "ort has no functions"),
    above_the_opset=("Gelu", 1, target(opset=19), target(opset=20), "--opset holds it at 19"),
    above_the_default_opset=(
        *("RMSNormalization", 2, target(), target("onnxruntime:1.23")),
        "needs opset 23",
    ),
    op_that_one_runtime_lacks=(
        *("Det", 1, target("onnxruntime", "openvino"), target("onnxruntime")),
        "OpenVINO.* does not run Det",
    ),
    op_of_a_later_release=(
        *("Hardmax", 1, target("opencv:4.10"), target("opencv:5")),
        "OpenCV 4.10 does not run Hardmax",
    ),
)
def test_an_op_is_built_only_for_a_target_that_allows_it(case):
    op, count, refusing, allowing, reason = case
    build = builder_of(target=allowing)
    assert build.op(op, *build.graph.inputs[:count]).producer() in build.nodes
    build = builder_of(target=refusing)
    with pytest.raises(DeclinedError, match=reason):
        build.op(op, *build.graph.inputs[:count])


def test_a_kernel_is_refused_for_a_type_that_it_lacks():
    build = builder_of(dtype="double", target=target(style="ort"))
    with pytest.raises(DeclinedError, match="no Gelu kernel for"):
        build.op("ms.Gelu", value(build.workspace, "x"))


def test_a_private_op_is_built_for_any_target():
    build = builder_of(target=target("opencv"))
    assert build.op("private.Gelu", value(build.workspace, "x")).producer() in build.nodes


def test_a_node_of_the_input_may_be_copied_whatever_the_target():
    build = builder_of("y = Hardmax(x)", target=target("opencv:4.10"))
    assert build.copy(build.graph[0], [value(build.workspace, "z")]) in build.nodes
