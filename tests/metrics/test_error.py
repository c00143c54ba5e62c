"""`--max-error` holds for each example and each column."""

import numpy as np
import pytest

from tests.metrics.pairs import figure, judged

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(64, 16))


@pytest.mark.parametrize("batches", [1, 4, 64])
@pytest.mark.parametrize("loudness", [1, 0.001])
def test_one_bad_row_fails_however_the_rows_are_batched(batches, loudness):
    old = ROWS.copy()
    old[5] *= loudness
    new = old * np.where(np.arange(64) == 5, 1.25, 1)[:, None]
    parity = judged(old, new, batches=batches, max_error=0.05)
    assert parity.status == "failed"
    assert figure(parity, "error").value == pytest.approx(0.25)
    assert figure(parity, "error").worst == ("input 6" if batches == 64 else "input 1, row 5")
    assert judged(old, old * 1.04, batches=batches, max_error=0.05).status == "passed"


def test_a_small_column_cannot_hide_beside_larger_ones():
    old = RNG.normal(size=(200, 4)) * [1, 6, 6, 6] + [0, 20, 20, 20]
    parity = judged(old, old * [1.13, 1, 1, 1], max_error=0.05)
    assert parity.status == "failed"
    assert judged(old, old * [1.01, 1, 1, 1], max_error=0.05).status == "passed"


@pytest.mark.parametrize("width", [1, 3, 300])
def test_always_giving_the_mean_fails_beside_any_offset(width):
    old = 1013 + RNG.normal(size=(100, width))
    parity = judged(old, np.full_like(old, 1013), max_error=0.05)
    assert parity.status == "failed"
    assert "spread" in parity.message
    assert judged(old, old + 0.02, max_error=0.05).status == "passed"


@pytest.mark.parametrize("shape", [(2000,), (2000, 1), (2000, 2)])
def test_a_number_that_lands_near_zero_by_chance_is_no_miss(shape):
    old = RNG.normal(size=shape)
    assert judged(old, old + 0.002 * RNG.normal(size=shape), max_error=0.05).status == "passed"


def test_a_small_price_among_large_ones_counts_by_its_own_size():
    old = 10 ** RNG.uniform(0, 5, (50, 1))
    assert judged(old, old + 1, max_error=0.05).status == "failed"


def test_nan_in_the_candidate_fails_and_in_the_original_is_named():
    holed = ROWS.copy()
    holed[7, 2] = np.nan
    assert "NaN where the original has a number on input 1, row 7" in (
        judged(ROWS, holed, max_error=1).message
    )
    parity = judged(holed, 1.01 * ROWS, max_error=0.05)
    assert parity.status == "passed"
    assert any("NaN for input 1, row 7" in note for note in parity.notes)


def test_results_that_are_all_nan_are_no_pass():
    nothing = np.full_like(ROWS, np.nan)
    parity = judged(nothing, nothing, output="logits", min_top1=0.9)
    assert parity.status == "unchecked"
    assert "NaN" in parity.message
    assert all(output.top1 is None for output in parity.outputs)


def test_embeddings_that_all_point_one_way_must_still_differ():
    old = 10 + RNG.normal(size=(100, 128))
    assert judged(old, np.full_like(old, 10), min_cosine=0.99).status == "failed"
    assert judged(old, 2 * old, min_cosine=0.99).status == "passed"


def test_rows_that_depend_on_their_batch_are_said_to():
    shared = "q, step, zero = DynamicQuantizeLinear(h) y = DequantizeLinear(q, step, zero)"
    notes = (judged(ROWS, 1.01 * ROWS, tail, max_error=0.1).notes for tail in (shared, ""))
    assert [any("other rows of its batch" in n for n in each) for each in notes] == [True, False]


def test_a_few_rows_among_many_that_are_nan_prove_nothing():
    holed = np.where(np.arange(64)[:, None] < 60, np.nan, ROWS)
    assert "only NaN for 60 of the 64" in judged(holed, 1.01 * holed, max_error=0.05).message


def test_pooled_features_have_a_cosine_along_their_one_long_axis():
    old = ROWS[..., None, None]
    assert judged(old, 2 * old, min_cosine=0.99).status == "passed"
    assert judged(old, old + 1, min_cosine=0.99).status == "failed"
