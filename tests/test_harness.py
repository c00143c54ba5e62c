"""The suite's own tools, where a fault would make other tests pass in silence."""

import os

import numpy as np
import pytest

from onnxfuse.run import runner
from onnxfuse.run.session import Session
from tests.support import skips
from tests.support.children import Children
from tests.support.networks import parse
from tests.support.quick import Quick

SKIPS = {
    "marked": "@pytest.mark.skip(reason='why')\ndef test_a(): pass",
    "called": "def test_a(): pytest.skip('why')",
    "in a fixture": "@pytest.fixture\ndef a(): pytest.skip('why')\ndef test_a(a): pass",
    "whole file": "pytest.importorskip('absent', reason='why')",
    "expected to fail": "@pytest.mark.xfail(reason='why')\ndef test_a(): assert 0",
}


def outcome(pytester, source):
    pytester.makepyfile(
        test_it=f"import pytest\ndef test_fine(): pass\n{source}", test_more="def test_fine(): pass"
    )
    return pytester.inline_run(plugins=[skips.StrictSkips()]).ret


@pytest.mark.parametrize("kind", SKIPS)
@pytest.mark.parametrize("listed", [("test_it", "why"), ("test_it", "other"), ("other", "why")])
def test_only_a_listed_skip_passes(kind, listed, pytester, monkeypatch):
    for name in ("ALLOWED", "ALLOWED_ON_WINDOWS"):
        monkeypatch.setattr(skips, name, [listed])
    assert (outcome(pytester, SKIPS[kind]) == pytest.ExitCode.OK) == (listed == ("test_it", "why"))


def test_a_test_with_no_cases_fails(pytester):
    source = "@pytest.mark.parametrize('a', [])\ndef test_a(a): pass"
    assert outcome(pytester, source) == pytest.ExitCode.TESTS_FAILED


def test_the_quick_tier_samples_every_file(pytester):
    cases = "import pytest\n@pytest.mark.parametrize('x', [1, 2])\ndef test_a(x): pass\n"
    slow = "@pytest.mark.slow\ndef test_b(): pass\n"
    pytester.makeini("[pytest]\nmarkers = slow")
    pytester.makepyfile(
        test_x=f"{cases}{slow}def test_c(): pass\ndef test_d(): pass", test_y="def test_e(): pass"
    )
    passed = pytester.inline_run(plugins=[Quick()]).listoutcomes()[0]
    assert [each.head_line for each in passed] == ["test_a[1]", "test_d", "test_e"]


def test_a_child_is_lent_again_without_its_models_and_only_in_the_same_environment(monkeypatch):
    monkeypatch.setattr(runner, "ChildProcess", children := Children())
    model = parse("(float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString()
    feed, seen = {"x": np.ones(1, np.float32)}, []
    for value in ("a", "a", "b"):
        monkeypatch.setitem(os.environ, "SOME_VARIABLE", value)
        with runner.Runner() as lent:
            assert lent.call("run", "run", 0, feed, False).cause == "error"
            assert Session(lent, model).run(feed)["y"] == -1
            seen.append(lent._child._child)
    children.close()
    assert seen[0] is seen[1] and seen[1] is not seen[2]
