"""Formulas as polynomials, and finding one in a graph however it is spelled."""

import pytest

from onnxfuse.engine import driver
from onnxfuse.engine.formula import CancellationError, call, number, variable
from onnxfuse.engine.matching import find, formula_rule
from tests.engine.toys import ops, workspace_of
from tests.support.blocks import cases

X, Z, GAIN = variable("x"), variable("z"), number("gain")
TANH = call("tanh", X)
GATE = 0.5 * X * (1 + TANH)


def matches_of(formula, nodes, dtype="float", half=0.5, *, anchor=TANH, scalars=False):
    numbers = {"half": half, "one": 1, "two": 2}
    constants = ", ".join(f"{dtype} {name} = {{{each}}}" for name, each in numbers.items())
    workspace = workspace_of(nodes, constants=constants, dtype=dtype)
    start = next(node for node in workspace.graph if node.op_type == "Tanh")
    return list(find(anchor, [formula], start, workspace.facts, scalars=scalars))


def test_equal_mathematics_gives_equal_formulas():
    assert (X + Z) ** 2 == Z * Z + 2 * Z * X + X**2
    assert (X + Z) - Z == X
    assert X / 2 == 0.5 * X
    assert call("tanh", X + Z) == call("tanh", Z + X)
    assert X - Z != Z - X
    assert 2 * X != X


@cases(by_itself=lambda: X / X, by_a_sum=lambda: X / (Z + 1))
def test_a_quotient_with_no_polynomial_is_refused(case):
    with pytest.raises(CancellationError):
        case()


USUAL = "t = Tanh(x) a = Add(t, one) b = Mul(x, a) y = Mul(b, half)"


@cases(
    usual=USUAL,
    swapped="t = Tanh(x) a = Add(one, t) b = Mul(a, x) y = Mul(half, b)",
    regrouped="t = Tanh(x) a = Add(t, one) b = Mul(x, half) y = Mul(a, b)",
    divided="t = Tanh(x) a = Add(t, one) b = Mul(x, a) y = Div(b, two)",
    multiplied_out="t = Tanh(x) h = Mul(x, half) b = Mul(h, t) y = Add(h, b)",
    negated_twice="t = Tanh(x) n = Neg(t) a = Sub(one, n) b = Mul(x, a) y = Mul(b, half)",
)
def test_every_spelling_matches_with_all_its_nodes(case):
    (match,) = matches_of(GATE, case)
    assert (match[X].name, match.result.name) == ("x", "y")
    assert len(set(match.nodes)) == case.count("=")


@cases(
    another_constant=USUAL.replace("half", "two"),
    another_sign=USUAL.replace("Add", "Sub"),
    another_operand=USUAL.replace("Mul(x", "Mul(z"),
    a_further_term="t = Tanh(x) a = Sum(t, one, z) b = Mul(x, a) y = Mul(b, half)",
    an_op_in_between="t = Tanh(x) r = Relu(t) a = Add(r, one) b = Mul(x, a) y = Mul(b, half)",
    # x·x/x is NaN where x is 0.
    cancelling=USUAL.replace("b = Mul(x, a)", "s = Mul(x, x) q = Div(s, x) b = Mul(q, a)"),
)
def test_other_mathematics_does_not_match(case):
    assert matches_of(GATE, case) == []


@pytest.mark.parametrize(
    ("dtype", "half", "count"),
    [("float", 0.5000005, 1), ("float", 0.50005, 0), ("double", 0.5000005, 0), ("double", 0.5, 1)],
)
def test_a_constant_may_be_off_by_the_rounding_of_its_type(dtype, half, count):
    assert len(matches_of(GATE, USUAL, dtype, half)) == count


def test_a_number_takes_the_whole_coefficient():
    anchor = call("tanh", GAIN * X)
    nodes = "a = Div(x, two) b = Mul(half, a) t = Tanh(b) y = Mul(t, x)"
    (match,) = matches_of(X * anchor, nodes, anchor=anchor)
    assert (match[X].name, match.number(GAIN)) == ("x", 0.25)


def test_a_variable_may_stand_for_arithmetic():
    (match,) = matches_of(X * TANH, "s = Add(x, z) t = Tanh(s) y = Mul(s, t)")
    assert match[X].name == "s"
    assert {node.op_type for node in match.nodes} == {"Tanh", "Mul"}


@pytest.mark.parametrize(("scalars", "expected"), [(False, []), (True, ["two"])])
def test_a_variable_is_a_single_number_only_on_request(scalars, expected):
    found = matches_of(TANH + Z, "t = Tanh(x) y = Add(t, two)", scalars=scalars)
    assert [match[Z].name for match in found] == expected


@formula_rule("toy", (TANH, [X * TANH, X * TANH + Z]))
def toy(match, build):
    return build.op("Sin" if match.get(Z) else "Cos", match[X])


@pytest.mark.parametrize(
    ("outputs", "left", "fusions"),
    [("y", ["Sin"], 1), ("y p", ["Cos", "Add"], 1), ("y t", ["Tanh", "Mul", "Add"], 0)],
)
def test_a_rule_takes_the_longest_formula_whose_interior_is_not_needed(outputs, left, fusions):
    workspace = workspace_of("t = Tanh(x) p = Mul(x, t) y = Add(p, z)", outputs=outputs)
    driver.run(workspace, [toy])
    assert (ops(workspace), workspace.journal.fusions["toy"]) == (left, fusions)
