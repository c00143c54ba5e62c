"""The worklist: which rules run where, and that it always ends."""

import pytest

from onnxfuse.engine import driver
from onnxfuse.engine.rule import ANY_OP, rule
from onnxfuse.graph.nodes import made_by
from onnxfuse.ops import DeclinedError
from tests.engine.toys import ops, snapshot, workspace_of


def renaming(old, new, role="simplification"):
    return rule(f"{old}-to-{new}", old, role=role)(lambda node, build: build.op(new, *node.inputs))


@rule("double-negation", "Neg")
def double_negation(node, _build):
    inner = made_by(node.inputs[0], "Neg")
    return inner and inner.inputs[0]


def test_a_run_says_whether_it_changed_anything():
    workspace = workspace_of("a = Neg(x) b = Neg(a) y = Relu(b)")
    assert driver.run(workspace, [double_negation]) is True
    settled = snapshot(workspace)
    assert driver.run(workspace, [double_negation]) is False
    assert (ops(workspace), snapshot(workspace)) == (["Relu"], settled)


def test_a_rule_applies_to_what_another_made():
    workspace = workspace_of("y = Sin(x)")
    driver.run(workspace, [renaming("Cos", "Tan"), renaming("Sin", "Cos")])
    assert ops(workspace) == ["Tan"]


@pytest.mark.parametrize("order", [("Cos", "Tan"), ("Tan", "Cos")])
def test_the_first_rule_that_applies_wins(order):
    workspace = workspace_of("y = Sin(x)")
    driver.run(workspace, [renaming("Sin", new) for new in order])
    assert ops(workspace) == [order[0]]


def test_a_decline_leaves_the_node_to_the_next_rule():
    @rule("declines", "Sin")
    def declines(_node, _build):
        raise DeclinedError("no")

    workspace = workspace_of("y = Sin(x)")
    driver.run(workspace, [declines, renaming("Sin", "Cos")])
    assert ops(workspace) == ["Cos"]


@pytest.mark.parametrize(
    ("root", "expected"), [("Cos", ["Cos"]), ("Tan Sin", ["Sin", "Tan"]), (ANY_OP, None)]
)
def test_a_rule_is_tried_on_its_roots_in_graph_order(root, expected):
    workspace, seen = workspace_of("a = Sin(x) b = Cos(a) y = Tan(b)"), []
    driver.run(workspace, [rule("spy", root)(lambda node, _build: seen.append(node.op_type))])
    assert seen == (expected or ["Sin", "Cos", "Tan"])


def test_cleanup_runs_only_around_a_change():
    workspace = workspace_of(
        "a = Neg(x) b = Sin(a) y = Relu(b) c = Neg(z) d = Neg(c) far = Abs(d)", outputs="y far"
    )
    driver.run(workspace, [renaming("Sin", "Neg")], cleanup=[double_negation])
    assert ops(workspace) == ["Relu", "Neg", "Neg", "Abs"]


def test_rules_reach_into_subgraphs():
    workspace = workspace_of(
        """y = If(yes) <then_branch = t () => (float[2,3] a) { a = Sin(x) },
                        else_branch = e () => (float[2,3] b) { b = Relu(x) }>""",
        constants="bool yes = {1}",
    )
    driver.run(workspace, [renaming("Sin", "Cos")])
    assert [node.op_type for node in workspace.graph.all_nodes()] == ["If", "Cos", "Relu"]


def test_a_later_sweep_finds_what_a_far_change_made_possible():
    @rule("waits", "Abs")
    def waits(node, build):
        return None if "Sin" in ops(build.workspace) else build.op("Relu", *node.inputs)

    workspace = workspace_of("y = Abs(x) far = Sin(z)", outputs="y far")
    driver.run(workspace, [waits, renaming("Sin", "Cos")])
    assert ops(workspace) == ["Relu", "Cos"]


def test_rules_that_undo_each_other_end_in_an_error_that_names_one():
    with pytest.raises(RuntimeError, match=r"'(Sin-to-Cos|Cos-to-Sin)' never reaches a fixed"):
        driver.run(workspace_of("y = Sin(x)"), [renaming("Sin", "Cos"), renaming("Cos", "Sin")])


def test_a_rule_that_applies_once_in_every_sweep_meets_the_cap():
    sweeps = []

    @rule("sweep-starts", "Abs")
    def sweep_starts(_node, _build):
        sweeps.append(False)
        assert len(sweeps) < 1000, "the sweeps have no cap"

    @rule("restless", "Sin Cos")
    def restless(node, build):
        if sweeps[-1]:
            return None
        sweeps[-1] = True
        return build.op("Cos" if node.op_type == "Sin" else "Sin", *node.inputs)

    workspace = workspace_of("y = Abs(x) far = Sin(z)", outputs="y far")
    with pytest.raises(RuntimeError, match="'restless' never reaches a fixed point"):
        driver.run(workspace, [sweep_starts, restless])
    assert len(sweeps) > 10


@pytest.mark.parametrize(
    ("role", "reasons"),
    [
        ("simplification", []),
        ("fusion", ["the rule is switched off (--disable Sin-to-Cos)"]),
    ],
)
def test_a_disabled_rule_changes_nothing_and_only_a_fusion_says_so(role, reasons):
    workspace = workspace_of("y = Sin(x)", disabled=["Sin-to-Cos"])
    driver.run(workspace, [renaming("Sin", "Cos", role)])
    assert ops(workspace) == ["Sin"]
    assert [each.reason for each in workspace.journal.declines] == reasons


def test_a_budget_limits_the_optional_rewrites_and_not_the_lowerings():
    workspace = workspace_of("a = Sin(x) b = Sin(a) y = Abs(b)")
    workspace.budget = 1
    driver.run(workspace, [renaming("Sin", "Cos"), renaming("Abs", "Relu", "lowering")])
    assert ops(workspace) == ["Cos", "Sin", "Relu"]
