"""Each padding mask here has a row that is padded on the left, and one that is all padding."""

import numpy as np
import onnx
import pytest

from tests.support import runtime
from tests.support.blocks import LOWEST, cases, every_target, scores_of
from tests.support.check import check
from tests.support.graphs import Graph

FUSED = {"Softmax": 0}

fills = pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9, -1e4])


def attend(g, masked, *, guarded=False, loudness=1.0):
    query, key, value = (g.input("B", 2, "S", 4) for _ in range(3))
    weights = g.Softmax(masked(scores_of(g, query * loudness, key)))
    return (g.Where(g.IsNaN(weights), 0.0, weights) if guarded else weights) @ value


def real_keys(g):
    return g.cast(g.unsqueeze(g.mask("B", "S"), 1, 2), bool)


def earlier_keys(g, scores):
    positions = g.Range(0, g.size(scores, 3), 1)
    return g.LessOrEqual(positions, g.unsqueeze(positions, 1))


@every_target
@fills
@pytest.mark.parametrize("guarded", [False, True])
@cases(
    added=lambda g, s, fill: s + g.Where(real_keys(g), 0.0, fill),
    where=lambda g, s, fill: g.Where(real_keys(g), s, fill),
    causal_and_padding=lambda g, s, fill: (
        g.Where(g.And(real_keys(g), earlier_keys(g, s)), 0.0, fill) + s
    ),
)
def test_rows_that_are_all_masked(case, guarded, fill, target):
    g = Graph()
    y = attend(g, lambda scores: case(g, scores, fill), guarded=guarded)
    check(g, y, "attention", FUSED, target=target)


@every_target
@cases(
    masked_fill=lambda g, s: g.Where(g.Not(real_keys(g)), LOWEST, s),
    subtracted=lambda g, s: s - g.cast(g.Not(real_keys(g))) * 1e4,
    scaled_afterwards=lambda g, s: (s + g.input("B", 1, 1, "S")) * 0.5,
    negated_afterwards=lambda g, s: g.Where(real_keys(g), s, -1e4) * -1e-3,
    two_that_overflow=lambda g, s: (
        s + g.Where(real_keys(g), 0.0, LOWEST) + g.Where(earlier_keys(g, s), 0.0, LOWEST)
    ),
    floored=lambda g, s: g.Max(s + g.Where(real_keys(g), 0.0, -np.inf), LOWEST),
    switched=lambda g, s: s * (keep := g.cast(real_keys(g))) + (1.0 - keep) * -1e4,
    causal_fill=lambda g, s: g.Where(earlier_keys(g, s), s, -1e9),
    fill_then_bias=lambda g, s: g.Where(real_keys(g), s + g.input("S"), -2.0) + g.input("S", "S"),
    computed_fill=lambda g, s: g.Where(real_keys(g), s, g.input("S")),
    relative_bias=lambda g, s: s + g.input(2, "S", "S"),
    for_each_query=lambda g, s: s + g.input("B", 1, "S", 1),
    scalar=lambda g, s: s + g.input(),
    widens_the_rank=lambda g, s: s + g.input(3, 1, 1, 1, "S"),
    positive_infinity=lambda g, s: s + g.Where(real_keys(g), 0.0, np.inf),
)
def test_other_masks(case, target):
    g = Graph()
    check(g, attend(g, lambda scores: case(g, scores)), "attention", FUSED, target=target)


@every_target
@cases(
    positive_infinity=lambda g, s: s + g.Where(real_keys(g), 0.0, np.inf),
    nan_after_real_keys=lambda g, s: s + g.Where(earlier_keys(g, s), 0.0, np.nan),
    zero_times_infinity=lambda g, s: s + g.cast(g.Not(real_keys(g))) * -np.inf,
)
def test_the_guard_also_clears_rows_that_the_mask_makes_nan(case, target):
    g = Graph()
    y = attend(g, lambda scores: case(g, scores), guarded=True)
    _, report = check(g, y, None, target=target)
    assert "attention" in report.fusions or report.declines


@every_target
def test_large_scores_do_not_show_through_a_weak_fill(target):
    g = Graph()
    y = attend(g, lambda scores: g.Where(real_keys(g), scores, -1e4), loudness=3e4)
    check(g, y, "attention", FUSED, target=target)


def test_a_weak_fill_that_differs_by_row_is_declined():
    g = Graph()
    y = attend(g, lambda scores: g.Where(earlier_keys(g, scores), scores, -3.0))
    check(g, y, "attention", declined="real scores can fall below")


def test_a_strong_fill_that_is_scaled_down_again_hides_nothing():
    g = Graph()
    y = attend(g, lambda s: g.Where(earlier_keys(g, s), s, -1e9) * 1e-9, loudness=1e9)
    _, report = check(g, y, None)
    assert "attention" in report.fusions or report.declines


@every_target
@cases(lowest=float(np.finfo(np.float16).min), infinity=-np.inf, weak=-1e4)
def test_float16_masks(case, target):
    g = Graph(dtype=np.float16)
    y = attend(g, lambda scores: g.Where(real_keys(g), scores, case))
    check(g, y, "attention", FUSED, target=target)


@every_target
def test_a_mask_may_widen_the_batch(target):
    g = Graph()
    query, key, value = (g.input("B", 2, 3, 4) for _ in range(3))
    y = g.Softmax(scores_of(g, query, key) + g.input("M", 1, 1, 3)) @ value
    sizes = [{"B": 1, "M": 3}, {"B": 3, "M": 1}, {"B": 2, "M": 2}]
    check(g, y, "attention", FUSED, sizes=sizes, target=target)


def renormalised(g, guard):
    query, key, value = (g.input("B", 2, "S", 4) for _ in range(3))
    kept = g.Softmax(scores_of(g, query, key)) * g.cast(real_keys(g))
    return guard(g, kept, g.reduce("Sum", kept, -1)) @ value


@every_target
@cases(
    unguarded=lambda g, kept, total: kept / total,
    safe_divisor=lambda g, kept, total: kept / g.Where(g.Greater(total, 0.0), total, 1.0),
    safe_result=lambda g, kept, total: g.Where(g.Greater(total, 0.0), kept / total, 0.0),
)
def test_a_mask_that_is_applied_after_the_softmax(case, target):
    g = Graph()
    check(g, renormalised(g, case), "attention", FUSED, target=target)


@cases(
    other_fill=lambda g, kept, total: g.Where(g.Greater(total, 0.0), kept / total, 0.5),
    other_threshold=lambda g, kept, total: g.Where(g.Greater(total, 0.5), kept / total, 0.0),
    epsilon=lambda g, kept, total: kept / (total + 0.1),
)
def test_other_renormalisations_stay(case):
    g = Graph()
    check(g, renormalised(g, case), "attention")


def padding_term(g, fill):
    return g.Where(real_keys(g), 0.0, fill)


def low_fill(g):
    return -65504.0 if g.dtype == np.float16 else -1e9


@every_target
@pytest.mark.parametrize(("dtype", "loudness"), [(np.float32, 300.0), (np.float16, 1.0)])
@cases(
    two_fills=lambda g, s, fill: g.Where(real_keys(g), g.Where(earlier_keys(g, s), s, fill), fill),
    padding_first=lambda g, s, fill: g.Where(
        earlier_keys(g, s), g.Where(real_keys(g), s, fill), fill
    ),
    then_infinite_fill=lambda g, s, fill: g.Where(
        real_keys(g), g.Where(earlier_keys(g, s), s, fill), -np.inf
    ),
    then_added=lambda g, s, fill: g.Where(earlier_keys(g, s), s, fill) + padding_term(g, -np.inf),
    added_first=lambda g, s, fill: g.Where(earlier_keys(g, s), s + padding_term(g, -np.inf), fill),
)
def test_masks_that_hide_a_row_only_together(case, dtype, loudness, target):
    g = Graph(dtype=dtype)
    y = attend(g, lambda scores: case(g, scores, low_fill(g)), loudness=loudness)
    check(g, y, "attention", FUSED, target=target)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_added_mask_as_low_as_the_fill_is_declined(dtype):
    g = Graph(dtype=dtype)
    fill = low_fill(g)
    y = attend(g, lambda s: g.Where(earlier_keys(g, s), s, fill) + padding_term(g, fill))
    check(g, y, "attention", declined="both would count")


def triangle(g, scores, offset=1):
    stored = g.const(np.tril(np.ones((9, 9)), offset - 1))
    length = g.sizes(g.size(scores, 3))
    return g.slice(g.slice(stored, 0, 0, length), 1, 0, length)


@every_target
@pytest.mark.parametrize("loudness", [1.0, 3e4])
@cases(
    subtracted=lambda g, s: s * (m := triangle(g, s)) - 1e4 * (1.0 - m),
    added=lambda g, s: (1.0 - (m := g.cast(earlier_keys(g, s)))) * -1e4 + m * s,
    first_row_hidden=lambda g, s: s * (m := triangle(g, s, 0)) - 1e4 * (1.0 - m),
    lowest=lambda g, s: s * (m := triangle(g, s)) + LOWEST * (1.0 - m),
    by_key=lambda g, s: s * (m := g.mask("B", 1, 1, "S", dtype=np.float32)) - 1e4 * (1.0 - m),
    fed=lambda g, s: s * (m := g.cast(g.mask("S", "S", dtype=bool))) - 1e4 * (1.0 - m),
    two_switches=lambda g, s: g.Sum(
        -1e9 * (1.0 - (m := triangle(g, s) * g.cast(real_keys(g)))), s * m
    ),
    one_after_another=lambda g, s: (
        (s * (m := triangle(g, s)) - 1e9 * (1.0 - m)) * (k := g.cast(real_keys(g)))
        - 1e9 * (1.0 - k)
    ),
    then_padding=lambda g, s: (
        s * (m := triangle(g, s)) - 1e4 * (1.0 - m) + g.Where(real_keys(g), 0.0, -2e4)
    ),
)
def test_a_multiplied_mask_is_exact_even_where_scores_pass_its_fill(case, loudness, target):
    g = Graph()
    x = g.input("B", 2, "S", 4)
    # Whole numbers, so that a score beside the fill loses no digits.
    query, key = g.Round(x * 2.0) * loudness, g.Round(g.Sin(x * 9.0) * 2.0)
    check(g, g.Softmax(case(g, scores_of(g, query, key))) @ x, "attention", FUSED, target=target)


@cases(
    any_numbers=(lambda g, s: s * (m := g.input("S", "S")) - 1e4 * (1.0 - m), "only scale or mask"),
    no_fill=(lambda g, s: s * triangle(g, s), "adds no fill"),
    tiny_fill=(lambda g, s: s * (m := triangle(g, s)) - 2.0 * (1.0 - m), "can fall below"),
)
def test_other_multiplied_masks_are_declined(case):
    g = Graph()
    check(g, attend(g, lambda scores: case[0](g, scores)), "attention", declined=case[1])


@cases(
    lowest=lambda g, s: s + g.Where(real_keys(g), 0.0, LOWEST),
    beside_a_bias=lambda g, s: s + (g.weight(2, 1, 1) + g.Where(real_keys(g), 0.0, LOWEST)),
    beside_a_fed_bias=lambda g, s: s + (g.input("S", "S") + g.Where(real_keys(g), 0.0, LOWEST)),
    two_levels=lambda g, s: (
        s + g.Where(real_keys(g), 0.0, LOWEST / 2) + g.Where(earlier_keys(g, s), 0.0, LOWEST / 2)
    ),
)
def test_a_mask_stays_finite_when_cuda_scales_it(case):
    g = Graph()
    y = attend(g, lambda scores: case(g, scores))
    model, _ = check(g, y, "attention", FUSED)
    (call,) = (node for node in model.graph.node if node.op_type == "FusedAttention")
    model.graph.output.add(name=call.input[3])
    for found in runtime.run(model, g.feeds()):
        assert np.isfinite(found[call.input[3]] * np.float32(np.log2(np.e))).all()


def test_moving_the_lowest_numbers_costs_no_pass_over_a_position_bias():
    g = Graph()
    y = attend(g, lambda s: s + (g.weight(2, 1, 1) + g.Where(real_keys(g), 0.0, LOWEST)))
    model, _ = check(g, y, "attention", FUSED)
    constants = [onnx.numpy_helper.to_array(each) for each in model.graph.initializer]
    assert min(each.min() for each in constants if each.size) > LOWEST
