"""A seeded sample of damaged models. `scripts/mutations.py --budgets` runs many more."""

import pytest

from scripts.mutation.budgets import pictures, rows, sequences
from scripts.mutation.budgets.trials import Subject


@pytest.mark.parametrize(
    ("task", "damage", "degree"),
    [
        (rows.RareClass, "rare class lost", 0.5),
        (rows.Topics, "weaker scores", 0.7),
        (rows.Reranker, "top shuffled", 0.35),
        (rows.Regressor, "small column lost", 0.1),
        (sequences.Tagger, "background preferred", 0.35),
        (sequences.Recogniser, "one label lost", 0.5),
        (pictures.Segmenter, "one label lost", 0.5),
        (pictures.DetectorHead, "weaker scores", 1.0),
    ],
)
def test_a_budget_follows_the_metric_of_the_task(task, damage, degree):
    subject = Subject(task)
    harmless, broken = (subject.trial(damage, each) for each in (0.0003, degree))
    assert (harmless.is_broken, harmless.status) == (False, "passed"), harmless
    assert (broken.is_broken, broken.status) == (True, "failed"), broken
