"""`optimize` with a program: what it saves, and how often the program runs."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse import GateError, InputError, ParityError, UnverifiableError
from tests.program.models import layers, outputs_of, rows, save

X = rows(600)


@pytest.fixture(autouse=True)
def untimed(speeds):
    speeds(1, 2)


class Watched:
    """Remembers what each run's model gave."""

    def __init__(self, answer):
        self.answer, self.seen = answer, []

    def __call__(self, path):
        self.seen.append(y := outputs_of(path, X))
        return self.answer(y)


def error(y, exact):
    return float(np.linalg.norm(y - exact) / np.linalg.norm(exact))


def sensitive(exact):
    """A score that falls by a point for each thousandth of error."""
    return Watched(lambda y: 100 - 1000 * error(y, exact))


def test_an_exact_run_is_checked_on_the_programs_calls(cli, program):
    layers("a.onnx")
    code = """x = np.random.default_rng(0).standard_normal((9, 64), np.float32)
print(*ort.InferenceSession("a.onnx").run(None, {"x": x})[0], sep="\\n")"""
    done = cli("optimize", "a.onnx", "b.onnx", "--run", program(code))
    assert done.exit_code == 0 and "lines stay the same" in done.output
    assert "1 output on 1 input" in done.output and Path("b.onnx").exists()


@pytest.mark.parametrize("precision", ["auto", "int8", "int8-static"])
def test_the_saved_result_is_one_that_the_program_accepts(precision):
    watched = Watched(lambda y: y.argmax(1))
    report = onnxfuse.optimize(
        layers("a.onnx"), "b.onnx", precision=precision, evaluate=watched
    ).report
    kept = np.mean(outputs_of("b.onnx", X).argmax(1) == watched.seen[0].argmax(1))
    assert report.shrink.narrowed and 0.95 <= kept == report.program.same_lines / 600
    assert report.program.runs == len(watched.seen) <= 6 and report.shrink.max_error is None
    assert any(
        np.array_equal(watched.seen[-1], outputs_of(each, X)) for each in ("a.onnx", "b.onnx")
    )
    assert "200 of the 600 examples were held out, to judge by." in report.parity.notes


def test_after_a_miss_less_is_narrowed():
    exact = outputs_of(layers("a.onnx"), X)
    onnxfuse.optimize("a.onnx", "all.onnx", precision="int8", max_error=1)
    limit = 1000 * error(outputs_of("all.onnx", X), exact) * 0.75
    watched = sensitive(exact)
    report = onnxfuse.optimize(
        "a.onnx", "b.onnx", precision="int8", evaluate=watched, max_drop=limit
    ).report
    assert 0 < 1000 * error(outputs_of("b.onnx", X), exact) <= limit
    assert report.shrink.narrowed and 4 < len(watched.seen) <= 7


def test_if_nothing_is_accepted_auto_stays_exact_and_another_mode_fails():
    watched = sensitive(exact := outputs_of(layers("a.onnx"), X))
    report = onnxfuse.optimize(
        "a.onnx", "b.onnx", precision="auto", evaluate=watched, max_drop=0.01
    ).report
    assert not report.shrink.narrowed and error(outputs_of("b.onnx", X), exact) < 1e-5
    assert len(watched.seen) <= 7

    watched = sensitive(exact)
    with pytest.raises(ParityError, match=r"misses --max-drop 0\.01") as caught:
        onnxfuse.optimize("a.onnx", "c.onnx", precision="int8", evaluate=watched, max_drop=0.01)
    assert not Path("c.onnx").exists() and np.array_equal(watched.seen[-1], exact)
    assert caught.value.report.program.runs == len(watched.seen) <= 7


def test_the_program_replaces_a_default_and_not_a_limit_of_the_users():
    exact = outputs_of(layers("a.onnx", width=128), x := rows(300, 128))

    def worst(**limits):
        def score(path):
            return -error(outputs_of(path, x), exact)

        onnxfuse.optimize(
            "a.onnx", "b.onnx", precision="int4", evaluate=score, max_drop=0.4, **limits
        )
        errors = np.linalg.norm(outputs_of("b.onnx", x) - exact, axis=1)
        return np.max(errors / np.linalg.norm(exact, axis=1))

    assert worst() > 0.1 > worst(max_error=0.05)


@pytest.mark.parametrize("keywords", [{"dry_run": True}, {"max_size": 1}])
def test_a_result_that_is_not_saved_is_not_the_last_to_run(keywords):
    watched = Watched(lambda y: y.argmax(1))
    try:
        onnxfuse.optimize(
            layers("a.onnx"), "b.onnx", precision="int8", evaluate=watched, **keywords
        )
    except GateError:
        assert "max_size" in keywords
    assert np.array_equal(watched.seen[-1], watched.seen[0]) and len(watched.seen) > 4


def test_a_program_without_results_needs_another_budget():
    silent = Watched(lambda y: None)
    with pytest.raises(UnverifiableError, match="give a budget such as --max-error"):
        onnxfuse.optimize(layers("a.onnx"), precision="int8", evaluate=silent)
    report = onnxfuse.optimize("a.onnx", precision="int8", evaluate=silent, max_error=0.1).report
    assert report.shrink.narrowed and not report.program.judged


def test_a_program_is_not_run_for_a_job_that_is_refused_anyway():
    watched = Watched(lambda y: y)
    for keywords in ({"verify": False}, {"disable": ["no-such-rule"]}, {"output": "b.json"}):
        with pytest.raises(InputError):
            onnxfuse.optimize(layers("a.onnx"), evaluate=watched, **keywords)
    Path("broken.onnx").write_text("<html>")
    with pytest.raises(InputError, match=r"broken\.onnx"):
        onnxfuse.optimize("broken.onnx", evaluate=watched)
    assert not watched.seen


def test_a_folder_spends_its_budget_where_the_time_goes(monkeypatch):
    layers("m/slow.onnx", outputs=64), layers("m/quick.onnx", seed=2), layers("m/idle.onnx", seed=3)

    def chain(folder):
        slow = ort.InferenceSession(f"{folder}/slow.onnx")
        *_, middle = (slow.run(None, {"x": X})[0] for _ in range(200))
        return outputs_of(f"{folder}/quick.onnx", middle)

    exact = chain("m")
    onnxfuse.optimize_folder("m", "all", precision="int8", max_error=1)
    limit = error(chain("all"), exact) * 0.85
    monkeypatch.setattr("onnxfuse.program.program.MOST_CALLS", 2)
    report = onnxfuse.optimize_folder(
        "m",
        "out",
        precision="int8",
        evaluate=lambda path: -error(chain(path), exact),
        max_drop=limit,
    )
    assert error(chain("out"), exact) <= limit and report.program.passed
    sizes = {name: each.after.bytes / each.before.bytes for name, each in report.models.items()}
    assert (
        sizes["slow.onnx"] < 0.35 < sizes["quick.onnx"]
        and report.models["idle.onnx"].shrink is None
    )
    assert "so it stays exact" in report.models["idle.onnx"].notes[0]


def test_few_lines_get_the_most_exact_integers():
    def forms(count):
        x, model = rows(count, 128), layers("a.onnx", width=128)
        _, report = onnxfuse.optimize(
            model, precision="auto", evaluate=lambda path: outputs_of(path, x).argmax(1)
        )
        return " ".join(report.notes)

    few, many = forms(12), forms(600)
    assert "per token" in few and "one scale" not in few and "one scale" in many


def test_an_output_that_the_program_never_asks_for_does_not_hold_the_search_back():
    # Any narrowing changes `gap` beyond recognition.
    text = """g (float[n,64] x) => (float[n,64] y, float[n,64] gap) {
        y = MatMul(x, w) z = Mul(y, many) gap = Sin(z) }"""
    save(text, "a.onnx", w=rows(64, seed=2), many=[1000])

    def labels(path):
        return ort.InferenceSession(path).run(["y"], {"x": X})[0].argmax(1)

    report = onnxfuse.optimize("a.onnx", precision="int8", evaluate=labels).report
    assert report.after.bytes < report.before.bytes / 3
    assert "The program never asks for gap, so no budget holds there." in report.notes
