"""What the summaries say."""

import pytest

from onnxfuse.render.inspection import inspection_summary
from onnxfuse.render.optimization import optimization_summary
from onnxfuse.render.parity import parity_report, parity_summary
from onnxfuse.render.terminal import to_terminal
from onnxfuse.render.timing import timing_summary
from onnxfuse.render.wording import clip, size
from tests.render import records


def summary(report, **options):
    return to_terminal(optimization_summary(report, **options))


def exact_summary(**fields):
    return summary(records.report(shrink=None, **fields))


def test_the_last_line_is_the_whole_verdict_on_a_narrow_terminal():
    verdict = "Verified and saved, in words that are too many for one line of forty."
    text = to_terminal(optimization_summary(records.report(verdict=verdict)), width=40)
    assert text.splitlines()[-1] == verdict


def test_nodes_are_counted_in_the_file_and_inlined():
    assert "182 → 31 in the file, 182 → 64 once functions are inlined" in exact_summary()


def test_wrappers_are_said_to_be_no_faster():
    assert "10 gemm-bias: the same nodes in a function, so no faster" in exact_summary()
    assert "no faster" not in exact_summary(wrappers={})


def test_the_largest_error_stands_against_its_tolerance():
    assert "largest error 2.4e-06 in logits, 2% of its tolerance" in summary(records.report())


def test_an_unverified_result_says_so_and_is_not_green():
    document = optimization_summary(records.report(parity=None))
    assert "not checked (--no-verify)" in to_terminal(document)
    assert document.tone == "unproven"


def test_explain_groups_equal_declines():
    assert "another reader" not in summary(records.report())
    (line,) = [x for x in summary(records.report(), explain=True).splitlines() if "reader" in x]
    assert line.split()[:2] == ["gelu", "5"]
    assert line.endswith("logits0, logits1, and 3 more")


def test_a_mismatch_takes_a_few_lines_however_much_is_wrong():
    text = summary(records.failed_report(outputs=500))
    assert len(text.splitlines()) <= 16
    for fact in ("Softmax node logits", "logits padded", "480 times", "--disable gelu"):
        assert fact in text
    assert "Fused" not in text


def test_verify_shows_some_outputs_and_its_report_all():
    parity = records.failed_parity(outputs=60)
    assert to_terminal(parity_summary(parity, "a", "b")).count("failed") == 6
    assert to_terminal(parity_report(parity, "a", "b")).count("failed") == 60


def test_the_tolerance_that_would_pass_is_rounded_up():
    text = to_terminal(parity_summary(records.failed_parity(), "a", "b"))
    (row,) = [line for line in text.splitlines() if line.endswith("failed")]
    assert row.split()[-2] == "0.5"


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [((1.9, 2.1), "runs at 2.00 times the speed"), ((0.98, 1.1), "is as fast, within noise")],
)
def test_bench_claims_a_speedup_only_outside_the_noise(interval, verdict):
    assert verdict in timing_summary(records.benchmark(interval=interval)).verdict


def test_inspect_splits_memory_and_names_what_it_assumed():
    text = to_terminal(inspection_summary(records.inspection()))
    assert "500 kB: 470 kB weights, 24 B inputs, 30 kB activations at their peak" in text
    assert "ids taken as 1" in text
    assert text.endswith("Would fuse 5 layernorm; would decline 1 region.\n")


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (999_999, "1 MB"), (5_120_000_000, "5.12 GB")]
)
def test_sizes(count, text):
    assert size(count) == text


def test_long_names_keep_both_ends():
    assert clip("/encoder/layer.11/Softmax", 12) == "/enco…oftmax"
