"""Budgets of agreement, and what `auto` keeps."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse.cli import main
from onnxfuse.errors import InputError, ParityError
from onnxfuse.shrink.search.judges import Judges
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


def test_with_too_few_examples_the_values_must_stay_near_too():
    given = {"precision": "int4", "min_top1": 0.9}
    few, many = (
        onnxfuse.optimize(ending_in("y = Softmax(h)"), inputs=examples(rows), **given).report
        for rows in (2, 200)
    )
    assert few.shrink.error <= 0.05 < many.shrink.error
    assert [any("too few" in note for note in each.notes) for each in (few, many)] == [True, False]


def test_with_too_few_examples_auto_does_not_go_to_four_bits(speeds):
    speeds(1.0, 1.8)
    for count, is_tried in ((1, False), (13, False), (120, True)):
        steps, proto = [], ending_in("y = Softmax(h)")
        options = {"min_top1": 0.8, "inputs": examples(1, count), "progress": steps.append}
        onnxfuse.optimize(proto, precision="auto", **options)
        assert ("Preparing int4" in steps) == is_tried


@pytest.mark.parametrize(("budget", "is_tried"), [(0.011, False), (0.3, True)])
def test_auto_tries_four_bits_only_if_eight_leave_room(speeds, budget, is_tried):
    speeds(1.0, 1.8)
    steps, proto = [], ending_in("y = MatMul(h, w)")
    options = {"max_error": budget, "inputs": examples(1, 40), "progress": steps.append}
    onnxfuse.optimize(proto, precision="auto", **options)
    assert ("Preparing int4" in steps) == is_tried


def test_a_hopeless_file_is_not_run_on_every_example(monkeypatch):
    counts, mark = [], Judges.mark

    def counting(judges, path):
        ((_, marks),) = marked = mark(judges, path)
        counts.append(len(next(iter(marks.by_term.values()))))
        return marked

    monkeypatch.setattr(Judges, "mark", counting)
    options = {"precision": "int8", "max_error": 0.05, "inputs": examples(4, 16)}
    steps = onnxfuse.optimize(one_sensitive_weight(), **options).report.shrink.steps
    assert counts[0] == 2 and not steps[0].passed
    assert {count for count, step in zip(counts, steps, strict=True) if step.passed} == {16}


@pytest.mark.parametrize(
    ("last", "output", "inputs", "flags", "offer"),
    [
        ("y = Softmax(h)", "y", examples(50), {"--min-top1 0.95"}, None),
        ("y = LpNormalization(h)", "y", examples(50), {"--min-cosine 0.99"}, None),
        ("y = Tanh(h)", "y", examples(50), {"--max-error 0.05"}, "--min-top1"),
        ("logits = Neg(h)", "logits", examples(50), {"--max-error 0.05"}, "--min-top1"),
        ("hidden = Neg(h)", "hidden", examples(50), {"--max-error 0.05"}, "--min-cosine"),
        ("y = Sigmoid(h)", "y", examples(50), {"--max-error 0.05", "--min-top1 0.95"}, None),
        ("y = Softmax(h)", "y", [], {"--max-error 0.05"}, None),
    ],
)
def test_without_a_budget_only_evidence_picks_one(last, output, inputs, flags, offer):
    report = onnxfuse.optimize(ending_in(last, output), precision="int4", inputs=inputs).report
    assert {each.flag for each in report.parity.figures if each.is_default} == flags
    offers = [each.split()[0] for each in report.suggestions if each.startswith("--min")]
    assert offers == [offer] * bool(offer)


def test_rows_quantize_alike_from_one_file_and_from_several():
    x = normal(60, 64, scale=0.05)
    one, several = (
        onnxfuse.optimize(ending_in("y = Neg(h)"), precision="int8-static", inputs=inputs)
        for inputs in ({"x": x}, [{"x": x[:30]}, {"x": x[30:]}])
    )
    assert ops(one.model) == ops(several.model) and ops(one.model)["QuantizeLinear"]
    assert one.report.shrink.error == pytest.approx(several.report.shrink.error, rel=0.2)
    assert "20 of the 60 examples were held out, to judge by." in one.report.parity.notes


@pytest.mark.parametrize("precision", ["int8-dynamic", "int8-static"])
@pytest.mark.parametrize("row", [0, 59])
def test_one_nan_row_is_named_and_stops_nothing(precision, row):
    x = normal(60, 64)
    x[row, 3] = np.nan
    proto = ending_in("y = Neg(h)")
    report = onnxfuse.optimize(proto, precision=precision, inputs={"x": x}).report
    assert report.shrink.narrowed == 1
    assert any("1 of 1 layers" in note for note in report.notes)
    assert any(f"NaN for input 1, row {row}," in note for note in report.parity.notes)


def test_examples_keep_their_origins_and_noise_stays_noise_after_an_edit(tmp_path):
    np.savez(rows := tmp_path / "rows.npz", x=normal(90, 64))
    proto, given = ending_in("n = Neg(h)  p = MatMul(n, w)  y = Softmax(p)"), {"precision": "int4"}
    real = onnxfuse.optimize(proto, renames={"y": "z"}, inputs=rows, **given).report.parity
    assert all("rows.npz, row" in each.worst for each in real.figures)
    noise = onnxfuse.optimize(proto, start_at="n", **given).report
    assert (noise.shrink.max_error, noise.shrink.min_top1) == (0.05, None)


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
