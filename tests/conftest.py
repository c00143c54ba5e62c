from dataclasses import replace

import pytest

from onnxfuse import rules
from onnxfuse.pipeline import recovery


@pytest.fixture(autouse=True)
def no_recovery(monkeypatch):
    """A rewrite that fails its check fails the test, where a user's run would go on without it."""
    monkeypatch.setattr(recovery, "MAX_ROUNDS", 0)


@pytest.fixture
def plant(monkeypatch):
    """Put a rule ahead of all other fusions, in place of any of its name."""

    def plant(rule):
        kept = [[each for each in stage if each.name != rule.name] for stage in rules.RECOGNISE]
        monkeypatch.setattr(rules, "RECOGNISE", ([rule], *kept))

    return plant


@pytest.fixture
def tanh_for_erf(plant):
    """A gelu rule that swaps the two forms, which differ by less than 5e-4."""
    right = rules.activation.gelu

    def wrong(node, build):
        replaced = right.rewrite(node, build)
        return replaced and {
            old: build.copy(new.producer(), new.producer().inputs, approximate="tanh").outputs[0]
            for old, new in replaced.items()
        }

    plant(replace(right, rewrite=wrong))
