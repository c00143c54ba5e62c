import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest

from onnxfuse import rules
from onnxfuse.options import RunOptions
from onnxfuse.parity.reference import Reference
from onnxfuse.pipeline import recovery
from onnxfuse.report.timing import Benchmark, CaseTiming, Timing
from onnxfuse.run import runner
from onnxfuse.shrink import speed
from tests.support import networks
from tests.support.children import Children
from tests.support.quick import Quick
from tests.support.skips import StrictSkips

# These folders test how processes start and end, and which files they hold open.
OWN_CHILDREN = ("cli", "files", "run")

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of every test file")
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a skipped test, unless tests/support/skips.py lists it",
    )


def pytest_configure(config):
    if config.getoption("--quick"):
        config.pluginmanager.register(Quick())
    if config.getoption("--strict-skips"):
        config.pluginmanager.register(StrictSkips())


def pytest_collection_finish():
    """Else each full collection walks through all modules and all tests again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def children():
    yield (children := Children())
    children.close()


@pytest.fixture(autouse=True)
def shared_children(request, monkeypatch):
    if request.path.parent.name not in OWN_CHILDREN:
        monkeypatch.setattr(runner, "ChildProcess", request.getfixturevalue("children"))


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


@pytest.fixture(scope="module")
def reference_of(tmp_path_factory):
    """One Reference for each model builder, shared by a module's tests."""
    references = {}

    def get(build):
        if build not in references:
            path = networks.save(build(), tmp_path_factory.mktemp("original"))
            references[build] = Reference(path, RunOptions())
        return references[build]

    yield get
    for reference in references.values():
        reference.__exit__()


@pytest.fixture
def speeds(monkeypatch):
    """Sets the speed of the exact output and of each result, in place of the clock.

    With `rising`, each result is faster than the one before, or with -1 slower.
    """

    def fix(exact, narrow, spread=0.01, rising=0):
        def timings(models, _options, feeds, _pace):
            found = [1.0, exact, *(narrow + 0.5 * rising * n for n in range(len(models) - 2))]
            timed = [Timing("", 15, 1, 1, s, s - spread, s + spread, 0, []) for s in found]
            quick = SimpleNamespace(keep=lambda _feed: None, time=lambda _runs: [0.0])
            cases = [CaseTiming(label, timed, "onnxruntime 1.0") for label, _ in feeds(None, quick)]
            return Benchmark([], "", None, "1.0", cases)

        monkeypatch.setattr(speed, "race", timings)

    return fix
