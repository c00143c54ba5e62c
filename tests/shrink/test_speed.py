"""A speed comes with its runtime, and a result that is slower or undecided says so."""

import pytest

import onnxfuse
from onnxfuse.errors import InputError
from onnxfuse.render.search import speed_entries
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from tests.shrink.test_fast_forms import SIZES, many_rows
from tests.support.graphs import Graph


def report_of(precision, **options):
    g = Graph()
    model = g.model(many_rows(g), sizes=SIZES)
    options |= {"precision": precision, "max_error": 0.3, "inputs": g.feeds(SIZES)}
    return onnxfuse.optimize(model, **options).report


@pytest.fixture
def only_openvino_gains(monkeypatch):
    def time(session, runs, **_):
        gain = 3 if session.runner.runtime == "openvino" else 0.5
        return [0.01 / (gain if session.slot == 2 else 1)] * runs

    monkeypatch.setattr(Session, "time", time)
    monkeypatch.setattr(Runner, "is_busy", lambda *_: False)


@pytest.mark.parametrize(
    ("runtimes", "place", "is_narrowed"),
    [
        (["openvino"], "openvino", True),
        (["onnxruntime"], "onnxruntime", False),
        (["openvino", "onnxruntime"], "openvino", False),
    ],
)
def test_auto_is_timed_in_each_named_runtime(only_openvino_gains, runtimes, place, is_narrowed):
    pytest.importorskip("openvino")
    shrink = report_of("auto", runtimes=runtimes).shrink
    assert bool(shrink.narrowed) == is_narrowed
    assert f", in {place} " in dict(speed_entries(shrink))["Speed"]


def test_a_runtime_that_refuses_the_original_gives_way(monkeypatch):
    pytest.importorskip("openvino")
    load = Session.load

    def refusing(session):
        if (failure := load(session)) or session.runner.runtime != "openvino":
            return failure
        raise InputError("it has no such op")

    monkeypatch.setattr(Session, "load", refusing)
    report = report_of("int8-static", runtimes="openvino")
    assert report.shrink.timed_in.startswith("onnxruntime")
    assert "Nothing was timed in openvino, since it has no such op." in report.notes


def test_a_runtime_that_is_not_installed_is_named(speeds):
    speeds(1.0, 2.0)
    notes = report_of("auto", runtimes="onnxruntime-web").notes
    assert any(each.startswith("Nothing was timed in onnxruntime-web") for each in notes)


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static", "int4"])
@pytest.mark.parametrize(("narrow", "is_said"), [(1.1, True), (1.5, False), (3.0, False)])
def test_a_mode_that_is_slower_than_the_exact_output_says_so(speeds, precision, narrow, is_said):
    speeds(1.5, narrow)
    notes = " ".join(report_of(precision).notes)
    assert ("slower than the exact output: 0.73x" in notes) == is_said


def test_a_slow_batch_is_timed_on_its_first_rows(monkeypatch):
    monkeypatch.setattr(Session, "time", lambda _session, runs, **_: [0.5] * runs)
    assert report_of("int8-dynamic").shrink.timed_on == "1 row of input 2"


def test_a_provider_that_is_missing_is_not_timed_on_the_cpu():
    report = report_of("int8-static", provider="tensorrt")
    assert report.shrink.speedup is None and "It was not timed" in " ".join(report.notes)


@pytest.mark.parametrize(("spread", "is_said"), [(0.4, True), (0.02, False)])
def test_a_timing_that_cannot_decide_says_so(speeds, spread, is_said):
    speeds(1.0, 1.02 + spread, spread)
    report = report_of("auto")
    assert not report.shrink.narrowed
    assert ("could not decide" in " ".join(report.notes)) == is_said
