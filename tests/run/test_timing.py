import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from onnxfuse.errors import InputError
from onnxfuse.options import RunOptions
from onnxfuse.pipeline.bench import bench
from onnxfuse.run import child
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.timing import FEWEST_ROUNDS, speedup
from tests.support import networks


def test_every_model_is_timed_on_every_input(tmp_path):
    paths = [networks.save(networks.convnet(), tmp_path, name) for name in ("a", "b")]
    inputs = [{"image": np.ones((batch, 3, 8, 8), np.float32)} for batch in (1, 2)]
    result = bench(paths, RunOptions(inputs=inputs), threads=1, profile=True, seconds=0)
    assert [case.label for case in result.cases] == ["input 1", "input 2"]
    first, second = result.cases[0].timings
    assert (first.model, second.model) == tuple(map(str, paths))
    assert first.speedup_low == first.speedup == first.speedup_high == 1
    assert second.speedup_low <= second.speedup <= second.speedup_high
    assert 0 < second.median_ms <= second.p95_ms
    assert second.runs >= FEWEST_ROUNDS
    assert sum(op.calls for op in second.ops if "Conv" in op.op_type) == 3
    assert sum(op.share for op in second.ops) == pytest.approx(1)
    assert json.loads(json.dumps(result.to_dict()))["schema_version"] == 1


def test_invented_input_follows_the_flags(tmp_path):
    path = networks.save(networks.encoder(), tmp_path)
    (case,) = bench([path], RunOptions(dims={"seq": 20}), seconds=0).cases
    assert "seq=20" in case.label
    assert case.timings[0].ops == []


def test_the_ratio_ignores_a_slow_spell_of_the_machine():
    rng = np.random.default_rng(0)
    spell = np.repeat([1.0, 3.0], 20)
    ratio, low, high = speedup(2 * spell * rng.normal(1, 0.02, 40), spell * rng.normal(1, 0.02, 40))
    assert 1.9 < low < ratio < high < 2.1


@pytest.fixture
def machine(monkeypatch):
    """Sets what each look at the machine finds, and makes the two clocks disagree."""

    def fix(*busy):
        looks = iter(busy)
        monkeypatch.setattr(Runner, "is_busy", lambda *_: next(looks))

    def time(session, runs, *, on_cpu=False):
        assert session.threads == 1 or not on_cpu
        return [0.01 if session.slot else 0.024 if on_cpu else 0.11] * runs

    monkeypatch.setattr(Session, "time", time)
    return fix


@pytest.mark.parametrize(
    ("busy", "threads", "ratio", "note"),
    [
        ([False, False], None, 11, None),
        ([True], None, 2.4, "CPU time"),
        ([False, True], 1, 2.4, "CPU time"),
        ([True], 2, 11, "far off"),
    ],
)
def test_a_busy_machine_is_timed_in_cpu_time(tmp_path, machine, busy, threads, ratio, note):
    machine(*busy)
    paths = [networks.save(networks.convnet(), tmp_path, name) for name in ("a", "b")]
    result = bench(paths, RunOptions(), threads=threads, seconds=0)
    assert result.cases[0].timings[1].speedup == pytest.approx(ratio)
    assert [note in each for each in result.notes] == [True] * bool(note)
    assert result.threads == (1 if note == "CPU time" else threads)


def test_cpu_time_leaves_out_the_waiting(monkeypatch):
    now = {"wall": 0.0, "cpu": 0.0}

    def run():
        now["wall"] += 0.05
        now["cpu"] += 0.002

    def coarse():
        return now["cpu"] // 0.016 * 0.016

    clocks = SimpleNamespace(perf_counter=lambda: now["wall"], process_time=coarse)
    monkeypatch.setattr(child, "time", clocks)
    monkeypatch.setattr(child, "_cpu_tick", lambda: 0.016)
    sessions = child.Sessions()
    sessions._sessions[0] = SimpleNamespace(prepare=lambda _feed: run)
    sessions.keep_feed(0, {})
    assert sessions.time(0, 2) == pytest.approx([0.05] * 2)
    assert sessions.cpu_time(0, 2) == pytest.approx([0.002] * 2, rel=0.06)


@pytest.mark.parametrize(("noise", "spells"), [(0.01, 1), (0.9, 3)])
def test_timing_goes_on_while_it_cannot_decide(tmp_path, monkeypatch, noise, spells):
    turns = itertools.cycle([1 - noise, 1, 1 + noise, 1 + noise, 1 - noise])
    monkeypatch.setattr(Runner, "is_busy", lambda *_: False)
    monkeypatch.setattr(
        Session, "time", lambda own, runs, **_: [next(turns) if own.slot else 1.0] * runs
    )
    paths = [networks.save(networks.convnet(), tmp_path, name) for name in ("a", "b")]
    (case,) = bench(paths, RunOptions(), seconds=0).cases
    assert case.timings[1].runs == spells * FEWEST_ROUNDS


def test_a_model_that_does_not_take_the_input_is_named(tmp_path):
    paths = [
        networks.save(networks.gated(), tmp_path),
        networks.save(networks.convnet(), tmp_path, "b"),
    ]
    with pytest.raises(InputError, match=r"b\.onnx does not run"):
        bench(paths, RunOptions(), seconds=0)
