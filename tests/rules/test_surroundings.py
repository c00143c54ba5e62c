"""What every rule must do about subgraphs, other readers, opaque ops and quantized groups."""

import numpy as np
import pytest
from onnx import helper

import onnxfuse
from tests.support.blocks import (
    cases,
    dense,
    every_target,
    gelu,
    layer_norm,
    rms_norm,
    self_attention,
)
from tests.support.check import check
from tests.support.graphs import Graph, Value

SHAPE = ("B", "S", 8)
# For each rule: a block, and an op inside it that the fusion removes.
BLOCKS = {
    "layernorm": (layer_norm, "Sqrt"),
    "rmsnorm": (rms_norm, "Sqrt"),
    "gelu": (gelu, "Erf"),
    "attention": (self_attention, "Softmax"),
    "gemm-bias": (dense, "MatMul"),
}

every_rule = pytest.mark.parametrize("rule", BLOCKS)


def has_many_rows(g, x):
    return g.Greater(g.size(x, 0), 1)


def with_interior(rule):
    (block, op), g = BLOCKS[rule], Graph()
    y = block(g, g.input(*SHAPE))
    return g, y, next(Value(g, node.output[0]) for node in g.nodes if node.op_type == op)


@every_rule
@cases(
    branch=lambda g, x, block: g.branch(has_many_rows(g, x), lambda: block(g, x), lambda: x),
    loop=lambda g, x, block: g.loop(2, x, SHAPE, lambda state: block(g, state)),
    scan=lambda g, x, block: g.scan(g.unsqueeze(x, 0), SHAPE, lambda each: block(g, each)),
    nested=lambda g, x, block: g.loop(
        2, x, SHAPE, lambda y: g.branch(has_many_rows(g, y), lambda: y, lambda: block(g, y))
    ),
    after_a_loop=lambda g, x, block: block(g, g.loop(2, x, SHAPE, g.Sin)),
    after_a_scan=lambda g, x, block: block(g, g.scan(x, SHAPE[1:], g.Sin)),
)
def test_rules_reach_into_and_past_subgraphs(case, rule):
    (block, op), g = BLOCKS[rule], Graph(13)
    check(g, case(g, g.input(*SHAPE), block), rule, {op: 0})


def test_a_chain_that_crosses_into_a_subgraph_is_declined():
    g = Graph()
    x = g.input(*SHAPE)
    product = x @ g.weight(8, 8)
    y = g.branch(has_many_rows(g, x), lambda: product + g.weight(8), lambda: x)
    check(g, y, "gemm-bias", declined="outside this subgraph")


def test_a_state_may_outgrow_its_first_shape():
    g = Graph()
    y = g.loop(3, g.input(1, 4), ("N", 4), lambda x: g.Concat(x, x * g.cast(g.size(x, 0)), axis=0))
    check(g, [y, g.Shape(y)], None, {"Loop": 1})


@every_rule
def test_an_interior_output_is_declined(rule):
    g, y, interior = with_interior(rule)
    _, report = check(g, [y, interior], None, declined="is a graph output")
    assert rule not in report.fusions


@every_rule
@cases(
    plain=lambda g, x: g.Sin(x),
    opaque=lambda g, x: g.op("opaque.Sin", x),
    in_a_branch=lambda g, x: g.branch(g.input(dtype=bool), lambda: g.Sin(x), lambda: g.Cos(x)),
)
def test_another_consumer_is_declined(case, rule):
    g, y, interior = with_interior(rule)
    check(g, [y, case(g, interior)], rule, declined="another consumer")


def test_a_gradient_op_is_named():
    g = Graph()
    x = dense(g, g.input("B", 8))
    gradient = g.op("ms.GeluGrad", g.input("B", 8), x)
    outputs = [g.Relu(x), gradient]
    # onnxruntime has no training kernels, so a Mul stands in while the model gets its types.
    g.nodes[-2].domain, g.nodes[-2].op_type = "", "Mul"
    model = g.model(*outputs)
    model.graph.node[-2].domain, model.graph.node[-2].op_type = "com.microsoft", "GeluGrad"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    _, report = onnxfuse.optimize(model, verify=False)
    assert any("needs the pre-activation" in each.reason for each in report.declines)


@every_rule
def test_a_reader_of_the_shape_is_no_obstacle(rule):
    g, y, interior = with_interior(rule)
    check(g, [y, g.Shape(interior)], rule, {BLOCKS[rule][1]: 0})


@every_rule
def test_a_rule_can_be_switched_off(rule):
    g, y, _ = with_interior(rule)
    check(g, y, rule, declined=f"--disable {rule}", disable=[rule])


def test_a_chain_that_is_not_there_is_not_recorded():
    g = Graph()
    _, report = check(g, g.Softmax(g.Erf(g.Sqrt(g.Exp(g.input("B", 8))))), None)
    assert report.declines == []


@every_target
def test_the_graph_around_an_opaque_op_is_optimized(target):
    g = Graph()
    y = gelu(g, g.op("opaque.Sin", layer_norm(g, g.input(*SHAPE))))
    check(g, y, "layernorm", {"opaque.Sin": 1, "ReduceMean": 0, "Erf": 0}, target=target)


def test_an_opaque_op_is_not_taken_for_its_namesake():
    g = Graph()
    x = g.op("opaque.Identity", g.input("B", 8))
    check(
        g,
        x * (g.op("opaque.Erf", x * 0.5**0.5) + 1.0) * 0.5,
        None,
        {"opaque.Identity": 1, "opaque.Erf": 1},
    )


def test_local_functions_are_inlined_and_fused():
    g, inner = Graph(), Graph()
    x = inner.input("B", 8)
    y = gelu(inner, x)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in inner.initializers]
    opsets = [helper.make_opsetid("", g.opset)]
    nodes = constants + inner.nodes
    g.functions.append(helper.make_function("own", "Act", [x.name], [y.name], nodes, opsets))
    check(
        g, g.op("own.Act", g.op("own.Act", g.input("B", 8))), "gelu", {"ms.Gelu": 2, "own.Act": 0}
    )


def requantized(g, x):
    return g.DequantizeLinear(g.QuantizeLinear(x, 0.05, np.uint8(128)), 0.05, np.uint8(128))


def quantized_weight(g, *shape):
    return g.DequantizeLinear(g.rng.integers(-50, 50, shape, np.int8), 0.01, np.int8(0))


@every_target
@cases(
    matmul=lambda g, x: g.Relu(x @ quantized_weight(g, 8, 8) + g.weight(8)),
    conv=lambda g, x: g.Relu(g.Conv(g.pad(x, [0, 0, 1] * 2), quantized_weight(g, 8, 8, 3)) * 2.0),
    selected=lambda g, x: g.Gather(requantized(g, x @ quantized_weight(g, 8, 8)), 0, axis=1),
)
def test_quantized_groups_stay_whole(case, target):
    g = Graph()
    model, _ = check(g, case(g, requantized(g, g.input("B", 8, 8))), None, target=target)
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    (layer,) = (node for node in model.graph.node if node.op_type in ("MatMul", "Conv"))
    assert makers[layer.input[1]] == "DequantizeLinear"
    assert makers[layer.input[0]] in ("DequantizeLinear", "Pad")


def test_a_quantized_product_says_why_it_has_no_epilogue():
    g = Graph()
    y = requantized(g, g.input("B", 8)) @ quantized_weight(g, 8, 8) + g.weight(8)
    check(g, y, "gemm-bias", declined="quantized group")


def test_fusions_go_on_around_dynamic_quantization():
    g = Graph()
    x, scale, zero = g.DynamicQuantizeLinear(g.input(*SHAPE), outputs=3)
    product = g.MatMulInteger(x, g.rng.integers(-50, 50, (8, 8), np.int8), zero)
    y = layer_norm(g, gelu(g, g.cast(product) * (scale * 0.01) + g.weight(8)))
    check(g, y, "layernorm", {"MatMulInteger": 1, "Erf": 0, "ReduceMean": 0})


def test_a_state_may_outgrow_the_shape_that_its_body_declares():
    g = Graph()
    y = g.loop(3, g.input(1, 4), (1, 4), lambda x: g.Concat(x, x * g.cast(g.size(x, 0)), axis=0))
    check(g, [y, g.Shape(y)], None, {"Loop": 1})


def test_the_other_branch_may_be_invalid_for_these_shapes():
    g = Graph()
    x = g.input("B", 4)
    y = g.branch(g.Equal(g.size(x, 0), 1), lambda: g.reshape(x, 2, 2), lambda: g.Sin(x))
    check(g, [y, g.Shape(x), g.Shape(y)], None, {"If": 1})


def test_a_branch_does_not_lend_its_work_to_the_other():
    g = Graph()
    x = g.input(*SHAPE)
    y = g.branch(has_many_rows(g, x), lambda: g.Sin(x), lambda: -g.Sin(x)) + g.Sin(x)
    check(g, y, None, {"If": 1})
