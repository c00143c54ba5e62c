from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import onnxfuse
from onnxfuse.rules.skip.score_bound import unpacked
from tests.support import runtime
from tests.support.blocks import (
    LOWEST,
    added_padding,
    cases,
    dense,
    encoder_layer,
    layer_norm,
    normalised,
)
from tests.support.check import check
from tests.support.graphs import Graph

PACKED = {"NonZero": 1}


def masked_mean(g, x, mask):
    real = g.unsqueeze(g.cast(mask), 2)
    return g.reduce("Sum", x * real, 1) / g.Max(g.reduce("Sum", real, 1), 1e-9)


HEADS = {
    "first_token": lambda g, x, mask: dense(g, g.Gather(x, 0, axis=1)),
    "last_token": lambda g, x, mask: g.Gather(x, -1, axis=1),
    "masked_mean": masked_mean,
    "masked_maximum": lambda g, x, mask: g.reduce(
        "Max", g.Where(g.cast(g.unsqueeze(mask, 2), bool), x, -9.0), 1
    ),
}
MASKINGS = {
    "added": lambda g, scores, mask: scores + added_padding(g, mask),
    "where": lambda g, s, mask: g.Where(g.cast(g.unsqueeze(mask, 1, 2), bool), s, LOWEST),
    "infinite": lambda g, s, mask: s + g.Where(g.Equal(g.unsqueeze(mask, 1, 2), 0), -np.inf, 0.0),
}


def encoder(g, masking=MASKINGS["added"], between=lambda g, x: x):
    x, mask = g.input("B", "S", 8), g.mask("B", "S")
    x = between(g, encoder_layer(g, x, lambda scores: masking(g, scores, mask)))
    return encoder_layer(g, x, lambda scores: masking(g, scores, mask)), mask


@cache
def optimized(head, masking, *, skip=False):
    g = Graph()
    x, mask = encoder(g, MASKINGS[masking])
    model = g.model(x if skip else HEADS[head](g, x, mask))
    result, _ = onnxfuse.optimize(model, verify=False, skip_padding=skip)
    assert any(node.op_type == "NonZero" for node in result.graph.node)
    return model, result


def feeds_for(model, masks):
    rng, (x, mask) = np.random.default_rng(0), (value.name for value in model.graph.input)
    arrays = [np.array(each, np.int64) for each in masks]
    return [{x: rng.standard_normal((*each.shape, 8), np.float32), mask: each} for each in arrays]


def masks_of(length):
    return st.lists(
        st.lists(st.booleans(), min_size=length, max_size=length), min_size=1, max_size=4
    )


def on_arbitrary_masks(test):
    # A session costs far more than a run, so each example is many masks.
    many = st.lists(st.integers(1, 7).flatmap(masks_of), min_size=12, max_size=12)
    hard = [[[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]], [[0]], [[0, 0], [0, 0]]]
    seeded = settings(max_examples=5, derandomize=True, database=None, deadline=None)
    return seeded(example(masks=hard)(given(masks=many)(test)))


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("head", HEADS)
@on_arbitrary_masks
def test_removing_padding_changes_no_output(head, masking, masks):
    model, result = optimized(head, masking)
    feeds = feeds_for(model, masks)
    actual = runtime.run(result, feeds, optimised=True)
    assert runtime.first_difference(runtime.run(model, feeds), actual) is None


@pytest.mark.parametrize("masking", MASKINGS)
@on_arbitrary_masks
def test_skip_padding_keeps_real_tokens_and_zeroes_the_others(masking, masks):
    model, result = optimized(None, masking, skip=True)
    feeds = feeds_for(model, masks)
    expected = [
        {name: np.where(np.array(mask, bool)[..., None], array, 0) for name, array in each.items()}
        for mask, each in zip(masks, runtime.run(model, feeds), strict=True)
    ]
    assert runtime.first_difference(expected, runtime.run(result, feeds, optimised=True)) is None


@pytest.mark.parametrize("target", ["fused", "ort"])
@pytest.mark.parametrize("head", ["first_token", "masked_mean"])
def test_padding_is_removed_by_default(head, target):
    g = Graph()
    check(g, HEADS[head](g, *encoder(g)), "padding", PACKED, target=target)


@cases(other_runtimes={"target": "onnx"}, switched_off={"disable": ["padding"]})
def test_shapes_can_be_kept_free_of_the_data(case):
    g = Graph()
    check(g, masked_mean(g, *encoder(g)), "padding", **case)


def test_a_model_that_returns_every_token_gets_a_suggestion():
    g = Graph()
    _, report = check(g, encoder(g)[0], "padding")
    assert any("--skip-padding" in each for each in report.suggestions)


def weights_by_mask(g, x, mask):
    return x * (g.unsqueeze(g.cast(mask), 2) - 0.5)


@cases(
    plain_mean=lambda g, x, mask: g.mean(x, 1),
    inverted_mask=lambda g, x, mask: masked_mean(g, x, 1 - mask),
    other_mask=lambda g, x, mask: masked_mean(g, x, 1 - g.mask("B", "S")),
    soft_weights=weights_by_mask,
    padded_branch=lambda g, x, mask: g.Where(g.cast(g.unsqueeze(mask, 2), bool), 0.0, x),
    unbounded_before_the_mask=lambda g, x, mask: masked_mean(g, g.Log(x), mask),
)
def test_heads_that_read_padded_tokens_get_them(case):
    g = Graph()
    check(g, case(g, *encoder(g)), None, {"Softmax": 0})


@cases(
    neighbours=lambda g, x: x + g.slice(g.pad(x, [0, 1, 0, 0, 0, 0]), 1, 0, -1),
    mean=lambda g, x: x - g.mean(x, 1),
    unmasked_attention=encoder_layer,
)
def test_layers_that_mix_in_padded_tokens_get_them(case):
    g = Graph()
    check(g, masked_mean(g, *encoder(g, between=case)), None, {"Softmax": 0})


@cases(
    weak=lambda g, s, mask: s + added_padding(g, mask, -5.0),
    weak_under_large_scores=lambda g, s, mask: s * 3e4 + added_padding(g, mask, -1e4),
    hides_queries=lambda g, s, mask: s + g.transpose(added_padding(g, mask), 0, 1, 3, 2),
    with_a_bias=lambda g, s, mask: s + added_padding(g, mask, -1e9) + g.weight(2, 1, 1),
    halved_mask=lambda g, s, mask: s + added_padding(g, mask * 2, -1e9),
)
def test_masks_that_let_padded_tokens_through(case):
    g = Graph()
    check(g, masked_mean(g, *encoder(g, case)), None, {"Softmax": 0})


def test_an_empty_batch():
    g = Graph()
    sizes = [{"B": 2, "S": 3}, {"B": 0, "S": 3}]
    check(g, masked_mean(g, *encoder(g)), "padding", PACKED, sizes=sizes)


def test_a_read_position_may_be_masked_in_a_model_of_fixed_shape():
    g = Graph()
    x, mask = g.input(2, 8, 8), g.mask(2, 8)
    for _ in range(2):
        x = encoder_layer(g, x, lambda scores: scores + added_padding(g, mask))
    check(g, g.Gather(x, [1, -2], axis=1), "padding", PACKED)


def test_nan_in_one_sequence_stays_out_of_the_others():
    def with_nan(rng, shape):
        data = rng.standard_normal(shape)
        data[0] = np.nan
        return data

    g = Graph()
    x, mask = g.input("B", "S", 8, fill=with_nan), g.mask("B", "S")
    for _ in range(2):
        x = encoder_layer(g, x, lambda scores: scores + added_padding(g, mask))
    check(g, masked_mean(g, x, mask), "padding", PACKED)


@pytest.mark.parametrize("gain", [1.0, 300.0])
def test_a_mask_of_ten_thousand_hides_keys_only_from_bounded_scores(gain):
    g = Graph()
    x, mask = g.input("B", "S", 8), g.mask("B", "S")
    for _ in range(2):
        x = normalised(g, x) * np.full(8, gain) + g.weight(8)
        x = encoder_layer(g, x, lambda scores: scores + added_padding(g, mask, -1e4))
    check(g, masked_mean(g, x, mask), "padding", PACKED)


def pooled_in_float16(factor=1.0):
    g = Graph(dtype=np.float16)
    x, mask = g.input("B", "S", 8), g.mask("B", "S")
    for _ in range(3):
        x = encoder_layer(
            g, layer_norm(g, x), lambda s: s * factor + added_padding(g, mask, -65504.0)
        )
    return g.model(masked_mean(g, x, mask))


def test_the_lowest_float16_hides_padding():
    report = onnxfuse.optimize(pooled_in_float16()).report
    assert (report.fusions["padding"], report.parity.status) == (1, "passed")


def test_a_mask_that_scores_may_outweigh_is_declined_aloud():
    report = onnxfuse.optimize(pooled_in_float16(3e4), verify=False).report
    assert "padding" not in report.fusions
    assert ["outweigh" in each.reason for each in report.declines if each.rule == "padding"] == [
        True
    ]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_the_score_bound_reads_packed_weights_as_the_kernel_does(bits, has_zero_points):
    rng, (height, width) = np.random.default_rng(0), (48, 6)
    stored = [rng.integers(256, size=(width, 3, 2 * bits), dtype=np.uint8)]
    stored.append(rng.random(width * 3, np.float32))
    stored += [rng.integers(256, size=width * (bits // 4 + 1), dtype=np.uint8)] * has_zero_points
    weights = [ir.val(f"w{n}", const_value=ir.tensor(array)) for n, array in enumerate(stored)]
    x, y = ir.val("x", ir.DataType.FLOAT, [height, height]), ir.val("y", ir.DataType.FLOAT)
    settings = {"K": height, "N": width, "bits": bits, "block_size": 16}
    node = ir.node("MatMulNBits", [x, *weights], settings, domain="com.microsoft", outputs=[y])
    imports = {"": 17, "com.microsoft": 1}
    graph = ir.Graph([x], [y], nodes=[node], initializers=weights, opset_imports=imports, name="g")
    session = ort.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString())
    (wanted,) = session.run(None, {"x": np.eye(height, dtype=np.float32)})
    np.testing.assert_allclose(unpacked(node), wanted, atol=1e-4)
