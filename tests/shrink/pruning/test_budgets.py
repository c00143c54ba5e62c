"""What `--prune` asks for, what its verdict rests on, and how it shares a budget."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnxfuse
from onnxfuse import InputError
from onnxfuse.cli import main
from onnxfuse.program.terms import Finding
from onnxfuse.shrink.pruning.fitting import Fitter
from tests.program.models import outputs_of
from tests.shrink.models import run, stored_types
from tests.shrink.pruning.models import feed_forward, feeds, two_blocks

UNSEEN = feeds(4000, 32, count=1, seed=99)[0]


@pytest.fixture(autouse=True)
def each_is_faster_than_the_last(speeds, tmp_path, monkeypatch):
    speeds(1.0, 1.5, rising=True)
    monkeypatch.chdir(tmp_path)


def agreement(model, result):
    return np.mean(run(model, **UNSEEN)[0].argmax(1) == run(result, **UNSEEN)[0].argmax(1))


def test_a_looser_budget_prunes_more_and_each_holds_on_unseen_rows():
    model, shares = two_blocks(classes=5), []
    for least in (0.98, 0.9):
        result, report = onnxfuse.optimize(model, prune=True, min_top1=least, inputs=feeds(150, 32))
        assert least <= agreement(model, result) < 1
        shares.append(report.shrink.pruning.work_kept)
        assert any("other kinds of input may suffer more" in each for each in report.notes)
    assert shares[1] < shares[0] < 0.8


def test_the_layer_that_matters_less_loses_more():
    report = onnxfuse.optimize(two_blocks(0.05), prune=True, max_error=0.03, inputs=feeds(64, 32))[
        1
    ]
    first, second = (each.after for each in report.shrink.pruning.layers)
    assert second <= first / 2


def test_no_fit_sees_the_examples_that_the_figures_are_of(monkeypatch):
    fitted, start = [], Fitter.__init__

    def watching(fitter, wide, groups, observer, folder):
        fitted.extend(row.tobytes() for case in observer.cases for row in case.feed["x"])
        start(fitter, wide, groups, observer, folder)

    monkeypatch.setattr(Fitter, "__init__", watching)
    model, (feed,) = two_blocks(), feeds(600, 32, count=1)
    result, report = onnxfuse.optimize(model, prune=True, max_error=0.2, inputs=[feed])
    rest = np.array([row for row in feed["x"] if row.tobytes() not in fitted])
    (want,), (got,) = run(model, x=rest), run(result, x=rest)
    worst = np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))
    assert len(rest) == 200 and report.shrink.error == pytest.approx(worst, rel=1e-3)
    assert "in 200 examples" in report.parity.message


def test_a_channel_that_only_held_out_examples_need_stays():
    (feed,), model = feeds(600, 32, count=1), feed_forward()
    up = next(onnx.numpy_helper.to_array(w) for w in model.graph.initializer if w.name == "up")
    feed["x"][-1] = 100 * up[:, 7]  # The last row is held out, and wakes a dead channel.
    result, _ = onnxfuse.optimize(model, prune=True, max_error=1e-3, inputs=[feed])
    np.testing.assert_allclose(run(result, **feed)[0], run(model, **feed)[0], atol=0.02)


@pytest.mark.parametrize("precision", ["auto", "int8-dynamic", "int8-static", "fp16", "int8"])
def test_it_shares_the_budget_with_a_precision(precision):
    model, options = two_blocks(classes=5), {"min_top1": 0.9, "inputs": feeds(150, 32)}
    result, report = onnxfuse.optimize(model, precision=precision, prune=True, **options)
    assert report.shrink.pruning.work_kept < 0.8 and agreement(model, result) >= 0.9
    assert {"int8", "float16"} & set(stored_types(result)) or not report.shrink.narrowed
    assert [each.work_kept for each in report.shrink.steps if each.kept] == [
        report.shrink.pruning.work_kept
    ]


def test_a_pruned_file_that_is_slower_than_the_precision_alone_is_not_kept(speeds):
    speeds(1.0, 2.0, rising=-1)
    options = {"precision": "int8-dynamic", "min_top1": 0.9, "inputs": feeds(150, 32)}
    report = onnxfuse.optimize(two_blocks(classes=5), prune=True, **options).report
    assert report.shrink.narrowed and report.shrink.pruning.work_kept == 1
    assert "Nothing was pruned, since no pruned file was clearly faster." in report.notes


def test_a_budget_that_leaves_nothing_to_prune_gives_the_exact_output():
    model = two_blocks()
    result, report = onnxfuse.optimize(model, prune=True, max_error=1e-6, inputs=feeds(64, 32))
    assert result == onnxfuse.optimize(model).model and not report.parity.is_lossy
    assert report.shrink.steps and not any(each.passed for each in report.shrink.steps)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give some hundreds with --inputs or --run"),
        ({"inputs": feeds(64, 32), "verify": False}, "cannot take --no-verify"),
        ({"inputs": feeds(1, 32, count=1)}, "needs about 90 real examples, .* and got 1$"),
        ({"inputs": feeds(5, 32)}, "needs about 90 real examples, .* and got 60"),
        ({"inputs": feeds(20, 32), "min_top1": 0.99}, r"needs about 1,\d\d\d real examples"),
        ({"inputs": feeds(90, 32, count=1)}, "about 96 real examples, to fit its narrowest"),
    ],
)
def test_too_few_examples_are_refused_with_the_number_that_would_do(options, words):
    with pytest.raises(InputError, match=words):
        onnxfuse.optimize(two_blocks(classes=5), "out.onnx", prune=True, **options)
    assert not Path("out.onnx").exists()


def test_auto_alone_never_prunes():
    report = onnxfuse.optimize(feed_forward(), precision="auto", inputs=feeds(64, 32)).report
    assert report.shrink.pruning is None


def test_a_program_supplies_the_examples_and_judges():
    onnx.save(model := two_blocks(classes=5), "a.onnx")
    x = feeds(1500, 32, count=1)[0]["x"]
    result, report = onnxfuse.optimize(
        "a.onnx", prune=True, evaluate=lambda path: outputs_of(path, x).argmax(1)
    )
    assert report.program.passed and report.shrink.pruning.work_kept < 0.8
    assert agreement(model, result) >= 0.95


@pytest.mark.parametrize(
    ("used", "excess", "is_miss"),
    [(0.9, 1.0, False), (0.9, 1.05, False), (0.9, 1.2, True), (0.0, 1.9, False), (0.0, 2.1, True)],
)
def test_a_score_vouches_only_for_so_much_error_on_held_out_calls(used, excess, is_miss):
    finding = Finding("--max-drop 1", "the score holds", False, used, used, True, {})
    assert finding.on_unseen_inputs(excess).is_miss == is_miss


def test_a_program_cannot_pass_a_model_that_only_knows_the_fitted_examples():
    """With hardly more rows than channels, a fit is near perfect on those rows alone."""
    onnx.save(two_blocks(), "a.onnx")
    x = feeds(105, 32, count=1)[0]["x"]
    exact = outputs_of("a.onnx", x)

    def score(path):
        return -float(np.linalg.norm(outputs_of(path, x) - exact, axis=1).mean())

    onnxfuse.optimize("a.onnx", "b.onnx", prune=True, evaluate=score, max_drop=0.08)
    want, got = (outputs_of(each, UNSEEN["x"]) for each in ("a.onnx", "b.onnx"))
    assert np.linalg.norm(got - want, axis=1).mean() <= 0.08 * 1.1


def test_a_folder_prunes_the_models_that_have_examples():
    Path("m").mkdir()
    onnx.save(feed_forward(), "m/fed.onnx")
    other = feed_forward()
    other.graph.input[0].name = other.graph.node[0].input[0] = other.graph.node[-1].input[0] = "z"
    onnx.save(other, "m/unfed.onnx")
    report = onnxfuse.optimize_folder("m", "out", prune=True, max_error=1e-3, inputs=feeds(64, 32))
    assert report.models["fed.onnx"].shrink.pruning.layers[0].after == 39
    assert report.models["unfed.onnx"].shrink is None
    assert "Not applied: --prune" in " ".join(report.models["unfed.onnx"].notes)


def test_the_summary_and_the_html_report_show_what_each_layer_kept():
    model = two_blocks(classes=5)
    model.graph.initializer[2].name = model.graph.node[3].input[1] = "<b>down</b>"
    onnx.save(model, "a.onnx")
    np.savez("x.npz", **feeds(1800, 32, count=1)[0])
    flags = "--prune --min-top1 0.9 --inputs x.npz --report r.html --report r.json"
    done = CliRunner().invoke(main, f"optimize a.onnx b.onnx {flags}")
    assert done.exit_code == 0 and " of 128 channels" in done.output
    assert "Precision" not in done.output and "600 of 1,800 examples that no fit saw" in done.output
    record = json.loads(Path("r.json").read_text("utf-8"))["shrink"]
    assert [each["before"] for each in record["pruning"]["layers"]] == [64, 64]
    page = Path("r.html").read_text("utf-8")
    assert "Share of the answers that change" in page and "What each layer kept" in page
    assert "&lt;b&gt;down" in page and "<b>down" not in page


def test_repeats_count_once():
    (feed,) = feeds(80, 32, count=1)
    repeated = np.random.default_rng(0).permutation(np.tile(feed["x"], (5, 1)))
    with pytest.raises(InputError, match=r"that differ, .* got 80$"):
        onnxfuse.optimize(two_blocks(), prune=True, max_error=0.02, inputs=[{"x": repeated}])


def test_a_text_is_one_example_however_it_is_padded():
    ids = np.random.default_rng(0).integers(1, 256, (50, 6))
    padded = (np.pad(ids, ((0, 0), each)) for each in ((0, 1), (0, 3), (0, 5)))
    inputs = [{"input_ids": each, "attention_mask": np.sign(each)} for each in padded]
    path = Path(__file__).parents[3] / "models" / "tiny_classifier.onnx"
    with pytest.raises(InputError, match=r"that differ, .* got 50$"):
        onnxfuse.optimize(path, prune=True, max_error=0.02, inputs=inputs)


def test_a_limit_on_the_worst_example_holds_on_ten_times_as_many():
    model = two_blocks(0.05)
    result, report = onnxfuse.optimize(model, prune=True, max_error=0.05, inputs=feeds(100, 32))
    want, got = (run(each, **UNSEEN)[0] for each in (model, result))
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert report.shrink.pruning.work_kept < 0.95 and errors.max() <= 0.05
