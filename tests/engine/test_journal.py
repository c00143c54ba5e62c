"""What the journal counts, and how it ties new nodes to those of the user's model."""

import pytest

from onnxfuse.engine import driver
from onnxfuse.engine.journal import Origin
from onnxfuse.engine.rule import rule
from onnxfuse.engine.structure import anything, result_of, structure_rule
from onnxfuse.ops import DeclinedError
from tests.engine.toys import ops, workspace_of

X = anything()


def joining(name, outer, inner, new):
    @structure_rule(name, result_of(outer, result_of(inner, X)), "fusion")
    def join(found, build):
        build.claim(*found.nodes)
        return build.op(new, found[X])

    return join


def declining(name, op, role):
    @rule(name, op, role=role)
    def decline(_node, _build):
        raise DeclinedError("it has no kernel")

    return decline


def declines(workspace):
    return [(each.rule, each.node) for each in workspace.journal.declines]


def fused():
    workspace = workspace_of("a = Sin(x) b = Cos(a) y = Abs(b)")
    driver.run(workspace, [joining("short", "Cos", "Sin", "private.Gelu")])
    return workspace


@pytest.mark.parametrize(
    ("role", "fusions", "simplifications", "optional"),
    [
        ("simplification", 0, 2, 2),
        ("fusion", 2, 0, 2),
        ("skipping", 2, 0, 2),
        ("lowering", 0, 0, 0),
    ],
)
def test_a_rewrite_is_counted_by_its_role(role, fusions, simplifications, optional):
    workspace = workspace_of("a = Sin(x) y = Sin(a)")
    toy = rule("toy", "Sin", role=role)(lambda node, build: build.op("Cos", *node.inputs))
    driver.run(workspace, [toy])
    journal = workspace.journal
    assert (journal.fusions["toy"], journal.simplifications["toy"]) == (fusions, simplifications)
    assert journal.optional == [("toy", "a_node"), ("toy", "y_node")][:optional]


@pytest.mark.parametrize(
    ("role", "listed"), [("simplification", 0), ("fusion", 1), ("skipping", 1), ("lowering", 1)]
)
def test_a_decline_is_listed_once_unless_it_is_a_simplification(role, listed):
    workspace = workspace_of("y = Sin(x)")
    for _ in range(2):
        driver.run(workspace, [declining("toy", "Sin", role)])
    assert declines(workspace) == [("toy", "y_node")] * listed


def test_a_decline_is_dropped_once_its_node_is_fused():
    workspace = workspace_of("a = Sin(x) y = Cos(a)")
    driver.run(workspace, [declining("other", "Sin", "fusion")])
    assert declines(workspace) == [("other", "a_node")]
    driver.run(workspace, [joining("short", "Cos", "Sin", "Tan")])
    assert declines(workspace) == []


def test_a_decline_is_dropped_once_its_rule_no_longer_matches():
    workspace = workspace_of("y = Sin(x)")
    driver.run(workspace, [declining("toy", "Sin", "fusion")])
    driver.run(workspace, [rule("toy", "Sin", role="fusion")(lambda _node, _build: None)])
    assert declines(workspace) == []


def test_a_fused_node_names_the_nodes_that_it_stands_for():
    assert fused().graph[0].doc_string == "onnxfuse short: a_node, b_node"


def test_a_longer_fusion_takes_the_place_of_the_one_that_it_swallows():
    workspace = fused()
    driver.run(workspace, [joining("long", "Abs", "private.Gelu", "Tan")])
    assert +workspace.journal.fusions == {"long": 1}
    assert workspace.graph[0].doc_string == "onnxfuse long: a_node, b_node, y_node"


def test_a_lowering_hands_the_origin_to_its_main_node():
    @rule("lower", "private.Gelu", role="lowering")
    def lower(node, build):
        return build.swap(build.op("Tan", build.swap(node.inputs[0])))

    workspace = fused()
    driver.run(workspace, [lower])
    assert ops(workspace) == ["Transpose", "Tan", "Transpose", "Abs"]
    assert [node.op_type for node in workspace.graph if node.doc_string] == ["Tan"]
    assert workspace.journal.fusions == {"short": 1}


def test_a_fusion_that_cannot_be_lowered_is_declined_under_its_own_name():
    workspace = fused()
    driver.run(workspace, [declining("lower", "private.Gelu", "lowering")])
    assert declines(workspace) == [("short", "b_node")]
    assert workspace.journal.fusions["short"] == 0


def test_a_long_origin_is_cut_short():
    text = str(Origin("toy", tuple(f"n{index}" for index in range(1000))))
    assert text.startswith("onnxfuse toy: n0, n1, ")
    assert text.endswith(", ...") and len(text) < 500
