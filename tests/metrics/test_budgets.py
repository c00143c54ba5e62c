"""Figures in the user's terms, and the budgets that `verify` takes in place of tolerances."""

import numpy as np
import pytest

from onnxfuse import InputError, verify
from tests.support.networks import parse

RNG = np.random.default_rng(0)
WEIGHT, NOISE = RNG.normal(size=(2, 16, 32)).astype(np.float32)
X = RNG.normal(size=(200, 16)).astype(np.float32)
RIGHT, LOSSY = X @ WEIGHT, X @ (WEIGHT + 0.1 * NOISE)


def head(name, noise=0.0):
    text = f"(float[N,16] x) => (float[N,32] {name}) {{ {name} = MatMul(x, w) }}"
    return parse(text, w=WEIGHT + noise * NOISE)


def judged(name, **budget):
    return verify(head(name), head(name, 0.1), inputs={"x": X}, **budget)


def test_top1_agreement_is_the_share_of_equal_labels():
    share = np.mean(RIGHT.argmax(1) == LOSSY.argmax(1))
    assert judged("logits", max_error=0.5).outputs[0].top1 == share < 1
    assert judged("logits", min_top1=share).status == "passed"
    missed = judged("logits", max_error=0.5, min_top1=share + 0.001)
    assert missed.status == "failed"
    assert "93% of 200 examples agree" in missed.outputs[0].shortfall


def test_the_least_cosine_is_that_of_the_worst_row():
    norms = np.linalg.norm(RIGHT, axis=1) * np.linalg.norm(LOSSY, axis=1)
    least = ((RIGHT * LOSSY).sum(1) / norms).min()
    passed = judged("embedding", min_cosine=least - 1e-4)
    assert passed.status == "passed"
    assert passed.outputs[0].least_cosine == pytest.approx(least)
    assert judged("embedding", min_cosine=least + 1e-4).status == "failed"


def test_the_error_is_the_relative_l2_of_the_worst_row():
    error = (np.linalg.norm(RIGHT - LOSSY, axis=1) / np.linalg.norm(RIGHT, axis=1)).max()
    assert judged("y", max_error=error * 1.01).outputs[0].rel_l2_error == pytest.approx(error)
    assert judged("y", max_error=error * 0.99).status == "failed"


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ({"min_top1": 90}, "at most 1"),
        ({"max_error": -1}, "from 0 up"),
        ({"max_error": 0.1, "atol": 1}, "replace --rtol and --atol"),
    ],
)
def test_a_bad_budget_names_its_cause(budget, cause):
    with pytest.raises(InputError, match=cause):
        judged("y", **budget)


def test_a_budget_that_measures_no_output_is_refused():
    lone = parse("(float[N,1] x) => (float[N,1] y) { y = Neg(x) }")
    with pytest.raises(InputError, match="no output holds"):
        verify(lone, lone, min_cosine=0.9)
