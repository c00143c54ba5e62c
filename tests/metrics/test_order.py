"""`--min-order`, for one score in each row."""

import numpy as np
import pytest

from onnxfuse import InputError
from tests.metrics.pairs import figure, judged

RNG = np.random.default_rng(0)
SCORES = np.sort(RNG.normal(size=(300, 1)), axis=0)


def test_it_is_the_share_of_pairs_that_keep_their_order():
    parity = judged([1, 2, 3, 4], [1, 3, 2, 4], min_order=0.8)
    assert (parity.status, figure(parity, "order").value) == ("passed", pytest.approx(5 / 6))


@pytest.mark.parametrize("batches", [1, 300])
def test_any_rising_function_keeps_the_order(batches):
    assert judged(SCORES, np.exp(SCORES) - 9, batches=batches, min_order=1).status == "passed"


@pytest.mark.parametrize("spoil", [np.flip, np.zeros_like])
def test_the_best_few_cannot_be_spoilt(spoil):
    new = SCORES.copy()
    new[-20:] = 9 + spoil(new[-20:])
    parity = judged(SCORES, new, min_order=0.95)
    assert parity.status == "failed"
    assert "ranks highest" in parity.message


def test_two_classes_are_ranked_by_the_lead_of_the_second():
    old = np.hstack([0 * SCORES, SCORES])
    assert judged(old, old / 2, "y = Softmax(h)", min_order=0.99).status == "passed"
    assert judged(old, -old, "y = Softmax(h)", min_order=0.99).status == "failed"


def test_it_is_refused_for_rows_of_numbers():
    with pytest.raises(InputError, match="one score for each example"):
        judged(np.tile(SCORES, 3), np.tile(SCORES, 3), min_order=0.9)
