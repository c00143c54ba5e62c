"""After an op that nothing describes, a rewrite is right or declined, and leaves no private op."""

import numpy as np
import pytest
from onnx import helper

import onnxfuse
from onnxfuse.ops import OPS
from tests.ops.draws import DRAWS, runnable
from tests.support import blocks, runtime
from tests.support.blocks import cases, every_target
from tests.support.check import check
from tests.support.graphs import Graph
from tests.support.judge import TARGETS


def hiding(model, names, known):
    """The model with an opaque op after these inputs. `known` is what is declared of its result."""
    model = type(model).FromString(model.SerializeToString())
    graph, hidden = model.graph, []
    for value in (each for each in graph.input if each.name in names):
        for node in graph.node:
            node.input[:] = [f"{x}_hidden" if x == value.name else x for x in node.input]
        result, tensor = f"{value.name}_hidden", value.type.tensor_type
        hidden.append(helper.make_node("Identity", [value.name], [result], domain=runtime.OPAQUE))
        if known != "nothing":
            shape = [None] * len(tensor.shape.dim) if known == "rank" else None
            graph.value_info.append(helper.make_tensor_value_info(result, tensor.elem_type, shape))
    for node in hidden:
        graph.node.insert(0, node)
    model.opset_import.append(helper.make_opsetid(runtime.OPAQUE, 1))
    return model


def check_hidden(model, feeds, names, precision="float32"):
    expected = runtime.run(model, feeds)
    for known in ("nothing", "type", "rank"):
        for target in TARGETS:
            try:
                result, _ = onnxfuse.optimize(
                    hiding(model, names, known), target=target, verify=False
                )
            except onnxfuse.InputError as error:
                assert target == "onnx" and "cannot decompose" in str(error)
                continue
            assert (
                runtime.first_difference(expected, runtime.run(result, feeds), None, precision)
                is None
            )


@pytest.mark.parametrize("op", [op for op in DRAWS if OPS[op].expansion])
def test_a_fused_op_after_an_opaque_one(op):
    draws = runnable(op, 40, empty=False)
    # First all of its inputs are hidden, then only the first.
    for count, g in zip((None, 1), draws, strict=False):
        model = g.model(*g.results, sizes=[g.size_of])
        check_hidden(model, g.feeds([g.size_of]), list(g.inputs)[:count], g.dtype.name)


def rotary(g, x):
    cos, sin = (g.const(np.tile(g.rng.random((3, 4)), 2)) for _ in range(2))
    return x * cos + g.Concat(-g.slice(x, -1, 4, 8), g.slice(x, -1, 0, 4), axis=-1) * sin


def convolved(g, x):
    y = g.Conv(x, g.weight(2, 2, 1, 1), g.weight(2))
    return y * g.HardSigmoid(y, alpha=1 / 6)


@cases(
    layer_norm=blocks.layer_norm,
    bare_layer_norm=blocks.normalised,
    rms_norm=blocks.rms_norm,
    gelu=blocks.gelu,
    silu=lambda g, x: x * g.Sigmoid(x),
    quick_gelu=lambda g, x: x * g.Sigmoid(x * 1.702),
    hard_swish=lambda g, x: x * g.HardSigmoid(x, alpha=1 / 6),
    exp_sub_scale=lambda g, x: (g.Exp(x) - x) * 2.0,
    dense=blocks.dense,
    dense_relu=lambda g, x: g.Relu(blocks.dense(g, x)),
    dense_gelu=lambda g, x: blocks.gelu(g, blocks.dense(g, x)),
    attention=lambda g, x: g.Softmax(blocks.scores_of(g, x, x), axis=-1) @ x,
    rotary=rotary,
    conv=convolved,
    conv_relu=lambda g, x: g.Relu(g.Conv(x, g.weight(2, 2, 1, 1))),
)
def test_a_fusable_pattern_after_an_opaque_op(case):
    g = Graph()
    check_hidden(g.model(case(g, g.input("B", 2, 3, 8))), g.feeds(), list(g.inputs))


@every_target
def test_a_private_op_outlives_the_node_that_told_its_type(target):
    g = Graph(23)
    x = g.op("opaque.Identity", g.input("B", 2, 3, 4))
    y = g.op("ms.Gelu", x)
    model = g.model(y, g.Identity(g.op("ms.FastGelu", x * 1.0)))
    result, _ = onnxfuse.optimize(model, target=target, opset=17, verify=False)
    assert (
        runtime.first_difference(runtime.run(model, g.feeds()), runtime.run(result, g.feeds()))
        is None
    )


@every_target
def test_a_norm_after_a_quantized_table_is_known(target):
    g = Graph(23)
    ids = g.input("B", "S", dtype=np.int64, fill=lambda rng, shape: rng.integers(0, 8, shape))
    table, scales = g.rng.integers(0, 256, (8, 16), np.uint8), g.weight(8, 1)
    x = g.op("ms.GatherBlockQuantized", table, ids, scales, block_size=32)
    y = g.SimplifiedLayerNormalization(x, g.weight(32), stash_type=1)
    if target == "onnx":
        with pytest.raises(onnxfuse.InputError, match="GatherBlockQuantized"):
            onnxfuse.optimize(g.model(y), target=target, verify=False)
    else:
        check(g, y, None, {"RMSNormalization": 1}, target=target)
