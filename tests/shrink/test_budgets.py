"""Budgets of agreement, and what `auto` keeps."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.errors import InputError, ParityError
from onnxfuse.report.timing import Timing
from onnxfuse.shrink import narrowing
from tests.shrink.models import normal, one_sensitive_weight, ops, parse, run, two_layers


def examples(rows, count=6):
    return [{"x": normal(rows, 64, seed=10 + seed)} for seed in range(count)]


def ending_in(last, output="y"):
    text = f"g (float[N, 64] x) => (float[N, 64] {output}) {{ h = MatMul(x, w)  {last} }}"
    return parse(text, w=normal(64, 64, scale=0.3))


def sensitive_classifier():
    proto = one_sensitive_weight()
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "logits"
    return proto


@pytest.fixture
def speeds(monkeypatch):
    """Sets the speed of the exact output and of each result, in place of the clock."""

    def fix(exact, narrow, spread=0.01):
        def timings(models, _options, feeds, _pace):
            found = [1.0, exact, *[narrow] * (len(models) - 2)]
            timed = [Timing("", 15, 1, 1, s, s - spread, s + spread, 0, []) for s in found]
            return [timed] * len(feeds())

        monkeypatch.setattr(narrowing, "race", timings)

    return fix


def test_agreement_holds_on_inputs_that_the_search_never_saw():
    proto, x = sensitive_classifier(), normal(2000, 64, seed=99)
    result, report = onnxfuse.optimize(
        proto, precision="int8-dynamic", min_top1=0.9, inputs=examples(200)
    )
    assert report.shrink.max_error is None and report.shrink.top1 >= 0.9
    assert not report.shrink.steps[0].passed
    assert np.mean(run(proto, x=x)[0].argmax(1) == run(result, x=x)[0].argmax(1)) >= 0.9
    assert not any("too few" in note for note in report.notes)


def test_every_limit_that_is_given_holds():
    proto, given = sensitive_classifier(), {"precision": "int4", "inputs": examples(200)}
    loose = onnxfuse.optimize(proto, min_top1=0.5, **given).report.shrink
    tight = onnxfuse.optimize(proto, min_top1=0.5, max_error=0.02, **given).report.shrink
    assert tight.error <= 0.02 < loose.error


def test_a_cosine_budget_bounds_each_row():
    proto = ending_in("y = LpNormalization(h)")
    report = onnxfuse.optimize(
        proto, precision="int4", min_cosine=0.999, inputs=examples(50)
    ).report
    assert 0.999 <= report.shrink.least_cosine < 1
    assert report.shrink.steps[0].least_cosine < 0.999


def test_too_few_held_out_results_are_called_so():
    proto = ending_in("y = Softmax(h)")
    report = onnxfuse.optimize(proto, precision="int8", min_top1=0.9, inputs=examples(4)).report
    assert any("of 8 results agree. That is too few" in note for note in report.notes)


@pytest.mark.parametrize(
    ("last", "inputs", "flag"),
    [
        ("y = Softmax(h)", examples(50), "--min-top1 0.95"),
        ("y = LpNormalization(h)", examples(50), "--min-cosine 0.99"),
        ("y = Tanh(h)", examples(50), "--max-error 0.05"),
        ("y = Softmax(h)", [], "--max-error 0.05"),
    ],
)
def test_without_a_budget_the_outputs_kind_picks_one(last, inputs, flag):
    report = onnxfuse.optimize(ending_in(last), precision="int4", inputs=inputs).report
    assert any(note.startswith("No budget") and f"{flag}." in note for note in report.notes)


@pytest.mark.parametrize("limit", [{"min_top1": 0}, {"min_top1": 95}, {"min_cosine": float("nan")}])
def test_a_limit_out_of_range_is_refused(limit):
    with pytest.raises(InputError, match=next(iter(limit)).replace("_", "-")):
        onnxfuse.optimize(two_layers(), precision="int8", **limit)


def test_auto_keeps_what_is_clearly_faster(speeds):
    speeds(1.0, 1.8)
    result, report = onnxfuse.optimize(two_layers(), precision="auto", inputs=examples(50))
    assert (report.shrink.speedup, report.shrink.exact_speedup) == (1.8, 1.0)
    assert [step.kept for step in report.shrink.steps] == [True]
    assert report.shrink.narrowed == 2 and not ops(result)["MatMul"]


@pytest.mark.parametrize(("narrow", "spread"), [(0.8, 0.01), (1.22, 0.001), (1.5, 0.3)])
def test_auto_is_never_slower_than_the_exact_output(speeds, narrow, spread):
    speeds(1.2, narrow, spread)
    result, report = onnxfuse.optimize(two_layers(), precision="auto", inputs=examples(50))
    assert result == onnxfuse.optimize(two_layers()).model
    assert (report.shrink.narrowed, report.shrink.speedup) == (0, 1.2)
    assert report.parity.status == "passed"


def test_a_budget_that_nothing_meets_fails_a_mode_but_not_auto():
    given = {"max_error": 1e-7, "inputs": examples(50)}
    with pytest.raises(ParityError, match="nothing can be narrowed"):
        onnxfuse.optimize(two_layers(), precision="int8-dynamic", **given)
    assert onnxfuse.optimize(two_layers(), precision="auto", **given).report.shrink.narrowed == 0


def test_the_html_report_plots_the_steps_and_names_stay_text(speeds, tmp_path):
    speeds(1.0, 1.4)
    proto = one_sensitive_weight()
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = "<script>plus"
    onnx.save(proto, source := tmp_path / "in.onnx")
    flags = ["--precision", "int8-dynamic", "--dry-run", "--report", str(tmp_path / "r.html")]
    result = CliRunner().invoke(main, ["optimize", str(source), *flags])
    assert result.exit_code == 0 and "1.40x the original's" in result.output
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "Speed against error" in page and page.count("<circle") >= 3
    assert "&lt;script&gt;plus" in page and "<script>plus" not in page
