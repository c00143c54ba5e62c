"""A seeded sample of generated models. `scripts/fuzz.py` runs many more."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from onnxfuse.verify import Runner
from tests.generated.models import generate
from tests.generated.trial import trial
from tests.support.judge import TARGETS


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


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
def test_a_generated_model_keeps_its_results(target, runner, random):
    original, flags = generate(random)
    report = trial(original, runner, target=target, **flags)
    assert flags if report is None else report.left_out == []
