"""Which of several timed models is kept."""

import pytest

from onnxfuse.report.timing import Timing
from onnxfuse.run.race import winner


def lap(*speedups, spread=0.02):
    return [Timing("", 15, 1, 1, s, s - spread, s + spread, 0) for s in speedups]


@pytest.mark.parametrize(
    ("laps", "kept"),
    [
        ([lap(1, 1.3, 1.6, 1.4)], 2),
        ([lap(1.5, 1.3)], 0),
        ([lap(1, 1.3, spread=0.2)], 0),
        ([lap(1, 1.005, spread=0)], 0),
        ([lap(1, 2), lap(1, 0.9)], 1),
        ([lap(1, 1.2), lap(1, 0.5)], 0),
        ([lap(1)], 0),
    ],
)
def test_a_rival_wins_only_if_it_is_clearly_faster_over_all_inputs(laps, kept):
    assert winner(laps) == kept


def test_a_gain_may_be_too_small_to_be_worth_it():
    assert winner([lap(1, 1.04, spread=0)]) == 1
    assert winner([lap(1, 1.04, spread=0)], least_gain=1.05) == 0


def test_a_rival_that_is_slower_where_it_must_not_be_gives_way_to_the_next():
    assert winner([lap(1, 2, 1.5)], not_slower_in=[lap(1, 0.8, 0.99)]) == 2
