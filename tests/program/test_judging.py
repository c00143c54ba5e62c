"""A program's verdict in `verify`, and the passes that would mean nothing."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxfuse
from onnxfuse import InputError, UnverifiableError
from onnxfuse.program import program as programs
from tests.program.models import layers, line, outputs_of, rows, save

X = np.arange(5000.5, 5100, dtype=np.float32)[:, None]
DECIDING = """session = ort.InferenceSession(sys.argv[1])
for n, x in enumerate(np.arange(5000.5, 5100, dtype=np.float32)):
    y = session.run(None, {"x": x.reshape(1, 1)})[0].item()
    print(f"reading private{n}", f"secret{n} {'high' if y > 60 else 'low'}", sep="\\n")
    with open("last.txt", "w") as file:
        file.write(str(y))
print(f"took {time.perf_counter():.6f} s")"""


def decisions(path):
    return ["high" if y > 60 else "low" for y in outputs_of(path, X)]


def accuracy(path):
    return 100 * np.mean((outputs_of(path, X) > 50) == (X > 5050))


def test_a_command_judges_by_its_lines_and_reports_hold_none_of_them(cli, program):
    line("a.onnx"), line("near.onnx", gain=1.05), line("far.onnx", gain=1.2)
    flags = ["--run", program(DECIDING, "a.onnx"), "--min-same", "0.95"]
    near = cli("verify", "a.onnx", "near.onnx", *flags)
    assert near.exit_code == 0 and "97 of 100 lines stay the same" in near.output
    assert re.search(r"Time +[\d.e-]+ s → [\d.e-]+ s in its models", near.output)

    reports = [word for kind in ("json", "md", "html") for word in ("--report", f"r.{kind}")]
    far = cli("verify", "a.onnx", "far.onnx", *flags, *reports)
    assert far.exit_code == 1 and far.output.count("secret") == 6
    assert 'line 102: "secret50 low" → "secret50 high"' in far.output
    assert Path("last.txt").read_text() == "99.5"  # The last run was with the original.
    found = json.loads(Path("r.json").read_text())["parity"]["program"]
    assert found["changed_lines"] == list(range(102, 122, 2)) and found["runs"] == 6
    assert not re.search(
        "secret|private|program.py", "".join(p.read_text() for p in Path().glob("r.*"))
    )


def test_a_command_judges_by_its_score(cli, program):
    line("a.onnx", shift=2), line("better.onnx"), line("worse.onnx", shift=7)
    code = """x = np.arange(4950.5, 5050, dtype=np.float32)[:, None]
y = ort.InferenceSession(sys.argv[1]).run(None, {"x": x})[0]
print(f"100 examples, accuracy: {100 * np.mean((y > 0) == (x > 5000)):.1f}%")"""
    flags = ["--run", program(code, "{model}"), "--max-drop", "1"]
    better, worse = (
        cli("verify", "a.onnx", f"{each}.onnx", *flags) for each in ("better", "worse")
    )
    assert (better.exit_code, worse.exit_code) == (0, 1) and "from 98 to 93" in worse.output


def test_a_program_that_cannot_be_recorded_judges_through_the_path(cli, program):
    line("a.onnx"), line("near.onnx", gain=1.05), line("far.onnx", gain=1.2), np.savez("x.npz", x=X)
    command = program(DECIDING, "{model}").replace("program.py", "-I program.py")
    flags = ["--run", command, "--inputs", "x.npz", "--min-same", "0.95"]
    near, far = (cli("verify", "a.onnx", f"{each}.onnx", *flags) for each in ("near", "far"))
    assert (near.exit_code, far.exit_code) == (0, 1) and "for the whole program" in near.output


RUNNING = 'y = ort.InferenceSession("%s").run(None, {"x": np.float32([[5001], [5002]])})[0]\n'


@pytest.mark.parametrize(
    ("code", "argument", "exit_code", "cause"),
    [
        (RUNNING % "other.onnx" + "print(y)", "", 2, "never runs a.onnx"),
        ('ort.InferenceSession("a.onnx"); print(1)', "", 2, "never runs a.onnx"),
        (RUNNING % "a.onnx" + "print(y)", "{model}", 3, "prints the same whatever"),
        (RUNNING % "other.onnx" + "print(y)", "{model}", 2, "must load the path that it is given"),
        (RUNNING % "a.onnx" + "print('process', os.getpid())", "", 3, "two runs"),
        ("sys.exit(5)", "", 2, "exits with 5 with the original"),
    ],
)
def test_a_program_that_would_pass_anything_is_refused(
    cli, program, code, argument, exit_code, cause
):
    line("a.onnx"), line("b.onnx", gain=-1), line("other.onnx", gain=3)
    command = program(f"print('my last words', file=sys.stderr)\n{code}", argument)
    done = cli(
        "verify", "a.onnx", "b.onnx", "--run", command, "--min-same", 0.95, "--report", "r.json"
    )
    assert done.exit_code == exit_code and cause in done.stderr
    assert "my last words" in done.stderr and "my last" not in Path("r.json").read_text()


def after_running(answer):
    return lambda path: answer(outputs_of(path, X)[:, 0])


def asserting(y):
    assert y[0] == 0.5
    return ["ok", "fine"]


@pytest.mark.parametrize(
    ("answer", "limit", "cause"),
    [
        (lambda y: None, {"min_same": 0.9}, "prints nothing"),
        (lambda y: ["done"], {"min_same": 0.9}, "the same whatever"),
        (lambda y: y > 99, {"min_same": 0.9}, None),
        (lambda y: y[:50] > 60, {"min_same": 0.9}, "one answer for every example"),
        (lambda y: 1e4 + y.mean(), {"min_same": 0.9}, "nearly the same"),
        (asserting, {"min_same": 0.9}, "raises AssertionError with a disturbed model"),
        (lambda y: [y.mean(), len(y)], {"max_drop": 1}, "the same number"),
        (lambda y: np.mean((y > 50) == (X[:, 0] > 5050)), {"max_drop": 1}, "own units"),
        (lambda y: np.abs(y + 5000 - X[:, 0]).mean(), {"max_drop": 1}, "did you mean --max-rise"),
        (lambda y: np.random.default_rng().random() * 1e9, {"max_drop": 1}, "varies by more"),
    ],
)
def test_a_budget_that_a_broken_model_would_meet_is_no_pass(answer, limit, cause):
    line("a.onnx"), line("b.onnx", gain=1.001)
    if cause is None:
        assert onnxfuse.verify(
            "a.onnx", "b.onnx", evaluate=after_running(answer), **limit
        ).program.passed
        return
    with pytest.raises(UnverifiableError, match=cause):
        onnxfuse.verify("a.onnx", "b.onnx", evaluate=after_running(answer), **limit)


@pytest.mark.parametrize(("threshold", "shift"), [(97, 0), (3, 50)])
def test_always_the_commonest_answer_fails(threshold, shift):
    line("a.onnx"), line("b.onnx", gain=0, shift=shift)
    found = onnxfuse.verify(
        "a.onnx", "b.onnx", evaluate=after_running(lambda y: y > threshold), min_same=0.95
    )
    assert found.status == "failed" and "only 0 of the 3" in found.message


def test_a_score_may_rise_by_its_limit():
    line("a.onnx"), line("b.onnx", shift=3)
    statuses = [
        onnxfuse.verify("a.onnx", "b.onnx", evaluate=lambda p: 100 - accuracy(p), max_rise=x).status
        for x in (3, 2.9)
    ]
    assert statuses == ["passed", "failed"]


def test_a_budget_of_the_users_own_still_holds_and_a_default_does_not():
    line("a.onnx"), line("b.onnx", gain=3, shift=-120)  # The decisions stay, and no value does.
    assert onnxfuse.verify("a.onnx", "b.onnx", evaluate=decisions, min_same=1).status == "passed"
    found = onnxfuse.verify("a.onnx", "b.onnx", evaluate=decisions, min_same=1, max_error=0.5)
    assert found.status == "failed" and "--max-error 0.5" in found.message


def test_with_another_budget_the_lines_are_held_to_their_default():
    line("a.onnx"), line("b.onnx", gain=1.2)
    found = onnxfuse.verify("a.onnx", "b.onnx", evaluate=decisions, max_error=0.5)
    assert found.status == "failed" and "--min-same 0.95 (default)" in found.message


@pytest.mark.parametrize(
    ("gain", "limit", "status"),
    [(1, None, "passed"), (1.1, None, "failed"), (1.1, 0.2, "passed"), (1.3, 0.2, "failed")],
)
def test_a_program_without_results_supplies_inputs(gain, limit, status):
    line("a.onnx"), line("b.onnx", gain=gain)
    found = onnxfuse.verify(
        "a.onnx", "b.onnx", evaluate=after_running(lambda y: "saved"), max_error=limit
    )
    assert (found.status, found.cases) == (status, ["call 1 of the program"])
    assert status == "failed" or "did not judge" in found.program.message


def test_a_program_that_fails_with_the_candidate_fails_it():
    def evaluate(path):
        if outputs_of(path, X)[0] == 1.5:
            raise KeyError("no such label")
        return decisions(path)

    found = onnxfuse.verify(
        line("a.onnx"), line("b.onnx", shift=1), evaluate=evaluate, min_same=0.9
    )
    assert found.status == "failed" and "no such label" in found.program.last_words[-1]


def test_a_candidate_that_hangs_the_program_fails(cli, program, monkeypatch):
    monkeypatch.setattr(programs, "SLACK_SECONDS", 3), monkeypatch.setattr(programs, "PATIENCE", 2)
    line("a.onnx"), line("b.onnx", shift=1e-6)
    command = program(RUNNING % "a.onnx" + "time.sleep(600 * (y[0].item() != 1))")
    done = cli("verify", "a.onnx", "b.onnx", "--run", command)
    assert done.exit_code == 1 and "does not end within" in done.output


def one_by_one(path):
    session = ort.InferenceSession(path)
    return [session.run(None, {"x": x[None]})[0].item() > 60.5 for x in X]


def test_an_exact_run_excuses_a_tie():
    found = onnxfuse.verify(line("a.onnx"), line("b.onnx", shift=1e-5), evaluate=one_by_one)
    assert (found.status, found.program.changed_lines) == ("passed", [61])
    assert "ties" in found.program.message


def test_an_exact_run_fails_on_a_call_that_the_sample_lacks(monkeypatch):
    monkeypatch.setattr(programs, "MOST_CALLS", 4)
    text = """g (float[n,1] x) => (float[n,1] y) { d = Sub(x, at) is = Equal(d, odd)
        y = Where(is, wrong, d) }"""
    save(text, "b.onnx", at=[5000], odd=[70.5], wrong=[0])
    found = onnxfuse.verify(line("a.onnx"), "b.onnx", evaluate=one_by_one)
    assert found.status == "failed" and "call 71 of the program" in found.message


def test_a_wide_tolerance_makes_no_tie():
    found = onnxfuse.verify(line("a.onnx"), line("b.onnx", shift=2), evaluate=one_by_one, atol=5)
    assert found.status == "failed" and "must keep all" in found.message


def neighbours(path):
    vectors = outputs_of(path, rows(60))
    return np.argsort(np.linalg.norm(vectors[:, None] - vectors, axis=2), axis=1)[:, 1]


@pytest.mark.parametrize(
    "evaluate",
    [neighbours, lambda path: outputs_of(path, rows(60)).argmax(1)],
    ids=["near", "best"],
)
def test_classes_and_neighbours_are_seen_to_depend_on_the_model(evaluate):
    found = onnxfuse.verify(layers("a.onnx"), layers("b.onnx"), evaluate=evaluate, min_same=0.95)
    assert found.status == "passed" and found.program.lines >= 55


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("int64[n] y", "y = ArgMax<axis=1, keepdims=0>(x)"),
        (
            "bool[n] y",
            "s = ReduceSum<axes=[1], keepdims=0>(x) z = Neg(s) y = Greater(s, z)",
        ),
        ("float16[n] y", "s = ReduceSum<axes=[1], keepdims=0>(x) y = Cast<to=10>(s)"),
        (
            "string[n] y",
            "a = ArgMax<axis=1, keepdims=0>(x) "
            'y = ai.onnx.ml.LabelEncoder<keys_int64s=[0,1], values_strings=["a","b"]>(a)',
        ),
        ("seq(map(int64, float)) y", "y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x)"),
    ],
)
def test_each_type_of_output_can_be_disturbed(output, nodes):
    save(
        f"g (float[n,2] x) => ({output}) {{ {nodes} }}", "a.onnx", opsets='"" : 9, "ai.onnx.ml" : 2'
    )
    found = onnxfuse.verify(
        "a.onnx", "a.onnx", evaluate=lambda p: outputs_of(p, rows(20, 2)), min_same=0.9
    )
    assert (found.status, found.program.lines) == ("passed", 20)


def test_in_a_folder_the_program_vouches_only_for_what_it_prints(cli, program):
    for folder, gain in (("a", 1), ("b", 1.05)):
        line(f"{folder}/shown.onnx", gain=gain), line(f"{folder}/hidden.onnx", shift=1)
    command = program(RUNNING % "a/hidden.onnx" + DECIDING, "a/shown.onnx")
    assert cli("verify", "a", "b", "--run", command, "--min-same", 0.95).exit_code == 0
    line("b/hidden.onnx", shift=9)
    done = cli("verify", "a", "b", "--run", command, "--min-same", 0.95)
    assert done.exit_code == 1 and "hidden.onnx: output y" in done.output


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"min_same": 0.9}, "--min-same needs a program"),
        ({"save_inputs": "calls"}, "--save-inputs needs a program"),
        ({"evaluate": accuracy, "min_same": 95}, "at most 1"),
        ({"evaluate": accuracy, "max_drop": -1}, "from 0 up"),
        ({"evaluate": accuracy, "run": "true"}, "not both"),
        ({"evaluate": "score.py"}, "must be a function"),
        ({"evaluate": accuracy, "min_same": 0.9, "atol": 1}, "replace --rtol and --atol"),
        ({"evaluate": after_running(lambda y: "fine"), "max_drop": 1}, "needs a score"),
    ],
)
def test_flags_that_do_not_fit_are_refused(keywords, cause):
    with pytest.raises(InputError, match=cause):
        onnxfuse.verify(line("a.onnx"), "a.onnx", **keywords)


LABELLING = """for x in np.arange(5000.5, 5100, dtype=np.float32):
    y = session.run(None, {"x": x.reshape(1, 1)})[0].item()
    """
LOADING = "session = ort.InferenceSession(sys.argv[1])\n"


def test_lines_survive_a_program_that_reopens_its_standard_output(cli, program):
    line("a.onnx"), line("far.onnx", gain=1.2)
    code = LOADING + LABELLING + 'print(y > 60, file=open("/dev/stdout", "w"))'
    done = cli("verify", "a.onnx", "far.onnx", "--run", program(code, "a.onnx"), "--min-same", 0.95)
    assert done.exit_code == 1 and "90 of 100 lines" in done.output


def test_the_summary_counts_the_lines_that_vary_by_themselves(cli, program):
    line("a.onnx"), line("b.onnx")
    code = LOADING + LABELLING + 'print(y > 60, f"alert x{os.urandom(8).hex()}" * (y > 90))'
    done = cli("verify", "a.onnx", "b.onnx", "--run", program(code, "a.onnx"), "--min-same", 0.95)
    assert "two runs of the original differ there: 10 lines" in done.output


def test_a_cache_beside_the_model_is_not_rebuilt_from_a_disturbed_one(cli, program):
    line("a.onnx"), line("b.onnx")
    code = """import shutil
cache = sys.argv[1] + ".cache"
if not os.path.exists(cache) or os.path.getmtime(cache) < os.path.getmtime(sys.argv[1]):
    shutil.copyfile(sys.argv[1], cache)
session = ort.InferenceSession(cache)
"""
    command = program(code + LABELLING + "print(y > 60)", "{model}")
    assert cli("verify", "a.onnx", "b.onnx", "--run", command, "--min-same", 0.95).exit_code != 0
    assert Path("a.onnx.cache").read_bytes() == Path("a.onnx").read_bytes()


def test_a_program_that_fails_among_links_does_not_fail_the_candidate(cli, program):
    line("a.onnx"), line("b.onnx")
    code = """import shutil
out = os.path.join(os.path.dirname(sys.argv[1]), "results")
if os.path.exists(out):
    shutil.rmtree(out)
os.mkdir(out)
"""
    command = program(code + LOADING + LABELLING + "print(y > 60)", "{model}")
    done = cli("verify", "a.onnx", "b.onnx", "--run", command)
    assert done.exit_code == 3 and "even with a copy of the original" in done.output


def test_recordings_do_not_replace_what_the_program_wrote(cli, program):
    line("a.onnx")
    code = 'os.mkdir("out")\n' + LOADING + LABELLING + 'open("out/result.txt", "w").close()'
    done = cli("bench", "a.onnx", "--run", program(code, "a.onnx"), "--save-inputs", "out")
    assert done.exit_code == 2 and Path("out/result.txt").exists()
