"""Attention row by row: where it applies, which branch a batch takes, and that both are exact."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxfuse
from tests.support import encoders, runtime
from tests.support.blocks import LOWEST, added_padding, cases, dense
from tests.support.check import check, op_counts
from tests.support.encoders import BIASED_MASKS, KEY_MASKS, encoder
from tests.support.graphs import Graph
from tests.support.judge import NEWEST, Original

RULE = "row-attention"
LONG = 128


def rows(*spans):
    return [[n in span for n in range(LONG)] for span in spans]


BY_ROW = {
    "right": rows(range(20), range(3)),
    "left": rows(range(120, LONG), range(3)),
    "holes": rows(range(0, 9, 2), (0, 3, 4, 30)),
    "one_token": rows([0]),
    "many_rows": rows(range(100), [0], range(90, LONG), range(7), range(3, 9)),
}
AT_ONCE = {
    "short": [[1, 1, 0], [0, 1, 1]],
    "single": [[1]],
    "a_row_of_padding": rows(range(20), ()),
    "only_padding": np.zeros((1, LONG)),
}
OTHERS = {
    "full": np.ones((2, LONG)),
    "no_rows": np.ones((0, 3)),
    "no_long_rows": np.ones((0, LONG)),
}
MASKS = BY_ROW | AT_ONCE | OTHERS


def feeds_for(model, masks):
    rng, (ids, mask) = np.random.default_rng(0), model.graph.input
    dtype = onnx.helper.tensor_dtype_to_np_dtype(mask.type.tensor_type.elem_type)
    arrays = (np.array(each, dtype) for each in masks)
    return [{ids.name: rng.integers(0, 12, each.shape), mask.name: each} for each in arrays]


def by_row(g, output, masks=None, count=2, **options):
    """The result, once it is shown to be valid, exact on these masks and left by a second run."""
    model = g.model(output)
    original = Original(model, feeds_for(model, masks or MASKS.values()), g.dtype.name)
    result, report = original.optimize(**{"runtimes": NEWEST} | options)
    assert report.fusions.get(RULE, 0) == count, report.declines
    return result


def branches_taken(result, masks):
    """For each mask, whether the first layer went into its Loop."""
    tapped = onnx.ModelProto.FromString(result.SerializeToString())
    layer = [node for node in tapped.graph.node if node.op_type == "If"][-1]
    tapped.graph.output.append(onnx.ValueInfoProto(name=layer.input[0]))
    return [bool(each[layer.input[0]]) for each in runtime.run(tapped, feeds_for(result, masks))]


@pytest.mark.parametrize("name", KEY_MASKS)
def test_a_mask_that_hides_only_keys_goes(name):
    g = Graph()
    result = by_row(g, encoder(g, KEY_MASKS[name]))
    kernels = (n for n in runtime.nodes_in(result.graph) if n.op_type == "MultiHeadAttention")
    assert sorted(len(each.input) for each in kernels) == [3, 3, 6, 6]
    assert all(branches_taken(result, [*BY_ROW.values(), *OTHERS.values()]))
    assert not any(branches_taken(result, AT_ONCE.values()))


@pytest.mark.parametrize(
    ("name", "release"), [*zip(BIASED_MASKS, ["1.18", "1.32", "1.32"], strict=True)]
)
def test_any_other_mask_is_cut_for_each_row_where_that_saves_work(name, release):
    g = Graph()
    result = by_row(g, encoder(g, BIASED_MASKS[name]), runtimes=f"onnxruntime:{release}")
    # Far into the padding, a window holds no real token, and such a query weights every key.
    padded = [rows(range(0, LONG, 3))] if name == "in_a_window" else [BY_ROW["many_rows"]]
    assert all(branches_taken(result, padded))
    assert not any(branches_taken(result, [OTHERS["full"], AT_ONCE["short"]]))


@cases(
    guarded={"attend": encoders.guarded, "bias_of": KEY_MASKS["stretched_and_infinite"]},
    rotary={"attend": encoders.rotary},
    grouped_and_causal={"attend": encoders.grouped, "bias_of": encoders.causal},
    one_head_reads_padding={"head": lambda g, x, mask: g.Gather(x, -1, axis=1) + mean(g, x, mask)},
)
def test_other_kinds_of_attention(case):
    g = Graph()
    assert all(branches_taken(by_row(g, encoder(g, **case)), [BY_ROW["right"]]))


def mean(g, x, mask):
    return g.squeeze(encoders.masked_mean(g, x, mask), 1)


@pytest.mark.parametrize("is_boolean", [False, True])
def test_the_standard_attention(is_boolean):
    def attend(g, x, mask):
        return g.Attention(*(encoders.heads(g, x) for _ in "qkv"), mask)

    def mask_of(g, mask):
        keep = g.cast(encoders.stretched(g, mask), bool)
        return keep if is_boolean else encoders.hidden_unless(g, keep)

    g = Graph(23)
    masks = [*BY_ROW.values(), AT_ONCE["a_row_of_padding"]]
    result = by_row(g, encoder(g, mask_of, attend, shape=("B", LONG)), masks)
    assert all(branches_taken(result, BY_ROW.values()))


def test_a_last_layer_of_one_query_stays_whole():
    g = Graph()
    by_row(g, encoder(g, head=lambda g, x, mask: dense(g, g.Gather(x, 0, axis=1))), count=1)


@pytest.mark.parametrize("opset", [9, 13])
def test_the_opset_rises_as_far_as_sequences_need(opset):
    g = Graph(opset)
    masks = [*BY_ROW.values(), *AT_ONCE.values()]
    assert by_row(g, encoder(g), masks).opset_import[0].version >= 14


def test_float16_attends_in_float32():
    g = Graph(dtype=np.float16)
    by_row(g, encoder(g, lambda g, mask: added_padding(g, mask, -65504.0)), BY_ROW.values())


def test_fixed_sizes():
    g = Graph()
    by_row(g, encoder(g, shape=(2, LONG)), [BY_ROW["left"], BY_ROW["holes"], np.zeros((2, LONG))])


def test_a_sequence_of_no_tokens():
    g = Graph()
    by_row(g, encoder(g), [np.ones((rows, 0)) for rows in (0, 1, 5)])


@pytest.mark.parametrize("bias_of", [added_padding, encoders.with_position_bias])
def test_the_ids_and_the_mask_may_stretch_each_other(bias_of):
    g = Graph()
    model = g.model(encoder(g, bias_of))
    one, three = feeds_for(model, [rows(range(9)), rows(range(40), range(90, LONG), [5])])
    ids, mask = one
    feeds = [{ids: a[ids], mask: b[mask]} for a, b in ((one, three), (three, one))]
    if bias_of is added_padding:
        del feeds[0]  # The original fails on it, in a buffer that it shares by the axes' names.
    _, report = Original(model, feeds).optimize(runtimes=NEWEST)
    assert report.fusions[RULE] == 2


def test_numbers_that_only_weaken_a_key_go_with_the_whole_batch():
    def bias_of(g, mask):
        return g.Where(g.Equal(g.unsqueeze(mask, 1, 2), 0.0), LOWEST, g.unsqueeze(mask, 1, 2) - 1.0)

    g = Graph()
    masks = [[[first, 1] + [0] * LONG] for first in (0.5, 3, np.nan, 1)]
    output = encoder(g, bias_of, dtype=np.float32, fill=lambda rng, shape: np.ones(shape))
    assert branches_taken(by_row(g, output, masks), masks) == [False, False, False, True]


def test_skip_padding_gives_the_same_zeros():
    g = Graph()
    model = g.model(encoder(g, head=lambda g, x, mask: x))
    whole, _ = onnxfuse.optimize(model, skip_padding=True, verify=False)
    result, report = onnxfuse.optimize(model, skip_padding=True, runtimes=NEWEST, verify=False)
    assert report.fusions[RULE] == 2
    feeds = feeds_for(model, MASKS.values())
    assert runtime.first_difference(runtime.run(whole, feeds), runtime.run(result, feeds)) is None


def mixing_heads(g, x, bias):
    return encoders.plain(g, x, bias) * g.cast(g.Range(0, 4, 1))


def read_twice(g, x, bias):
    attended = encoders.plain(g, x, bias)
    return attended * g.Sigmoid(attended)


@cases(
    every_token_is_returned={"head": lambda g, x, mask: x},
    padding_is_averaged_in={"head": lambda g, x, mask: g.mean(x, 1)},
    a_weak_mask={"bias_of": lambda g, mask: added_padding(g, mask, -5.0)},
    a_mask_of_queries={"bias_of": lambda g, m: g.transpose(added_padding(g, m), 0, 1, 3, 2)},
    a_factor_for_each_feature={"attend": mixing_heads},
    a_result_that_is_read_twice={"attend": read_twice},
    tokens_that_change_places={
        "attend": lambda g, x, bias: g.slice(encoders.plain(g, x, bias), 2, -1, -(2**62), -1)
    },
)
def test_near_misses_get_no_loop(case):
    g = Graph()
    result, report = check(g, encoder(g, **case), RULE, runtimes=NEWEST)
    assert not op_counts(result)["Loop"]
    assert not any("Loop" in each for each in report.suggestions)


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({}, True),
        ({"target": "ort"}, True),
        ({"disable": [RULE]}, False),
        ({"disable": [RULE], "runtimes": NEWEST}, False),
        ({"runtimes": NEWEST, "provider": "cuda", "skip_padding": True}, False),
        ({"runtimes": [NEWEST, "onnxruntime-web"]}, False),
        ({"runtimes": NEWEST, "target": "onnx"}, False),
        ({"runtimes": NEWEST, "opset": 13}, False),
    ],
)
def test_no_loop_where_it_might_be_slow_or_not_run(options, offered):
    g = Graph(13)
    result, report = onnxfuse.optimize(g.model(encoder(g)), verify=False, **options)
    assert not op_counts(result)["Loop"]
    assert any("--runtime onnxruntime" in each for each in report.suggestions) == offered


def test_an_output_that_is_only_packed_can_still_go_by_row():
    g = Graph()
    model = g.model(encoder(g))
    packed, _ = onnxfuse.optimize(model, verify=False)
    result, report = onnxfuse.optimize(packed, runtimes=NEWEST, verify=False)
    assert report.fusions[RULE] == 2
    Original(model, feeds_for(model, MASKS.values())).judge(result, report, runtimes=NEWEST)


def test_its_kernels_can_be_taken_apart_again():
    g = Graph()
    model = g.model(encoder(g, encoders.causal))
    looped, _ = onnxfuse.optimize(model, runtimes=NEWEST, verify=False)
    result, _ = onnxfuse.optimize(looped, target="onnx", verify=False)
    assert not any(node.domain for node in runtime.nodes_in(result.graph))
    feeds = feeds_for(model, MASKS.values())
    assert runtime.first_difference(runtime.run(model, feeds), runtime.run(result, feeds)) is None


@pytest.mark.parametrize(("fastest", "kept"), [(0, "off"), (1, "on")])
def test_tuning_tries_it(fastest, kept, monkeypatch):
    monkeypatch.setattr("onnxfuse.pipeline.tuning._SECONDS", 0.01)
    monkeypatch.setattr("onnxfuse.pipeline.tuning.winner", lambda laps: fastest)
    monkeypatch.setattr("onnxfuse.rules.SPEED_CHOICES", ())
    g = Graph()
    result, report = onnxfuse.optimize(g.model(encoder(g)), tune=True, verify=False)
    assert {each.choice: each.kept for each in report.tuning}[RULE] == kept
    assert op_counts(result)["Loop"] == 2 * fastest
    assert not any("Loop" in each for each in report.suggestions)


@pytest.mark.parametrize(
    ("name", "side"),
    [("added", "then_branch"), ("causal", "then_branch"), ("added", "else_branch")],
)
def test_the_check_sees_a_fault_in_either_branch(name, side):
    g = Graph()
    model = g.model(encoder(g, (KEY_MASKS | BIASED_MASKS)[name]))
    result, _ = onnxfuse.optimize(model, runtimes=NEWEST, verify=False)
    layer = [node for node in result.graph.node if node.op_type == "If"][-1]
    (branch,) = (each.g for each in layer.attribute if each.name == side)
    for scale in (a for n in runtime.nodes_in(branch) for a in n.attribute if a.name == "scale"):
        scale.f *= 1.1
    assert onnxfuse.verify(model, result).status == "failed"


def test_onnxruntime_loads_it_without_a_warning(capfd):
    g = Graph()
    result, _ = onnxfuse.optimize(g.model(encoder(g)), runtimes=NEWEST, verify=False)
    ort.InferenceSession(result.SerializeToString()).run(None, g.feeds()[0])
    assert capfd.readouterr().err == ""
