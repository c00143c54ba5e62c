"""`--min-top1`: a model that always gives the commonest answer never passes."""

import numpy as np
import pytest

from onnxfuse import InputError, verify
from onnxfuse.metrics.metric import growth_of_worst
from onnxfuse.metrics.shares import count_needed, dispersion_of, share_reading
from tests.metrics.pairs import figure, judged, scores_for
from tests.support.networks import parse

RNG = np.random.default_rng(0)
SOFTMAX = "y = Softmax(h)"


def labelled(old, new, classes, tail=SOFTMAX, least=0.95, **options):
    scores = (scores_for(each, classes) for each in (old, new))
    return judged(*scores, tail, min_top1=least, **options)


def test_a_share_says_how_sure_it_is():
    wording = share_reading(233, 240, 7, 0.95, "{share} of {count}", 0).wording
    assert wording == "97% of 240, at least 94% at 95% confidence"


@pytest.mark.parametrize("least", [0.8, 0.9, 0.95, 0.99])
def test_the_count_that_is_needed_shows_the_share(least):
    def bound(count):
        return share_reading(count, count, 0, least, "", 0).lower_bound

    assert bound(count_needed(least) - 1) < least <= bound(count_needed(least))


def test_balanced_classes_agree_by_their_plain_share():
    old = np.arange(200) % 2
    new = np.where(np.arange(200) < 8, 1 - old, old)
    parity = labelled(old, new, 2)
    assert (parity.status, parity.outputs[0].top1) == ("passed", 0.96)


@pytest.mark.parametrize(
    ("shares", "least"), [((0.975, 0.025), 0.95), ((0.55, 0.45), 0.5), ((0.48, 0.48, 0.04), 0.95)]
)
def test_a_class_that_is_never_found_fails(shares, least):
    old = np.repeat(np.arange(len(shares)), np.multiply(shares, 400).astype(int))
    new = np.where(old == len(shares) - 1, 0, old)
    assert np.mean(old == new) >= least
    assert labelled(old, new, len(shares), least=least).status == "failed"


@pytest.mark.parametrize(
    ("tail", "result"), [("y = ArgMax<axis = 1, keepdims = 0>(h)", "int64[]"), ("", "float[]")]
)
def test_labels_and_bare_logits_count_alike(tail, result):
    old = (np.arange(400) % 40 == 0).astype(int)
    assert labelled(old, 0 * old, 2, tail, result=result).status == "failed"
    assert labelled(old, old, 2, tail, result=result).status == "passed"


def test_examples_of_one_label_cannot_show_agreement():
    old = RNG.normal(size=(50, 4)) + 9 * np.eye(4)[0]
    assert judged(old, np.tile([1, 0, 0, 0], (50, 1)), min_top1=0.9).status == "failed"
    near = judged(old, 1.001 * old, min_top1=0.9)
    assert near.status == "passed"
    assert any("shows nothing" in note for note in near.notes)


def lines():
    """Forty characters, each on one frame, with two blank frames after it."""
    frames = np.zeros((30, 120), int)
    frames[:, ::3] = RNG.integers(1, 12, (30, 40))
    return frames


def test_one_character_lost_in_each_line_fails():
    old = lines()
    new = np.where(np.arange(120) == 21, 0, old)
    assert labelled(old, new, 12).outputs[0].top1 == 0


@pytest.mark.parametrize(("frames", "status"), [(1, "passed"), (2, "failed")])
def test_a_character_may_come_one_frame_later(frames, status):
    old = lines()
    assert labelled(old, np.roll(old, frames, axis=1), 12).status == status


def tagger(table):
    text = """(int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,3] logits) {
        e = Gather(table, ids) f = Cast<to = 1>(attention_mask) m = Unsqueeze(f, two)
        k = Mul(e, m) s = ReduceSum(k, one) c = Mul(s, tiny)
        h = Add(e, c) logits = MatMul(h, w) }"""
    return parse(text, table=table, one=[1], two=[2], tiny=1e-3, w=np.eye(3))


def test_entities_count_and_o_tags_and_padding_do_not():
    table = scores_for([0] * 46 + [1, 1, 2, 2], 3) + RNG.normal(size=(50, 3)) / 4
    ids, mask = RNG.integers(1, 50, (80, 30)), np.arange(30) < RNG.integers(9, 30, (80, 1))
    given = {"inputs": {"ids": ids * mask, "attention_mask": mask.astype(int)}, "min_top1": 0.95}
    lost, padded = table.copy(), table.copy()
    lost[46], padded[0] = table[1], table[49]
    assert verify(tagger(table), tagger(lost), **given).status == "failed"
    assert verify(tagger(table), tagger(padded), **given).status == "passed"


@pytest.mark.parametrize("channels_last", [False, True])
def test_pixels_are_judged_along_the_channels_of_the_last_product(channels_last):
    weight = RNG.normal(size=(8, 8, 1, 1))

    def segmenter(bias):
        last = "Transpose<perm = [0, 2, 3, 1]>" if channels_last else "Identity"
        text = f"(float[N,8,8,8] x) => (float[N,8,8,8] y) {{ c = Conv(x, w, b) y = {last}(c) }}"
        return parse(text, w=weight, b=np.eye(8)[4] * bias)

    given = {"inputs": {"x": RNG.normal(size=(6, 8, 8, 8)).astype("f")}, "min_top1": 0.99}
    assert verify(segmenter(0), segmenter(9), **given).outputs[0].top1 < 0.3
    assert verify(segmenter(0), segmenter(1e-3), **given).status == "passed"


def test_a_small_object_cannot_vanish_in_the_background():
    old = np.zeros((6, 32, 32), int)
    old[:, :4, :4] = 1
    assert labelled(old, 0 * old, 2).outputs[0].top1 == 0


def test_where_nothing_shows_the_class_axis_every_axis_must_agree():
    old = RNG.normal(size=(40, 5, 7))
    for shift in (np.eye(5)[0][:, None], np.eye(7)[0]):
        assert judged(old, old + 9 * shift, min_top1=0.9).status == "failed"
    stated = {"output_kinds": {"y": "classes:2"}, "min_top1": 0.9}
    assert judged(old, old + 9 * np.eye(5)[0][:, None], **stated).status == "passed"


def head(in_pixels):
    """Four rows of boxes over three of scores, of which few pass."""
    boxes = RNG.uniform(0.2, 0.4, (8, 4, 200)) * (640 if in_pixels else 1)
    scores = np.where(RNG.random((8, 3, 200)) < 0.02, 0.9, 0.001)
    return np.concatenate([boxes, scores], axis=1)


@pytest.mark.parametrize("in_pixels", [True, False])
@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_a_raw_head_is_judged_by_its_decisions_its_scores_and_its_boxes(in_pixels, layout):
    old = head(in_pixels)

    def status(factors):
        new = old * np.array(factors)[:, None]
        return judged(old.transpose(layout), new.transpose(layout), min_top1=0.95).status

    assert status([1.001] * 7) == "passed"
    assert status([1] * 4 + [0.2] * 3) == status([1] * 4 + [0.7] * 3) == "failed"
    assert status([1] * 6 + [0]) == status([1.2, 1.2, 1, 1, 1, 1, 1]) == "failed"


def test_independent_sigmoids_are_judged_by_their_decisions():
    old = RNG.normal(size=(200, 6)) * 2 - 4
    parity = judged(old, old - 1, "y = Sigmoid(h)", min_top1=0.95)
    assert figure(parity, "top1").value < 0.5
    assert judged(old, old - 0.001, "y = Sigmoid(h)", min_top1=0.95).status == "passed"


def test_the_users_threshold_is_the_one_that_counts():
    old = RNG.normal(size=(200, 6))
    new = np.where((old > 1) & (old < 1.03), 0.99, old)
    shares = (
        judged(old, new, output_kinds={"y": f"thresholds:{at}"}, min_top1=0.9).outputs[0].top1
        for at in (1, 0)
    )
    assert next(shares) < 1 == next(shares)


def test_an_output_that_no_budget_speaks_of_keeps_its_default():
    def model(factor):
        text = """(float[N,4] x) => (float[N,4] classes, float[N,4] place)
            { classes = Softmax(x) place = Mul(x, factor) }"""
        return parse(text, factor=factor)

    given = {"inputs": {"x": RNG.normal(size=(50, 4)).astype("f")}, "min_top1": 0.9}
    assert "place misses the default --max-error" in verify(model(2.0), model(3.0), **given).message
    assert (
        verify(model(2.0), model(3.0), output_kinds={"pl*": "unused"}, **given).status == "passed"
    )


def test_the_maps_and_strings_of_a_classifier_op_are_examples_too():
    def model(intercept):
        text = f"""(float[N,1] x) => (string[N] label, seq(map(string, float)) chances) {{
            label, p = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes"],
                coefficients = [0.0, 4.0], intercepts = [0.0, {intercept}],
                post_transform = "SOFTMAX">(x)
            chances = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(p) }}"""
        return parse(text, imports=', "ai.onnx.ml" : 1')

    given = {"inputs": {"x": RNG.normal(size=(2000, 1)).astype("f")}, "min_top1": 0.95}
    assert verify(model(-8.0), model(-80.0), **given).status == "failed"
    assert verify(model(-8.0), model(-8.01), **given).status == "passed"


@pytest.mark.parametrize(
    ("shape", "tail", "offer"),
    [((50, 1), "", "--min-order"), ((50, 32), "y = LpNormalization(h)", "--min-cosine")],
)
def test_where_it_has_no_meaning_the_budget_that_has_is_named(shape, tail, offer):
    old = RNG.normal(size=shape)
    with pytest.raises(InputError, match=f"--min-top1: no output .* use {offer}"):
        judged(old, old, tail, min_top1=0.9)


def test_a_rare_class_that_loses_a_third_fails_beside_a_common_one():
    old = np.repeat([0, 1, 2], [2900, 1000, 100])
    new = np.where(np.arange(4000) >= 3970, 0, old)
    assert "label 2 agrees in only 70%" in labelled(old, new, 3).message


def test_logits_beside_boxes_in_pixels_are_no_classes():
    old = head(in_pixels=True)
    old[:, 4:] = np.log(old[:, 4:] / (1 - old[:, 4:]))
    lower = old - 4 * (np.arange(7) >= 4)[:, None]
    assert judged(old, lower, output="logits", min_top1=0.95).status == "failed"
    assert judged(old, 1.001 * old, output="logits", min_top1=0.95).status == "passed"


def test_boxes_in_an_output_of_their_own_must_overlap():
    def model(shift):
        text = """(float[N,50,7] x) => (float[N,50,4] boxes, float[N,50,3] scores) {
            b, s = Split<axis = 2>(x, widths) scores = Sigmoid(s) boxes = Add(b, shift) }"""
        return parse(text, widths=[4, 3], shift=np.array([shift, 0, 0, 0], float))

    columns = (
        RNG.uniform(*ends, (8, 50, n)) for *ends, n in ((300, 600, 2), (9, 20, 2), (-9, 1, 3))
    )
    given = {"inputs": {"x": np.concatenate(list(columns), 2, dtype="f")}, "min_top1": 0.95}
    statuses = [verify(model(0), model(shift), **given).status for shift in (0.1, 6)]
    assert statuses == ["passed", "failed"]


def test_a_mask_that_is_cast_to_floats_holds_labels():
    old, tail = (
        RNG.normal(size=(6, 16, 16)) - 2,
        "z = Sub(h, h) g = Greater(h, z) y = Cast<to = 1>(g)",
    )
    assert judged(old, old - 0.5, tail, min_top1=0.95).outputs[0].top1 < 0.5


def test_dispersion_is_one_for_coin_flips_and_less_for_chances():
    flips = (np.arange(1000) % 20 == 0).astype(float)
    chances = (np.arange(1000) % 10 == 0) / 2
    assert dispersion_of(flips, np.ones(1000)) == pytest.approx(1)
    assert dispersion_of(chances, np.ones(1000)) == pytest.approx(0.0225 / 0.0475)


def test_answers_that_change_together_count_as_one():
    misses = 10.0 * (np.arange(100) % 20 == 0)
    assert dispersion_of(misses, np.full(100, 10.0)) == pytest.approx(10)


def test_dispersion_moves_only_the_margin_of_a_fitted_file():
    steady, usual, lumpy = (share_reading(294, 300, 6, 0.97, "", 0, each) for each in (0.5, 1, 2))
    assert 0.02 / 0.03 < steady.fitted_strain < usual.fitted_strain < lumpy.fitted_strain
    assert len({(each.used, each.strain, each.lower_bound) for each in (steady, usual, lumpy)}) == 1


@pytest.mark.parametrize("power", [2, 4])
def test_the_worst_error_grows_as_its_tail_does(power):
    def errors(count):
        return np.linspace(1 / count, 1, count) ** (-1 / power)

    grown = errors(300).max() * growth_of_worst(errors(300))
    assert grown == pytest.approx(errors(3000).max(), rel=0.02)
    assert growth_of_worst(np.ones(300)) == growth_of_worst(np.zeros(300)) == 1
