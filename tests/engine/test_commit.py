"""A rewrite goes into the graph whole, or leaves no trace."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxfuse.engine import driver
from onnxfuse.engine.rule import first_that_fits, rule
from onnxfuse.ops import DeclinedError
from tests.engine.toys import builder_of, ops, snapshot, value, workspace_of
from tests.support.blocks import cases

PAIR = "a = Sin(x) y = Cos(a)"


def fusing(make=lambda build, x: build.op("Tan", x)):
    """A fusion of Cos and the node before it, which becomes what `make` builds."""

    @rule("pair", "Cos", role="fusion")
    def pair(node, build):
        inner = node.inputs[0].producer()
        build.claim(inner, node)
        return make(build, inner.inputs[0])

    return pair


def half_built(build, x):
    return build.op("Mul", build.op("Tan", x), build.like(7, x))


def declines_late(build, x):
    half_built(build, x)
    raise DeclinedError("it changed its mind")


def test_a_replacement_keeps_the_name_and_the_readers_of_the_result():
    workspace = workspace_of("a = Sin(x) b = Cos(a) y = Relu(b)")
    driver.run(workspace, [fusing()])
    tan, relu = workspace.graph
    assert (tan.op_type, tan.inputs[0].name, tan.outputs[0].name) == ("Tan", "x", "b")
    assert relu.inputs[0] is tan.outputs[0]


def test_an_output_that_becomes_an_input_keeps_its_name():
    workspace = workspace_of(PAIR)
    driver.run(workspace, [fusing(lambda _build, x: x)])
    assert ops(workspace) == ["Identity"]
    assert [each.name for each in (*workspace.graph.inputs, *workspace.graph.outputs)] == [*"xzy"]


def test_a_weight_goes_with_its_last_reader():
    workspace = workspace_of("a = Mul(x, two) y = Cos(a)", constants="float two = {2}")
    driver.run(workspace, [fusing()])
    assert (ops(workspace), list(workspace.graph.initializers)) == (["Tan"], [])


@cases(
    by_the_rule=(PAIR, "y", declines_late, "it changed its mind"),
    by_the_target=(
        *(PAIR, "y", lambda build, x: build.op("ms.Gelu", half_built(build, x))),
        "Gelu is not a standard op",
    ),
    another_type=(
        *(PAIR, "y", lambda build, x: build.cast(x, ir.DataType.DOUBLE)),
        "the type of 'y' would change",
    ),
    another_rank=(
        *(PAIR, "y", lambda build, x: build.op("Add", x, build.like(np.ones((4, 1, 1)), x))),
        "an operand broadcasts 'y' to a larger shape",
    ),
    interior_output=(PAIR, "y a", half_built, "'a' is a graph output"),
    interior_reader=(
        *(f"{PAIR} other = Abs(a)", "y other", half_built),
        "'a' has another consumer, Abs 'other_node'",
    ),
    unknown_attribute=(
        *("a = Sin <novel = 1> (x) y = Cos(a)", "y", half_built),
        "Sin 'a_node' is not understood: it uses novel",
    ),
)
def test_a_declined_rewrite_leaves_only_its_reason(case):
    nodes, outputs, make, reason = case
    workspace = workspace_of(nodes, outputs=outputs)
    before, journal = snapshot(workspace), workspace.journal
    assert not driver.run(workspace, [fusing(make)])
    assert snapshot(workspace) == before
    assert [(d.rule, d.node, d.reason) for d in journal.declines] == [("pair", "y_node", reason)]
    assert (journal.fusions, journal.optional) == ({}, [])


def test_a_rule_that_builds_and_then_finds_no_match_leaves_nothing():
    workspace = workspace_of(PAIR)
    before = snapshot(workspace)
    assert not driver.run(workspace, [fusing(lambda build, x: half_built(build, x) and None)])
    assert (snapshot(workspace), workspace.journal.declines) == (before, [])


def test_a_rule_that_crashes_is_rolled_back_and_not_taken_for_a_decline():
    workspace = workspace_of(PAIR)
    before = snapshot(workspace)
    with pytest.raises(IndexError):
        driver.run(workspace, [fusing(lambda build, x: [build.op("Tan", x)][1])])
    assert snapshot(workspace) == before


def test_an_edit_raises_its_decline():
    workspace = workspace_of("y = Relu(x)")
    with pytest.raises(DeclinedError, match="changed its mind"):
        driver.edit(workspace.graph[0], lambda n, build: declines_late(build, *n.inputs), workspace)


def test_a_reader_of_an_interior_shape_does_not_block_a_fusion():
    workspace = workspace_of(f"{PAIR} s = Shape(a) other = Reshape(z, s)", outputs="y other")
    driver.run(workspace, [fusing()])
    assert ops(workspace) == ["Tan", "Reshape"]
    assert workspace.graph[1].inputs[1].const_value.numpy().tolist() == [2, 3]


def test_a_fusion_does_not_reach_out_of_its_subgraph():
    workspace = workspace_of(
        """a = Sin(x)
        y = If(yes) <then_branch = t () => (float[2,3] b) { b = Cos(a) },
                     else_branch = e () => (float[2,3] c) { c = Relu(x) }>""",
        constants="bool yes = {1}",
    )
    assert not driver.run(workspace, [fusing()])
    assert "outside this subgraph" in workspace.journal.declines[0].reason


def test_each_candidate_starts_from_a_clean_builder():
    build = builder_of()
    x = value(build.workspace, "x")
    makers = [declines_late, lambda build, x: build.op("Abs", x)]
    result = first_that_fits(makers, lambda make, build: make(build, x), build)
    assert build.nodes == [result.producer()]


def test_a_decline_is_raised_when_no_later_candidate_fits():
    build = builder_of()
    x = value(build.workspace, "x")
    with pytest.raises(DeclinedError, match="changed its mind"):
        first_that_fits([declines_late, lambda *_: None], lambda make, b: make(b, x), build)
