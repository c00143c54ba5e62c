import math

import ml_dtypes
import numpy as np
import pytest

from onnxfuse.run.values import CHUNK, compare


def floats(*values):
    return np.array(values, np.float32)


def test_figures():
    found = compare(floats(3, 4), floats(3, 4.5), rtol=0.1, atol=0.05)
    assert not found.passed
    assert found.max_abs_error == 0.5
    assert found.max_rel_error == 0.125
    assert found.rel_l2_error == pytest.approx(0.1)
    assert found.cosine == pytest.approx(27 / (5 * math.hypot(3, 4.5)))
    assert found.tolerance_used == pytest.approx(0.5 / 0.45)
    assert found.smallest_atol == pytest.approx(0.1)


def test_smallest_atol_is_the_boundary():
    want, got = np.random.default_rng(0).standard_normal((2, 100))
    needed = compare(want, got, rtol=0.01, atol=0).smallest_atol
    assert compare(want, got, rtol=0.01, atol=needed * 1.001).passed
    assert not compare(want, got, rtol=0.01, atol=needed * 0.999).passed


@pytest.mark.parametrize(
    ("want", "got", "problem"),
    [
        (floats(1, 2), floats(1, 2)[None], "is float32[1, 2], expected float32[2]"),
        (floats(1), np.ones(1), "is float64[1], expected float32[1]"),
        (floats(1, 2), floats(1, np.nan), "has NaN in 1 places, expected 0"),
        (floats(np.nan, 2), floats(2, np.nan), "has NaN in other places"),
        (floats(np.inf), floats(-np.inf), "has infinity in other places, or with another sign"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "differs in 1 of 2 strings"),
        ([floats(1)], [], "is a sequence of 0, expected a sequence of 1"),
        ([floats(1)], [floats(1, 1)], "item 0 is float32[2]"),
        ({"a": 1.0}, {"b": 1.0}, "is a map with keys ['b']"),
        (floats(1), None, "is absent"),
    ],
)
def test_no_tolerance_covers(want, got, problem):
    found = compare(want, got, rtol=1e9, atol=1e9)
    assert not found.passed
    assert found.problem.startswith(problem)


@pytest.mark.parametrize(
    "value",
    [
        floats(np.nan, np.inf, -np.inf, 0),
        np.zeros((0, 3)),
        np.float32(2),
        np.ones(2, ml_dtypes.bfloat16),
        np.array([True]),
        [{"a": 0.5}],
        [],
        None,
    ],
)
def test_a_value_equals_itself(value):
    assert compare(value, value, rtol=0, atol=0).passed


def test_integers_too_large_for_float64():
    assert not compare(np.array([2**60]), np.array([2**60 + 1]), rtol=0, atol=0).passed


def test_an_error_in_the_last_piece_of_a_large_array():
    want = np.ones(CHUNK + 5, np.float32)
    got = want.copy()
    got[-1] = 2
    assert compare(want, got, rtol=0, atol=0.5).tolerance_used == 2
