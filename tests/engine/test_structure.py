"""Structural patterns."""

import pytest

from onnxfuse.engine import driver
from onnxfuse.engine.structure import (
    anything,
    constant,
    either,
    exactly,
    first_match,
    matches,
    result_of,
    structure_rule,
)
from onnxfuse.ops import DeclinedError
from tests.engine.toys import ops, value, workspace_of

A, B = anything(), anything()
GATED = result_of("Mul", A, result_of("Sigmoid", A))
CONSTANTS = "float two = {2}, float[3] row = {2, 2, 3}"


def found_in(nodes, pattern):
    return list(matches(pattern, value(workspace_of(nodes, constants=CONSTANTS), "y")))


def bindings(nodes, pattern, *parts):
    return ["".join(each[part].name for part in parts) for each in found_in(nodes, pattern)]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Add(x, z)", ["xz", "zx"]),
        ("y = Mul(x, z)", ["xz", "zx"]),
        ("y = Sub(x, z)", ["xz"]),
        ("y = Add(x, x)", ["xx"]),
        ("y = Div(x, z)", []),
    ],
)
def test_both_orders_are_tried_only_where_the_op_commutes(nodes, expected):
    assert bindings(nodes, result_of("Add Mul Sub", A, B), A, B) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("s = Sigmoid(x) y = Mul(x, s)", ["x"]),
        ("s = Sigmoid(z) y = Mul(s, z)", ["z"]),
        ("s = Sigmoid(z) y = Mul(x, s)", []),
        ("s = test.Sigmoid(x) y = Mul(x, s)", []),
    ],
)
def test_a_part_that_is_used_twice_stands_for_one_value(nodes, expected):
    assert bindings(nodes, GATED, A) == expected


def test_a_later_operand_can_send_the_search_back_into_an_earlier_one():
    pattern = result_of("Sub", result_of("Add", A, B), A)
    assert bindings("s = Add(x, z) y = Sub(s, z)", pattern, A, B) == ["zx"]


@pytest.mark.parametrize(
    ("number", "operand", "count"),
    [(None, "row", 1), (None, "z", 0), (2, "two", 1), (3, "two", 0), (2, "row", 0)],
)
def test_a_constant_may_be_any_or_one_number(number, operand, count):
    assert len(found_in(f"y = Sub(x, {operand})", result_of("Sub", A, constant(number)))) == count


def test_a_test_or_an_exact_value_picks_the_order():
    workspace = workspace_of("y = Add(x, z)")
    y, z = value(workspace, "y"), value(workspace, "z")
    for wanted in (exactly(z), anything(lambda each: each.name == "z")):
        assert [each[B].name for each in matches(result_of("Add", wanted, B), y)] == ["x"]


@pytest.mark.parametrize(
    ("nodes", "negated"), [("n = Neg(x) y = Relu(n)", True), ("y = Relu(x)", False)]
)
def test_choices_are_tried_in_order_and_the_match_tells_which_was_taken(nodes, negated):
    negation = result_of("Neg", A)
    found = found_in(nodes, result_of("Relu", either(negation, A)))[0]
    assert (found[A].name, negation in found) == ("x", negated)


def test_further_inputs_may_be_anything_but_a_stated_one_must_be_there():
    assert bindings("y = Clip(x, two)", result_of("Clip", A), A) == ["x"]
    assert found_in("y = Clip(x)", result_of("Clip", A, B)) == []
    assert found_in('y = Clip(x, "", two)', result_of("Clip", A, B)) == []


def test_only_the_first_output_is_the_result_of_an_op():
    workspace = workspace_of("y, other = Dropout(x)")
    pattern = result_of("Dropout", A)
    assert first_match(pattern, value(workspace, "y"))[A].name == "x"
    assert first_match(pattern, value(workspace, "other")) is None
    assert first_match(pattern, None) is None


def test_a_match_lists_its_own_nodes_and_not_the_producers_of_its_leaves():
    (found,) = found_in("r = Relu(x) s = Sigmoid(r) y = Mul(r, s)", GATED)
    assert [node.op_type for node in found.nodes] == ["Mul", "Sigmoid"]
    assert found.node(A).op_type == "Relu"


def test_a_rule_goes_on_to_the_other_order_after_a_decline():
    @structure_rule("toy", result_of("Add", A, B))
    def toy(found, build):
        """Subtracts from z.

        Only the first line is the summary.
        """
        difference = build.op("Sub", found[A], found[B])
        if found[A].name != "z":
            raise DeclinedError("the wrong way round")
        return difference

    workspace = workspace_of("y = Add(x, z)")
    driver.run(workspace, [toy])
    assert (ops(workspace), [each.name for each in workspace.graph[0].inputs]) == (["Sub"], [*"zx"])
    assert (toy.roots, toy.summary) == ({"Add"}, "Subtracts from z.")
