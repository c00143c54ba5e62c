"""What counts as the same line, on outputs that can be compared by eye."""

import math

import pytest

from onnxfuse.errors import InputError
from onnxfuse.program.lines import ROUNDING, Results
from onnxfuse.program.printed import lines_of
from onnxfuse.program.program import Run
from onnxfuse.program.score import ScoreLimit, last_number


def run(lines, failure=None):
    return Run(lines_of("".join(f"{each}\n" for each in lines)), 0.0, failure)


def tally(first, disturbed, candidate, *, second=None, error=0.05):
    results = Results(run(first), run(second or first), [run(disturbed)])
    return results.tally(run(candidate), error)


def changed(*args, **keywords):
    return [each.line for each in tally(*args, **keywords).changes]


def test_lines_that_no_model_moves_do_not_pad_the_share():
    def printed(labels):
        return [text for n, each in enumerate(labels) for text in (f"file {n}", "----", each)]

    found = tally(printed("abab"), printed("baba"), printed("abaa"))
    assert (found.count, found.same, found.changes) == (4, 3, [(12, "b", "a")])


def test_a_true_label_beside_the_answer_does_not_pad_the_share():
    def printed(answers):
        return [each for pair in zip("abab", answers, strict=True) for each in pair]

    assert tally(printed("abab"), printed("baba"), printed("abab")).count == 4


def test_lines_after_a_crash_with_a_disturbed_model_are_not_taken_for_results():
    results = Results(*[run("abcdef")] * 2, [run("xy", failure="exits with 1")])
    assert len(results) == 2
    assert results.tally(run("abcdez"), 0.05).count == 3


def test_headers_do_not_count_when_a_disturbed_model_finds_nothing():
    first = [text for n in range(300) for text in ("next image", f"box {n}")]
    assert tally(first, ["next image"] * 300, first).count == 300


@pytest.mark.parametrize(
    ("candidate", "lines"),
    [
        (["POSITIVE 0.9987", "NEGATIVE 0.6000", "POSITIVE 0.0100"], []),
        (["POSITIVE 0.9700", "NEGATIVE 0.6150", "POSITIVE 0.0250"], []),
        (["POSITIVE 0.9000", "NEGATIVE 0.6000", "POSITIVE 0.0100"], [1]),
        (["POSITIVE 0.9987", "POSITIVE 0.6000", "POSITIVE 0.0100"], [2]),
        (["POSITIVE 0.9987", "NEGATIVE nan", "POSITIVE 1.0e-02"], [2]),
        (["POSITIVE 1", "NEGATIVE   0.6", "POSITIVE 0.01"], []),
    ],
)
def test_decimals_are_compared_by_the_size_of_their_column(candidate, lines):
    first = ["POSITIVE 0.9987", "NEGATIVE 0.6000", "POSITIVE 0.0100"]
    assert changed(first, ["NEGATIVE 0.5", "POSITIVE 0.5", "NEGATIVE 0.5"], candidate) == lines


def test_an_exact_run_allows_the_last_digit_and_no_more():
    first, disturbed = ["0.5", "0.25", "0.126"], ["9.0"] * 3
    assert changed(first, disturbed, ["0.501", "0.249", "0.127"], error=ROUNDING) == []
    assert changed(first, disturbed, ["0.6", "0.26", "0.128"], error=ROUNDING) == [1, 2, 3]


def test_a_total_does_not_set_the_size_of_its_parts():
    first = ["a 0.10", "b 0.12", "c 0.11", "total 5000.00"]
    candidate = ["a 0.90", "b 0.12", "c 0.11", "total 5001.00"]
    assert changed(first, [each + "1e3" for each in first], candidate) == [1]


def test_columns_with_their_own_labels_have_their_own_sizes():
    def printed(small):
        return [text for n in range(5) for text in (f"width {900 + n}.0", f"score {small}{n}")]

    disturbed = [text for _ in range(5) for text in ("width 1.0", "score 7.0")]
    assert len(changed(printed("0.10"), disturbed, printed("0.90"))) == 5


def test_whole_numbers_are_labels():
    assert changed(["class 500.", "7"], ["class 1.", "1"], ["class 501.", "7"]) == [1]


def test_the_spaces_in_a_text_count_and_those_that_pad_numbers_do_not():
    first, disturbed = ["it is , so", "[ 0.5 -1.  12.25]"], ["x", "[1. 1. 1.]"]
    assert changed(first, disturbed, ["it is, so", "[0.501 -0.999 12.25 ]"]) == [1]


@pytest.mark.parametrize(
    "form",
    ["{label} took {n} ms", "2026-01-02 10:11:{n:02},123 INFO {label}", "{label} t={n}.5 run"],
)
def test_a_timing_in_a_result_is_left_out_and_the_result_is_not(form):
    def printed(labels, start):
        return [form.format(label=each, n=start + at) for at, each in enumerate(labels)]

    first, second = printed("abab", 10), printed("abab", 20)
    found = tally(first, printed("baba", 30), printed("abbb", 40), second=second)
    assert (found.count, [each.line for each in found.changes]) == (4, [3])


def test_a_time_that_only_a_faster_model_changes_is_left_out():
    assert changed(["a", "took 2 s"], ["b", "took 2 s"], ["a", "took 1 s"], error=ROUNDING) == []


def test_a_time_that_the_model_gives_is_a_result():
    first = ["speech until 2.50 s", "took 1.0 s"]
    second, disturbed = ["speech until 2.50 s", "took 1.2 s"], ["speech until 0.00 s", "took 1.1 s"]
    assert changed(first, disturbed, ["speech until 3.50 s", "took 0.4 s"], second=second) == [1]


def test_a_line_that_differs_by_itself_is_left_out():
    found = tally(["id x7", "a"], ["id q1", "b"], ["id zz", "a"], second=["id k2", "a"])
    assert (found.count, found.changes) == (1, [])


def test_a_line_that_comes_or_goes_counts_once():
    first = [f"box {n}" for n in range(100)]
    candidate = [*first[:10], *first[11:80], "box new", *first[80:]]
    found = tally(first, ["none"], candidate)
    assert (found.same, [each[1:] for each in found.changes]) == (
        99,
        [("box 10", None), (None, "box new")],
    )


def test_answers_that_are_shifted_by_one_example_are_not_the_same():
    first = ["low", "high"] * 150
    assert tally(first, first[::-1], first[::-1]).same == 0


def test_lines_that_workers_print_in_any_order_are_paired():
    first = [f"file{n} cat" for n in range(20)]
    candidate = [*first[10:], *first[1:10], "file0 dog"]
    disturbed = [each.replace("cat", "dog") for each in first]
    found = tally(first, disturbed, candidate, second=first[::-1])
    assert found.changes == [(1, "file0 cat", "file0 dog")] and found.count == 20


@pytest.mark.parametrize(
    ("common", "rare", "other"),
    [("low", "high", "x"), ("{n} 0", "{n} 1", "{n} 2"), ("0.01", "0.99", "0.50")],
)
def test_always_printing_the_commonest_answer_never_passes(common, rare, other):
    def printed(rare_lines):
        return [(rare if n in rare_lines else common).format(n=n) for n in range(200)]

    first, disturbed = printed({3, 50, 90, 170}), [other.format(n=n) for n in range(200)]
    constant = tally(first, disturbed, printed(()))
    assert constant.same == 196 and not constant.keeps_rare_answers(0.95)
    assert tally(first, disturbed, printed({3, 50, 90, 170, 7})).keeps_rare_answers(0.95)


def test_one_answer_for_every_example_is_seen():
    def results(answer):
        runs = [run(f"{n}: {answer(n)}" for n in range(9))] * 2
        return Results(*runs, [run(f"{n}: other" for n in range(9))])

    assert results(lambda _: "cat").are_all_alike
    assert not results(lambda n: "cat" if n else "dog").are_all_alike


def test_styles_and_overwritten_progress_are_not_text():
    lines = lines_of("\x1b[32mcat\x1b[0m\r\n10%\r90%\rdone\n\nlast")
    assert [each.text for each in lines] == ["cat", "done", "", "last"]


@pytest.mark.parametrize(
    ("printed", "score"),
    [
        ("100 examples, accuracy: 93.2%", 93.2),
        ("top-1 0.5\ndone, on float32 with f1", 0.5),
        ("np.float64(-1.5e-3)", -0.0015),
        ("{'wer': 12}\n\n", 12),
        ("\x1b[1m0.93.\x1b[0m", 0.93),
        ("score 7 with version 1.2.3", 7),
        ("nothing", None),
    ],
)
def test_the_score_is_the_last_number(printed, score):
    assert last_number(lines_of(printed)) == score


def test_a_score_that_is_no_number_misses_any_limit():
    after = last_number(lines_of("100 examples, accuracy: nan"))
    assert math.isnan(after) and ScoreLimit(1000, None).used(90, after) == math.inf


@pytest.mark.parametrize("printed", ["accuracy 93,2", "perplexity 1,234.5"])
def test_a_comma_in_the_score_is_refused(printed):
    with pytest.raises(InputError, match="two ways"):
        ScoreLimit(1, None).original_score(lines_of(printed), "it")


def test_a_score_may_move_by_exactly_its_limit_and_improve_freely():
    drop, rise = ScoreLimit(0.5, None), ScoreLimit(None, 0)
    assert [drop.used(93.2, after) <= 1 for after in (92.7, 92.69, 99)] == [True, False, True]
    assert [rise.used(5, after) <= 1 for after in (5, 5.01, 1)] == [True, False, True]


@pytest.mark.parametrize(
    "form", ['{{"prep": {0}, "infer": {1}, "label": {2}, "score": 0.9}}', "img,0.9,{2},{0},{1},ok"]
)
def test_timings_in_other_fields_do_not_hide_a_label(form):
    def printed(time, shift):
        return [form.format(time + n / 8, 2 * time, (n + shift) % 5) for n in range(20)]

    first, second, disturbed = printed(1.5, 0), printed(2.5, 0), printed(3.5, 1)
    assert len(changed(first, disturbed, printed(0.5, 2), second=second)) == 20
    assert changed(first, disturbed, printed(0.5, 0), second=second) == []


def test_labels_that_are_printed_as_floats_must_be_equal():
    first, disturbed, near = ([f"{n + by:.3e}" for n in range(100, 120)] for by in (0, 500, 1))
    assert len(changed(first, disturbed, near)) == 20


def test_a_line_that_goes_from_a_long_output_is_one_change():
    first = [f"class {n * n % 127}" for n in range(30_000)]
    candidate = [line for n, line in enumerate(first) if n not in (1999, 15_000)]
    assert len(changed(first, ["none"] * len(first), candidate)) == 2


@pytest.mark.parametrize("ending", ["No detections", "No detections in 100 images", "100"])
def test_a_count_does_not_stand_in_for_a_missing_score(ending):
    original = lines_of("Evaluated 100 images\nprecision: 89.1")
    assert last_number(lines_of(f"Evaluated 100 images\n{ending}"), original) is None
    assert last_number(lines_of("Evaluated 100 images\nprecision: 80"), original) == 80
