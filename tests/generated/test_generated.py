"""A seeded sample of generated models. `scripts/fuzz.py` runs many more."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.generated.models import generate
from tests.support.judge import NEWEST, TARGETS


@pytest.mark.parametrize("target", TARGETS)
@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_a_generated_model_keeps_its_results(target, random):
    original = generate(random)
    # This raises unless the results are equal, the checker passes and a second run is idle.
    model, _ = original.optimize(target=target, runtimes=random.choice([(), NEWEST]))
    assert not any(function.overload for function in model.functions)
