"""Every fault is caught with no options, and located at its node or at the next one."""

import numpy as np
import pytest

from tests.support.networks import (
    change_weight,
    convnet,
    decoder,
    encoder,
    fused,
    gated,
    node_named,
    recurrent,
    rewrite,
    save,
)


def weight(name, change):
    return lambda model: change_weight(model, name, change)


def nodes(name, text, **weights):
    return lambda model: rewrite(model, name, text, **weights)


def zero_upper_half(table):
    table[len(table) // 2 :] = 0
    return table


def zero_last_row(table):
    table[-1] = 0
    return table


def swap_operands(name):
    return lambda model: node_named(model, name).input.reverse()


TANH_GELU = """
    t0 = Mul(l1_up, l1_up) t1 = Mul(t0, cubic) t2 = Add(t1, one) t3 = Mul(t2, l1_up)
    t4 = Mul(t3, slope) l1_erf = Tanh(t4)"""
MASK_FROM_LENGTHS = """
    n = ReduceSum(b, last) inside = Less(order, n) whole = Cast<to=7>(inside)
    wide = Unsqueeze(whole, middle_axes)"""
MASK_FROM_ENDS = """
    up = CumSum(b, step) down = CumSum<reverse=1>(b, step) span = Min(up, down, step)
    wide = Unsqueeze(span, middle_axes)"""
FIRST_ROWS_MASK = """
    row = Gather(b, top) each = Expand(row, dims) wide = Unsqueeze(each, middle_axes)"""

# name: (model, the change, the node at fault)
FAULTS = {
    "upper half of the embeddings zeroed": (
        encoder,
        weight("word_table", zero_upper_half),
        "words",
    ),
    "last embedding zeroed": (encoder, weight("word_table", zero_last_row), "words"),
    "positions off by one": (encoder, weight("place_table", lambda t: np.roll(t, 1, 0)), "places"),
    "mask ignored": (encoder, weight("very_negative", lambda _: 0), "bias"),
    "mask ignored in one layer": (
        encoder,
        nodes("l1_masked", "l1_masked = Identity(l1_scores)"),
        "l1_masked",
    ),
    "mask right only under right padding": (
        encoder,
        nodes("wide", MASK_FROM_LENGTHS, last=[1]),
        "wide",
    ),
    "mask right only without holes": (encoder, nodes("wide", MASK_FROM_ENDS), "wide"),
    "first row's mask used for all": (encoder, nodes("wide", FIRST_ROWS_MASK, top=[0]), "wide"),
    "batch size frozen in a Reshape": (
        encoder,
        nodes("l0_merged", "l0_merged = Reshape(l0_tokens, fixed)", fixed=[1, -1, 32]),
        "l0_merged",
    ),
    "one bias off by 1%": (encoder, weight("l0_down_b", lambda b: b * 1.01), "l0_down"),
    "a query bias off by 1%": (encoder, weight("l1_q_b", lambda b: b * 1.01), "l1_q"),
    "two heads swapped": (
        encoder,
        nodes(
            "l1_tokens",
            "s = Gather<axis=1>(l1_context, mix) l1_tokens = Transpose<perm=[0,2,1,3]>(s)",
            mix=[1, 0, 2, 3],
        ),
        "l1_tokens",
    ),
    "weights transposed": (encoder, weight("l0_out_w", np.transpose), "l0_out_product"),
    "weights rounded to float16": (
        encoder,
        weight("l0_up_w", lambda w: w.astype(np.float16)),
        "l0_up_product",
    ),
    "attention scale left out": (
        encoder,
        nodes("l0_scores", "l0_scores = Identity(l0_dots)"),
        "l0_scores",
    ),
    "softmax over the queries": (
        encoder,
        nodes("l0_weights", "l0_weights = Softmax<axis=2>(l0_masked)"),
        "l0_weights",
    ),
    "tanh for erf in GELU": (
        encoder,
        nodes("l1_erf", TANH_GELU, cubic=0.044715, slope=0.7978845608),
        "l1_erf",
    ),
    "wrong epsilon": (
        encoder,
        nodes("l0_mid_safe", "l0_mid_safe = Add(l0_mid_variance, e)", e=1e-2),
        "l0_mid_safe",
    ),
    "residual dropped": (encoder, nodes("l1_sum", "l1_sum = Identity(l1_out)"), "l1_sum"),
    "cache appended in the wrong order": (decoder, swap_operands("values"), "values"),
    "positions restart after the cache": (
        decoder,
        nodes(
            "places",
            "start = ReduceMin(position_ids) own = Sub(position_ids, start) "
            "places = Gather(place_table, own)",
        ),
        "places",
    ),
    "batch norm's variance off": (convnet, weight("variance", lambda v: v + 1e-3), "normed"),
    "kernel flipped": (convnet, weight("deep_w", lambda w: w[..., ::-1]), "deep"),
    "padding on the wrong side": (
        convnet,
        nodes("stem", "stem = Conv<pads=[2,2,0,0]>(image, stem_w)"),
        "stem",
    ),
    "average for maximum": (
        convnet,
        nodes("pooled", "pooled = AveragePool<kernel_shape=[2,2], strides=[2,2]>(active)"),
        "pooled",
    ),
    "fault in one If branch": (gated, weight("rare_b", lambda b: b * 1.01), "shifted"),
    "initial state ignored": (
        recurrent,
        nodes("steps", "steps, state, cell = LSTM<hidden_size=8>(x, w, r, , n, h)"),
        "steps",
    ),
    "lengths ignored": (
        recurrent,
        nodes("steps", "steps, state, cell = LSTM<hidden_size=8>(x, w, r, , , h, c)"),
        "steps",
    ),
}


def planted(name):
    build, change, _ = FAULTS[name]
    model = build()
    change(model)
    return model


def readers(model, value):
    return {node.name for node in model.graph.node if value in node.input}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_and_located(name, reference_of, tmp_path):
    build, _, culprit = FAULTS[name]
    parity = reference_of(build).check(save(planted(name), tmp_path))
    assert parity.status == "failed"
    assert parity.failing_case in parity.cases
    assert parity.divergence.node in {culprit} | readers(build(), culprit)


@pytest.mark.parametrize(
    ("name", "region"),
    [
        ("upper half of the embeddings zeroed", "words"),
        ("mask ignored", ("bias", "l0_masked", "l0_weights")),
        ("one bias off by 1%", "l0_down"),
        ("a query bias off by 1%", "l1_q"),
        ("weights transposed", "l0_out"),
        ("softmax over the queries", "l0_weights"),
        ("wrong epsilon", "l0_mid"),
        ("batch norm's variance off", ("normed", "active")),
        ("kernel flipped", ("deep", "leaky")),
    ],
)
def test_fault_is_located_in_a_fused_and_renamed_model(name, region, reference_of, tmp_path):
    parity = reference_of(FAULTS[name][0]).check(save(fused(planted(name), tmp_path), tmp_path))
    assert parity.divergence.node.startswith(region)
    assert parity.divergence.candidate_node.startswith("node")


@pytest.mark.parametrize("build", [encoder, decoder, convnet, gated, recurrent])
def test_fusion_alone_raises_no_alarm(build, reference_of, tmp_path):
    parity = reference_of(build).check(save(fused(build(), tmp_path), tmp_path))
    assert (parity.status, parity.notes) == ("passed", [])


def with_packed_tokens(model):
    """The first feed-forward layer runs on real tokens alone, and keeps its values' names."""
    pack = """
        flat = Reshape(l0_mid, rows) flags = Reshape(b, row) found = NonZero(flags)
        where = Transpose(found) packed = GatherND(flat, where)
        l0_up_product = MatMul(packed, l0_up_w)"""
    spread = """
        size = Shape(flat) zeros = ConstantOfShape(size) full = ScatterND(zeros, where, l0_down)
        like = Shape(l0_mid) back = Reshape(full, like) l0_total = Add(back, l0_mid)"""
    rewrite(model, "l0_up_product", pack, rows=[-1, 32], row=[-1])
    return rewrite(model, "l0_total", spread)


@pytest.mark.parametrize(
    ("damaged", "culprit"), [("l0_down_b", "l0_down"), ("l1_v_b", "l1_v"), ("l0_b", "l0")]
)
def test_values_in_another_layout_are_not_blamed(damaged, culprit, reference_of, tmp_path):
    reference = reference_of(encoder)
    candidate = change_weight(with_packed_tokens(encoder()), damaged, lambda b: b * 1.1)
    padded = [case for case in reference.cases if "left padding" in case.label]
    assert reference.check(save(candidate, tmp_path), cases=padded).divergence.node == culprit


def test_a_value_that_is_rescaled_on_purpose_is_not_blamed(reference_of, tmp_path):
    candidate = encoder()
    for name in ("l0_q_w", "l0_q_b"):
        change_weight(candidate, name, lambda w: w / 8**0.5)
    rewrite(candidate, "l0_scores", "l0_scores = Identity(l0_dots)")
    assert reference_of(encoder).check(save(candidate, tmp_path)).status == "passed"
    change_weight(candidate, "l0_out_b", lambda b: b * 1.05)
    assert reference_of(encoder).check(save(candidate, tmp_path)).divergence.node == "l0_out"
