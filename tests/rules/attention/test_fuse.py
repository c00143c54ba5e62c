import numpy as np
import pytest

from tests.support.blocks import LOWEST, cases, every_target, scores_of, self_attention
from tests.support.check import check
from tests.support.graphs import Graph

KERNELS = {"fused": "ms.FusedAttention", "ort": "ms.MultiHeadAttention", "onnx": "Attention"}


def fused(target="fused"):
    return {KERNELS[target]: 1, "Softmax": 0}


def operands(g):
    return g.input("B", 2, "S", 4), g.input("B", 2, "L", 4), g.input("B", 2, "L", 4)


def swapped(g, key):
    return g.transpose(key, 0, 1, 3, 2)


@every_target
def test_a_whole_block(target):
    g = Graph(14)
    y = self_attention(g, g.input("B", "S", 8))
    check(g, y, "attention", fused(target), target=target)


@every_target
@cases(
    absent=lambda g, q, k: q @ k,
    div=lambda g, q, k: q @ k / 2.0,
    on_the_query=lambda g, q, k: (0.5 * q) @ k,
    split=lambda g, q, k: (q * 0.7) @ (k / 1.4),
    negative=lambda g, q, k: q @ k * -0.5,
    zero=lambda g, q, k: q @ k * 0.0,
    computed=lambda g, q, k: q @ k / g.Sqrt(g.cast(g.size(q, 2))),
    input=lambda g, q, k: q @ k * g.input(1),
    below_float32=lambda g, q, k: (q * 1e-30) @ (k * 1e-30),
    less_the_maximum=lambda g, q, k: q @ k - g.reduce("Max", q @ k, -1),
)
def test_scales(case, target):
    g = Graph()
    query, key, value = operands(g)
    y = g.Softmax(case(g, query, swapped(g, key))) @ value
    check(g, y, "attention", fused(target), target=target)


@every_target
@cases(
    matrices=(("S", 4), (4, "L"), ("L", 4)),
    one_head=(("B", "S", 4), ("B", 4, "L"), ("B", "L", 4)),
    rank_five=(("B", 3, 2, "S", 4), ("B", 3, 2, 4, "L"), ("B", 3, 2, "L", 4)),
    wider_values=(("B", 2, "S", 4), ("B", 2, 4, "L"), ("B", 2, "L", 6)),
    dynamic_heads=(("B", "N", "S", 4), ("B", "N", 4, "S"), ("B", "N", "S", 4)),
    dynamic_head_size=(("B", 2, "S", "D"), ("B", 2, "D", "S"), ("B", 2, "S", "D")),
    keys_for_the_whole_batch=(("B", 2, "S", 4), (1, 2, 4, "L"), (1, 2, "L", 4)),
    one_query_for_the_batch=((1, 2, 3, 4), ("B", 2, 4, "L"), ("B", 2, "L", 4)),
    keys_of_lower_rank=(("B", 2, "S", 4), (4, "L"), ("L", 4)),
    values_widen_the_batch=(("S", 4), (4, "L"), ("B", 2, "L", 4)),
    shared_key_but_own_values=(("B", 2, "S", 4), ("B", 1, 4, "L"), ("B", 2, "L", 4)),
)
def test_shapes(case, target):
    g = Graph()
    query, key, value = (g.input(*shape) for shape in case)
    check(g, g.Softmax(query @ key) @ value, "attention", fused(target), target=target)


# onnxruntime's kernel for the standard Attention refuses these, so the targets must not use it.
@pytest.mark.parametrize(("target", "opset"), [("ort", None), ("fused", 22)])
@cases(
    batch={"B": 0, "S": 2, "L": 3}, queries={"B": 2, "S": 0, "L": 3}, keys={"B": 2, "S": 3, "L": 0}
)
def test_empty_operands(case, target, opset):
    g = Graph()
    query, key, value = operands(g)
    y = g.Softmax(scores_of(g, query, key)) @ value
    sizes = [{"B": 1, "S": 2, "L": 3}, case]
    check(g, y, "attention", fused(target), sizes=sizes, target=target, opset=opset)


@every_target
@cases(
    scores=lambda g, s, v: g.Softmax(s + s) @ v, weights=lambda g, s, v: g.Softmax(s) @ g.Softmax(s)
)
def test_a_value_in_two_roles(case, target):
    g = Graph()
    x = g.input("B", 2, "S", 4)
    _, report = check(g, case(g, scores_of(g, x, x), x), None, target=target)
    assert report.after.ops.get("MatMul", 0) <= 2


@every_target
def test_float16_with_a_wide_softmax(target):
    g = Graph(dtype=np.float16)
    query, key, value = operands(g)
    weights = g.cast(g.Softmax(g.cast(scores_of(g, query, key), np.float32)))
    check(g, weights @ value, "attention", fused(target), target=target)


@pytest.mark.parametrize("target", ["fused", "ort"])
def test_float64_is_declined(target):
    g = Graph(dtype=np.float64)
    y = self_attention(g, g.input("B", "S", 8))
    check(g, y, "attention", declined="kernel for float64", target=target)


@cases(over_queries=(17, {"axis": 2}), flattened=(11, {"axis": 2}), old_default=(11, {}))
def test_another_axis_is_declined(case):
    (opset, settings), g = case, Graph(case[0])
    query, key, value = operands(g)
    y = g.Softmax(scores_of(g, query, key), **settings) @ value
    check(g, y, "attention", declined="last axis", opset=opset)


def test_probabilities_that_are_read_twice_are_declined():
    g = Graph()
    query, key, value = operands(g)
    weights = g.Softmax(scores_of(g, query, key))
    check(g, [weights @ value, g.Sin(weights)], "attention", declined="read twice")
    check(g, [weights @ value, weights], "attention", declined="graph output")


@cases(
    scale_of_higher_rank=lambda g, s, v: g.Softmax(s * np.full((1,) * 5, 0.5)) @ v,
    soft_cap=lambda g, s, v: g.Softmax(g.Tanh(s)) @ v,
    log_softmax=lambda g, s, v: g.LogSoftmax(s) @ v,
    clamp=lambda g, s, v: g.Softmax(g.Max(s, -0.5)) @ v,
    subtracted_from=lambda g, s, v: g.Softmax(g.input("L") - s) @ v,
    divisor=lambda g, s, v: g.Softmax(0.01 / s) @ v,
    factor_for_each_score=lambda g, s, v: g.Softmax(s * g.input("S", "L")) @ v,
    weights_on_the_right=lambda g, s, v: g.input(3, "S") @ g.Softmax(s),
    guard_with_ones=lambda g, s, v: (
        g.Where(g.IsNaN(p := g.Softmax(s + g.input("S", 1) * LOWEST * 9.0)), 1.0, p) @ v
    ),
)
def test_near_misses(case):
    g = Graph()
    query, key, value = operands(g)
    y = case(g, scores_of(g, query, key), value)
    _, report = check(g, y, "attention")
    has_softmax = any(node.op_type == "Softmax" for node in g.nodes)
    assert any(each.rule == "attention" for each in report.declines) == has_softmax


@cases(
    dense_layers=(lambda g, x: g.Softmax(x @ g.weight(4, 4)) @ g.weight(4, 4), "dense layers"),
    gemm=(lambda g, x: g.Softmax(g.Gemm(x, x, transB=1)) @ x, "come from Gemm"),
    squared=(lambda g, x: g.Softmax(x @ g.Transpose(x)) ** 2.0 @ x, "go through Pow"),
    capped=(lambda g, x: g.Softmax(g.Tanh(x @ g.Transpose(x))) @ x, "Tanh 'tanh"),
)
def test_a_softmax_between_two_products_says_why_it_stays(case):
    g = Graph()
    check(g, case[0](g, g.input("S", 4)), "attention", declined=case[1])


def test_a_classifiers_softmax_is_no_decline():
    g = Graph()
    _, report = check(g, g.Softmax(g.input("B", 4) @ g.weight(4, 3)), "attention")
    assert report.declines == []


@every_target
@cases(
    summed_bias=lambda g, s, v: g.Softmax(g.Sum(s, g.input("S", "L"))) @ v,
    factor_for_each_key=lambda g, s, v: g.Softmax(s * g.input("L")) @ v,
    factor_for_each_head=lambda g, s, v: g.Softmax(g.weight(2, 1, 1) * (s + g.input("L"))) @ v,
    channels_first=lambda g, s, v: swapped(g, v) @ swapped(g, g.Softmax(s)),
)
def test_other_spellings(case, target):
    g = Graph()
    query, key, value = operands(g)
    check(g, case(g, scores_of(g, query, key), value), "attention", fused(target), target=target)


@every_target
@cases(plain={}, causal={"is_causal": 1}, capped={"softcap": 1.0})
def test_a_standard_attention_node_keeps_its_meaning(case, target):
    g = Graph(23)
    mask = g.cast(g.mask("B", 1, "S", "L"), bool)
    check(g, g.Attention(*operands(g), mask, **case), None, {"Softmax": 0}, target=target)


def test_the_fused_function_serves_blocks_of_different_shapes():
    g = Graph()
    outputs = []
    for heads, size, mask in (
        (2, 4, None),
        (4, 2, None),
        (2, 4, ("S", "S")),
        (2, 4, ("B", 1, 1, "S")),
    ):
        query, key, value = (g.input("B", heads, "S", size) for _ in range(3))
        scores = query @ swapped(g, key) * (1 / len(g.nodes))
        outputs.append(g.Softmax(scores + g.input(*mask) if mask else scores) @ value)
    check(g, outputs, "attention", {"ms.FusedAttention": 4})
