"""Each test says itself which tokens are real, and compares with onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest

import onnxfuse
from onnxfuse.options import Options
from onnxfuse.pipeline.candidate import make_candidate
from onnxfuse.pipeline.phases import make_plan
from onnxfuse.pipeline.rewrite_checks import check_regions
from onnxfuse.rules.skip import masks, padding, tokens
from onnxfuse.run.runner import Runner
from tests.support import runtime
from tests.support.blocks import LOWEST, added_padding, cases, dense, encoder_layer, scores_of
from tests.support.graphs import Graph

REAL = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1]], bool)
IDS = np.random.default_rng(0).integers(8, 12, REAL.shape)
SIZES = {"B": 3, "S": 6}


def given(g, data, *shape):
    return g.input(*(shape or ("B", "S")), dtype=data.dtype, fill=lambda _rng, _shape: data)


def embedded(g, ids):
    return g.Gather(g.weight(12, 8, spread=1), ids)


def hiding(g, padded, fill=-1e9):
    return g.Where(g.unsqueeze(padded, 1, 2), fill, 0.0)


def causal(g, ids):
    rows = g.Range(0, g.size(ids, 1), 1)
    return g.Where(g.Greater(rows, g.unsqueeze(rows, 1)), -1e9, 0.0)


def encoded(g, ids, bias):
    return encoder_layer(g, embedded(g, ids), lambda scores: scores + bias)


def plain(g, *shape):
    """The token ids, and the usual mask."""
    return given(g, IDS, *shape), added_padding(g, given(g, REAL.astype(np.int64), *shape))


def skipped(g, zeroed, exact=(), **options):
    model, feeds = g.model(*zeroed, *exact, sizes=[SIZES]), g.feeds([SIZES])
    result, report = onnxfuse.optimize(model, skip_padding=True, **options)
    (expected,) = runtime.run(model, feeds)
    expected |= {each.name: np.where(REAL[..., None], expected[each.name], 0) for each in zeroed}
    assert runtime.first_difference([expected], runtime.run(result, feeds)) is None
    if report.rewrite_checks:
        assert not [each for each in report.rewrite_checks.unchecked if each.rule == "padding"]
    assert onnxfuse.optimize(result, skip_padding=True, verify=False).model == result
    return report


def refusal(g, *outputs, **options):
    with pytest.raises(onnxfuse.InputError) as caught:
        onnxfuse.optimize(g.model(*outputs, sizes=[SIZES]), skip_padding=True, **options)
    return str(caught.value)


@pytest.mark.parametrize("pad", [0, 1, 7])
def test_a_mask_that_is_made_from_the_ids(pad):
    g = Graph()
    ids = given(g, np.where(REAL, IDS, pad))
    report = skipped(g, [encoded(g, ids, hiding(g, g.Equal(ids, pad)))])
    assert any(f"{ids.name} == {pad}" in note for note in report.notes)


ADDED = np.where(REAL, 0, LOWEST).astype(np.float32)
SQUARE = REAL[:, None] & np.tri(6, dtype=bool)


@cases(
    true_for_padding=lambda g, ids: hiding(g, given(g, ~REAL)),
    one_for_padding=lambda g, ids: g.unsqueeze(given(g, np.float32(~REAL)), 1, 2) * -1e4,
    true_for_padding_and_causal=lambda g, ids: causal(g, ids) + hiding(g, given(g, ~REAL)),
    weak_and_causal=lambda g, ids: causal(g, ids) + added_padding(g, given(g, REAL), -1e4),
    with_a_bias=lambda g, ids: added_padding(g, given(g, REAL)) + g.Tanh(g.weight(2, 1, 1)),
    added=lambda g, ids: g.unsqueeze(given(g, ADDED), 1, 2),
    added_4d=lambda g, ids: given(g, ADDED[:, None, None], "B", 1, 1, "S"),
    square=lambda g, ids: g.Where(g.unsqueeze(given(g, SQUARE, "B", "S", "S"), 1), 0.0, -1e9),
)
def test_real_tokens_are_those_that_attention_sees(case):
    g = Graph()
    ids = given(g, IDS)
    skipped(g, [encoded(g, ids, case(g, ids))])


def test_positions_that_are_counted_from_the_ids():
    g = Graph()
    ids, bias = plain(g)
    counted = g.CumSum(g.cast(g.Not(g.Equal(ids, 1)), np.int64), 1)
    x = embedded(g, ids) + g.Gather(g.weight(40, 8), counted)
    skipped(g, [encoder_layer(g, x, lambda scores: scores + bias)])


def test_what_reads_a_zeroed_output_gets_no_zeros():
    g = Graph()
    ids, bias = plain(g)
    first = encoded(g, ids, bias)
    last = encoder_layer(g, first, lambda scores: scores + bias)
    skipped(g, [first, last], [dense(g, g.Gather(last, 0, axis=1))])


def attending(g, target, source, bias):
    query, key, value = (
        g.transpose(g.reshape(dense(g, x), 0, 0, 2, 4), 0, 2, 1, 3)
        for x in (target, source, source)
    )
    attended = g.Softmax(scores_of(g, query, key) + bias, axis=-1) @ value
    return target + g.reshape(g.transpose(attended, 0, 2, 1, 3), 0, 0, 8)


@pytest.mark.parametrize("shape", [("B", "S"), (3, 6)], ids=str)
@cases(
    decoder=lambda g, other, source, bias: attending(g, other, source, bias),
    other_tower=lambda g, other, source, bias: dense(g, other),
    sum_of_both=lambda g, other, source, bias: other + source,
)
def test_an_axis_of_the_same_size_or_name_is_not_zeroed(case, shape):
    g = Graph()
    ids, bias = plain(g, *shape)
    source = encoded(g, ids, bias)
    first = encoder_layer(g, source, lambda scores: scores + bias)
    other = case(g, embedded(g, given(g, IDS[::-1].copy(), *shape)), source, bias)
    skipped(g, [first], [other])


def test_an_output_with_the_length_first_is_not_zeroed():
    g = Graph()
    ids, mask = g.input(4, 4, dtype=np.int64, fill=lambda *_: IDS[[0, 1, 2, 0], :4]), g.mask(4, 4)
    model = g.model(g.transpose(encoded(g, ids, added_padding(g, mask)), 1, 0, 2))
    result, _ = onnxfuse.optimize(model, skip_padding=True)
    expected, actual = (runtime.run(each, g.feeds()) for each in (model, result))
    assert runtime.first_difference(expected, actual) is None


@pytest.mark.parametrize("verify", [True, False])
@cases(
    reversed_mask=lambda g, x, bias: encoder_layer(
        g, x, lambda scores: scores + g.slice(bias, 3, -1, -99, -1)
    ),
    hides_queries=lambda g, x, bias: encoder_layer(
        g, x, lambda scores: scores + g.transpose(bias, 0, 1, 3, 2) + g.slice(bias, 3, 0, 1)
    ),
    unmasked_layer=lambda g, x, bias: encoder_layer(
        g, encoder_layer(g, x), lambda scores: scores + bias
    ),
)
def test_padded_tokens_that_reach_real_ones_are_refused(case, verify):
    g = Graph()
    ids, bias = plain(g, 3, 6)
    message = refusal(g, case(g, embedded(g, ids), bias), verify=verify)
    assert "changing a padded token changes real positions" in message


def test_a_mask_that_is_made_from_lengths_is_refused():
    g = Graph()
    ids, lengths = given(g, IDS), given(g, np.array([3, 6, 5]), "B")
    padded = g.GreaterOrEqual(g.Range(0, g.size(ids, 1), 1), g.unsqueeze(lengths, 1))
    assert "cannot tell which tokens are real" in refusal(g, encoded(g, ids, hiding(g, padded)))


def test_a_mask_that_another_input_can_lift_is_refused():
    g = Graph()
    ids, bias = plain(g)
    lifted = g.Where(g.input(dtype=bool, fill=lambda *_: True), bias, 0.0)
    assert "cannot tell which tokens are real" in refusal(g, encoded(g, ids, lifted))


def test_the_standard_attention():
    g = Graph(24)
    x = embedded(g, given(g, IDS, 3, 6))
    mask = g.Expand(g.unsqueeze(given(g, REAL, 3, 6), 1, 2), [3, 1, 6, 6])
    heads = (g.transpose(g.reshape(dense(g, x), 0, 0, 2, 4), 0, 2, 1, 3) for _ in range(3))
    attended = g.Attention(*heads, mask)
    y = dense(g, g.reshape(g.transpose(attended, 0, 2, 1, 3), 0, 0, 8))
    skipped(g, [y])


def test_a_confirmation_that_could_not_fail_is_refused():
    g = Graph()
    ids, bias = plain(g)
    x = g.Gather(np.ones((12, 1)) * np.arange(8), ids)
    assert "shows nothing" in refusal(g, encoder_layer(g, x, lambda scores: scores + bias))


def test_an_original_that_cannot_be_run_is_refused_without_parity_too():
    g = Graph()
    ids, bias = plain(g)
    model = g.model(encoded(g, ids, bias), g.Neg(ids), sizes=[SIZES])
    model.graph.node[-1].domain = "unknown"
    model.opset_import.add(domain="unknown", version=1)
    with pytest.raises(onnxfuse.InputError, match="the original cannot be run"):
        onnxfuse.optimize(model, skip_padding=True, verify=False)


def test_a_wrong_derivation_is_not_confirmed(monkeypatch):
    def inverted(*arguments):
        right = masks.padding_mask(*arguments)
        return replace(right, pad=right.real, real=right.pad)

    monkeypatch.setattr(padding, "padding_mask", inverted)
    g = Graph()
    assert "changes real positions" in refusal(g, encoded(g, *plain(g)))


def test_an_output_of_other_tokens_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(padding, "token_outputs", lambda graph, *_: list(graph.outputs))
    g = Graph()
    ids, bias = plain(g)
    target = attending(g, embedded(g, given(g, IDS)), encoded(g, ids, bias), bias)
    assert "do not follow the padded tokens" in refusal(g, target)


def spreads_the_first_token(monkeypatch):
    def spread(self, x):
        first = self.build.op("Mul", self.nearest, self.build.const(0))
        return self.build.op("Gather", x, first, axis=0)

    monkeypatch.setattr(padding._Packing, "spread", spread)


def drops_visible_keys(monkeypatch):
    def visible(mask, hiding, build):
        return build.op("Mul", right(mask, hiding, build), build.const(0, tokens.FLOAT))

    right = tokens.visible_keys
    monkeypatch.setattr(tokens, "visible_keys", visible)


def drops_the_row_that_is_read(monkeypatch):
    def selected(self, _read, build):
        return right(self, tokens._FIRST_TOKEN, build)

    right = tokens.TokenReaders._selected
    monkeypatch.setattr(tokens.TokenReaders, "_selected", selected)


@pytest.mark.parametrize(
    "fault", [spreads_the_first_token, drops_visible_keys, drops_the_row_that_is_read]
)
def test_a_fault_in_padding_removal_is_caught_by_its_own_check(fault, monkeypatch):
    def faults():
        candidate = make_candidate(model, make_plan(Options()))
        with Runner() as runner:
            checks = check_regions(candidate.recorder, candidate.workspace, runner)
        assert candidate.workspace.journal.fusions["padding"]
        assert "padding" not in [each.rule for each in checks.unchecked]
        return [each.rule for each in checks.faults]

    g = Graph()
    ids, bias = plain(g)
    x = encoded(g, ids, bias)
    model = g.model(g.Gather(x, -1, axis=1), g.Gather(x, 0, axis=1), sizes=[SIZES])
    assert faults() == []
    fault(monkeypatch)
    assert faults() == ["padding"]


def test_a_mask_that_is_looked_up_by_row_may_have_more_rows_than_the_tokens():
    g = Graph()
    ids, mask = given(g, IDS), given(g, REAL.astype(np.int64))
    own_rows = g.Gather(mask, g.Range(0, g.size(ids, 0), 1))
    model = g.model(encoded(g, ids, added_padding(g, own_rows)), sizes=[SIZES])
    result = onnxfuse.optimize(model, skip_padding=True).model
    feeds = [{ids.name: IDS[:2], mask.name: REAL.astype(np.int64)}]
    ((wanted,), (found,)) = (runtime.run(each, feeds)[0].values() for each in (model, result))
    np.testing.assert_allclose(found, wanted * REAL[:2, :, None], atol=1e-5)
