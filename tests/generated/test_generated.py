"""A seeded sample of generated models. `scripts/fuzz.py` runs many more."""

from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from onnxfuse.run.runner import Runner
from tests.generated.models import generate
from tests.generated.trial import trial
from tests.support.judge import TARGETS

# Seeds of `scripts/fuzz.py --rotate`. They name other models once the generator changes.
ONCE_WRONG = (1002, 3157, 3732, 3941, 4063, 4461, 5208, 6105, 8755, 9150, 11048, 11690, 11718)
ONCE_WRONG += (13755, 14348, 15585, 18867, 20087)


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_a_generated_model_keeps_its_results(target, runner, random):
    try:
        original, flags = generate(random)
    except Fail:  # onnxruntime refuses about one model in a thousand.
        reject()
    report = trial(original, runner, target=target, **flags)
    assert flags if report is None else report.left_out == []


@pytest.mark.parametrize("seed", [*range(90), 906])
def test_a_generated_vision_model_keeps_its_results(seed, runner):
    original, flags = generate(Random(seed), for_vision=True)
    report = trial(original, runner, target=TARGETS[seed % len(TARGETS)], **flags)
    assert flags if report is None else report.left_out == []


@pytest.mark.parametrize("seed", ONCE_WRONG)
def test_a_generated_model_that_once_went_wrong(seed, runner):
    original, flags = generate(Random(seed))
    report = trial(original, runner, target=TARGETS[seed % len(TARGETS)], **flags)
    assert flags if report is None else report.left_out == []
