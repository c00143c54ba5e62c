import cProfile
import pstats

import pytest

import onnxfuse
from tests.support.blocks import cases, dense, encoder_layer, every_target, gelu, layer_norm
from tests.support.check import check
from tests.support.graphs import END, Graph


def product_sources(model):
    """The ops that make the left operands of the model's products."""
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    return {makers.get(node.input[0]) for node in model.graph.node if "MatMul" in node.op_type}


selections = cases(
    first=lambda g, x: g.Gather(x, 0, axis=1),
    last=lambda g, x: g.Gather(x, -1, axis=-2),
    repeated=lambda g, x: g.Gather(x, [-1, 0, -1], axis=1),
    last_two=lambda g, x: g.slice(x, 1, -2, END),
    every_other=lambda g, x: g.slice(x, 1, 0, END, 2),
    first_sequence=lambda g, x: g.Gather(x, 0, axis=0),
)


@selections
def test_a_selection_moves_before_position_wise_work(case):
    g = Graph()
    y = case(g, layer_norm(g, gelu(g, dense(g, g.input("B", "S", 8)))))
    model, _ = check(g, y, "unread-rows", {"Erf": 0})
    assert product_sources(model) <= {"Gather", "Slice"}


@every_target
@selections
def test_a_selection_moves_into_attention(case, target):
    g = Graph()
    bias = g.input("B", 1, "S", "S")
    y = case(g, encoder_layer(g, g.input("B", "S", 8), lambda scores: scores + bias))
    check(g, y, "unread-rows", {"Softmax": 0}, target=target)


@every_target
def test_a_selection_may_be_empty(target):
    g = Graph()
    y = g.slice(encoder_layer(g, g.input("B", "S", 8)), 1, 1, END)
    check(g, y, None, {"Softmax": 0}, target=target)


@pytest.mark.parametrize("opset", [11, 17])
@cases(
    softmax=lambda g, x: g.Softmax(x, axis=1),
    running_sum=lambda g, x: g.CumSum(x, 1),
    centred=lambda g, x: x - g.mean(x, 1),
    mixing=lambda g, x: g.weight(8, 8) @ x,
    with_itself=lambda g, x: x @ x,
    regrouped=lambda g, x: g.reshape(x, 0, 16, 4),
    reversed=lambda g, x: g.slice(x, 1, -1, -END, -1) + x,
    shifted=lambda g, x: g.pad(x, [0, 1, 0, 0, 0, 0]),
    convolved=lambda g, x: g.Conv(x, g.weight(8, 8, 1)),
    quantized_by_range=lambda g, x: g.cast(g.DynamicQuantizeLinear(x, outputs=3)[0]),
)
def test_work_across_positions_stops_a_selection(case, opset):
    g = Graph(opset)
    y = g.Gather(case(g, g.input("B", 8, 8) @ g.weight(8, 8)), 1, axis=1)
    model, _ = check(g, y, None)
    assert None in product_sources(model)


def test_an_operand_that_may_be_stretched_is_read_whole():
    g = Graph()
    y = g.Gather(dense(g, g.input("B", "S", 8)) + dense(g, g.input("B", "T", 8)), 2, axis=1)
    sizes = [{"B": 2, "S": 3, "T": 1}, {"B": 1, "S": 1, "T": 4}, {"B": 2, "S": 3, "T": 3}]
    check(g, y, "unread-rows", sizes=sizes)


@cases(
    output=lambda g, x: x,
    other_rows=lambda g, x: g.Gather(x, -1, axis=1),
    other_axis=lambda g, x: g.Gather(x, 0, axis=0),
)
def test_another_reader_keeps_the_rows(case):
    g = Graph()
    x = dense(g, g.input("B", "S", 8))
    check(g, [g.Gather(x, 0, axis=1), case(g, x)], "unread-rows")


@every_target
def test_causal_attention_keeps_its_row_numbers(target):
    g = Graph(23)
    operands = (dense(g, g.input("B", 2, "S", 8)) for _ in range(3))
    y = g.Gather(g.Attention(*operands, is_causal=1), -1, axis=2)
    check(g, y, "unread-rows", target=target)


@cases(window={"left_window_size": 2}, none_behind={"left_window_size": 0}, cap={"softcap": 2.0})
def test_attention_with_an_attribute_that_no_rule_handles_keeps_its_rows(case):
    g = Graph(25)
    operands = (dense(g, g.input("B", 2, "S", 8)) for _ in range(3))
    check(g, g.Gather(g.Attention(*operands, **case), -1, axis=2), "unread-rows")


def test_a_selection_of_a_selection():
    g = Graph()
    picked = g.Gather(dense(g, g.input("B", 6, 8)), [4, 0, 2], axis=1)
    check(g, g.Gather(dense(g, picked), [2, 1], axis=1), "unread-rows", {})


def test_a_rewrite_may_reuse_the_nodes_of_a_later_one():
    g = Graph()
    x, weight = g.input("B", 6, 8), g.weight(8, 8)
    first = g.Gather(x @ weight, [4, 0, 2], axis=1)
    second = g.Gather(g.Gather(x, [4, 0, 2], axis=1) @ weight, 1, axis=1)
    check(g, [first, g.Neg(second)], "unread-rows", {})


def calls_for(heads, trunk, row):
    g = Graph()
    x = trunk(g, g.input("B", 1000, 2))
    outputs = [g.Gather(x @ g.weight(2, 2), row(head), axis=1) for head in range(heads)]
    model = g.model(*outputs)
    with cProfile.Profile() as profile:
        result, report = onnxfuse.optimize(model, verify=False)
    assert "unread-rows" in report.fusions
    assert product_sources(result) <= {"Gather", "Tanh"}
    return pstats.Stats(profile).total_calls


@cases(
    own_rows=(lambda g, x: x, lambda head: head),
    one_row_of_a_trunk=(lambda g, x: g.Tanh(x @ g.weight(2, 2)), lambda head: 0),
)
def test_work_grows_linearly_with_the_heads(case):
    calls_for(2, *case)
    assert calls_for(400, *case) < 10.5 * calls_for(40, *case)
