"""Ops that are taken apart on the whole way through `optimize`. `tests/ops` has each expansion."""

import numpy as np
import pytest
from onnx import helper

import onnxfuse
from onnxfuse.ops import OPS
from tests.ops.draws import DRAWS, runnable
from tests.support.blocks import added_padding, cases, dense, encoder_layer, every_target
from tests.support.check import check, op_counts
from tests.support.graphs import Graph
from tests.support.judge import FaultError, Original

# Under the lower ceiling, the newer standard ops come back as plain arithmetic.
CEILINGS = (None, 21)


def hidden(g):
    return g.input("B", "S", 8)


@pytest.mark.parametrize("op", [op for op in DRAWS if OPS[op].expansion])
def test_a_fused_op_comes_back_as_standard_ops(op):
    passed = 0
    for g in runnable(op, 40, empty=False):
        sizes = [g.size_of]
        original = Original(g.model(*g.results, sizes=sizes), g.feeds(sizes), g.dtype.name)
        try:
            model, _ = original.optimize(target="onnx", opset=CEILINGS[passed % 2])
        except FaultError as fault:
            if not isinstance(fault.__cause__, onnxfuse.InputError):
                raise
            continue
        assert "SimplifiedLayerNormalization" not in op_counts(model)
        if (passed := passed + 1) == 4:
            return
    pytest.fail("too few of its draws were taken apart")


@every_target
@cases(middle_axis=(2, 1, 4), one_number=(1,), scalar=(), whole=(2, 3, 4))
def test_a_scale_that_broadcasts_is_applied_after_the_norm(case, target):
    g = Graph(20)
    y = g.SimplifiedLayerNormalization(g.input(2, 3, 4), g.input(*case), stash_type=1)
    check(g, y, None, target=target, runtimes=["onnxruntime:1.32"])


def requantized(g, zero):
    shape = np.shape(zero)
    settings = np.full(shape, 0.01, np.float32), zero
    quantized = g.op("ms.QuantizeLinear", g.input("B", 4), *settings)
    return g.op("ms.DequantizeLinear", quantized, *settings)


@cases(
    bytes=(np.uint8(128), 11),
    per_axis=(np.int8([0] * 4), 13),
    wide=(np.uint16(32768), 21),
    nibbles=(np.array(8, helper.tensor_dtype_to_np_dtype(21)), 21),
)
def test_contrib_quantization_raises_the_opset_that_it_needs(case):
    (zero, opset), g = case, Graph(11)
    g.lowest_ir_version = 10  # which 4-bit types need
    y = requantized(g, zero)
    model, _ = check(g, y, None, {"QuantizeLinear": 1, "DequantizeLinear": 1}, target="onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    check(g, y, None, {"ms.QuantizeLinear": 1})


def test_contrib_quantization_is_refused_under_a_ceiling():
    g = Graph()
    model = g.model(requantized(g, np.uint16(32768)))
    with pytest.raises(onnxfuse.InputError, match="needs opset 21, and --opset holds it at 20"):
        onnxfuse.optimize(model, target="onnx", opset=20, verify=False)


@pytest.mark.parametrize("first", ["fused", "ort"])
def test_our_own_output_comes_back_as_standard_ops(first):
    g = Graph()
    mask = added_padding(g, g.mask("B", "S"))
    y = g.Relu(dense(g, g.Gather(encoder_layer(g, hidden(g), lambda s: s + mask), 0, axis=1)))
    model, _ = check(g, y, None, target=first)
    result, _ = Original(model, g.feeds()).optimize(target="onnx")
    counts = op_counts(result)
    assert (counts["Attention"], counts["LayerNormalization"], counts["Gelu"]) == (1, 2, 1)


@cases(
    unknown=(lambda g: g.op("ms.Inverse", g.input(3, 3)), r"Inverse.*no standard form"),
    statistics=(
        lambda g: g.op("ms.SkipLayerNormalization", hidden(g), hidden(g), g.weight(8), outputs=3)[
            1
        ],
        r"SkipLayerNormalization.*is read",
    ),
)
def test_an_op_with_no_standard_form_is_an_error(case):
    (build, message), g = case, Graph()
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(g.model(build(g)), target="onnx", verify=False)
