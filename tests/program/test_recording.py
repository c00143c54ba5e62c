"""Each way in which a program loads and feeds a model is recorded, and gets the other model."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from onnxfuse.options import ProgramOptions
from onnxfuse.program import program as programs
from onnxfuse.program.inside.sample import Sample, kept_in, spread_rank
from onnxfuse.program.program import Program
from onnxfuse.program.view import Subject
from tests.program.models import line

# Each way feeds its own number, and prints what comes of it.
WAYS = """
import multiprocessing, pathlib, subprocess, threading, onnx
from onnxruntime import InferenceSession, OrtValue
path = sys.argv[1]

def x(n):
    return np.array([[5000 + n]], np.float32)

def plain(n, source=path):
    return InferenceSession(source).run(None, {"x": x(n)})[0].item()

def bound(bind):
    session = InferenceSession(path_or_bytes=path, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    bind(binding)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0].item()

class Own(InferenceSession):
    pass

if __name__ == "__main__":
    held, found = x(7), []
    session = Own(path)
    session.set_providers(["CPUExecutionProvider"])
    thread = threading.Thread(target=lambda: found.append(plain(11)))
    thread.start(), thread.join()
    print(plain(1), plain(2, pathlib.Path(path).absolute()), sep="\\n")
    print(plain(3, open(path, "rb").read()))
    print(plain(4, onnx.load(path).SerializeToString()))
    print(bound(lambda b: b.bind_cpu_input("x", x(5))))
    print(bound(lambda b: b.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(x(6)))))
    print(bound(lambda b: b.bind_input(name="x", device_type="cpu", device_id=0,
        element_type=np.float32, shape=held.shape, buffer_ptr=held.ctypes.data)))
    print(session.run(output_names=["y"], input_feed={"x": [[5008.0]]})[0].item())
    print(session.run(None, {"x": OrtValue.ortvalue_from_numpy(x(9))})[0].item())
    values = session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(x(10))})
    print(values[0].numpy().item())
    print(*found)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(plain, [12]))
    code = "import program; print(program.plain(13))"
    print(subprocess.check_output([sys.executable, "-B", "-c", code, path], text=True), end="")
"""


def fed(run, name=""):
    return sorted(np.asarray(call.feed["x"]).item() - 5000 for call in run.uses[name].calls)


def printed(run):
    assert run.failure is None, run.stderr
    return [each.text for each in run.lines]


@pytest.mark.parametrize("path", ["a.onnx", "{model}"])
def test_every_way_to_load_and_feed_is_recorded_and_swapped(program, path):
    line("a.onnx"), line("elsewhere/b.onnx", gain=2)
    before = Path("a.onnx").stat()
    own = Program(ProgramOptions(run=program(WAYS, path)), Subject.of(Path("a.onnx")))
    first = own.run({}, records=True)
    assert list(map(float, printed(first))) == fed(first) == list(range(1, 14))
    swapped = own.run({"": Path("elsewhere/b.onnx")})
    assert list(map(float, printed(swapped))) == list(range(2, 28, 2))
    assert swapped.uses[""].count == 13 and not swapped.uses[""].calls
    after = Path("a.onnx").stat()
    assert (before.st_ctime_ns, before.st_ino) == (after.st_ctime_ns, after.st_ino)


def test_weights_in_other_files_follow_their_model(program):
    line("m/a.onnx", external=True), line("m/same.onnx", gain=3, external=True)
    line("b.onnx", gain=2, external=True)
    code = """import onnx
whole = onnx.load("m/a.onnx").SerializeToString()
for source in "m/a.onnx", whole, "m/same.onnx":
    print(ort.InferenceSession(source).run(None, {"x": [[5001.0]]})[0].item())
"""
    own = Program(ProgramOptions(run=program(code)), Subject.of(Path("m/a.onnx")))
    assert printed(own.run({"": Path("b.onnx")})) == ["2.0", "2.0", "3.0"]


def test_a_copy_is_the_same_model_and_another_is_left_alone(program):
    line("a.onnx"), line("b.onnx", gain=2), line("other.onnx", gain=3)
    shutil.copy("a.onnx", "copy.onnx")
    code = """for n, name in enumerate(["copy.onnx", "other.onnx"], 1):
    print(ort.InferenceSession(name).run(None, {"x": [[5000.0 + n]]})[0].item())"""
    own = Program(ProgramOptions(run=program(code)), Subject.of(Path("a.onnx")))
    run = own.run({"": Path("b.onnx")}, records=True)
    assert printed(run) == ["2.0", "6.0"] and fed(run) == [1]


def test_the_users_own_sitecustomize_still_runs(program, monkeypatch):
    line("a.onnx")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import onnxruntime\nGREETING = 'hello'\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    code = """import sitecustomize
session = ort.InferenceSession("a.onnx")
print(sitecustomize.GREETING, session.run(None, {"x": [[5001.0]]})[0].item())"""
    run = Program(ProgramOptions(run=program(code)), Subject.of(Path("a.onnx"))).run(
        {}, records=True
    )
    assert printed(run) == ["hello 1.0"] and fed(run) == [1]


@pytest.mark.parametrize(
    "python", list(filter(None, os.environ.get("ONNXFUSE_TEST_PYTHONS", "").split(os.pathsep)))
)
def test_an_interpreter_with_only_an_old_numpy_and_onnxruntime_is_enough(program, python):
    line("a.onnx"), line("b.onnx", gain=2)
    program("""session = ort.InferenceSession("a.onnx", providers=["CPUExecutionProvider"])
binding = session.io_binding()
binding.bind_cpu_input("x", np.float32([[5002]])), binding.bind_output("y")
session.run_with_iobinding(binding)
print(session.run(None, {"x": np.float32([[5001]])})[0].item())""")
    own = Program(ProgramOptions(run=[python, "program.py"]), Subject.of(Path("a.onnx")))
    run = own.run({"": Path("b.onnx")}, records=True, compares=True)
    assert printed(run) == ["2.0"] and fed(run) == [1, 2]


def test_a_swapped_model_lies_among_the_files_of_the_original(program):
    line("hub/onnx/a.onnx"), line("b.onnx", gain=2)
    Path("hub/config.json").write_text("above"), Path("hub/onnx/labels.txt").write_text("beside")
    code = """import pathlib
model = pathlib.Path(sys.argv[1].removeprefix("--model="))
print((model.parent / "labels.txt").read_text(), (model.parents[1] / "config.json").read_text())
print(model, ort.InferenceSession(model).run(None, {"x": [[5001.0]]})[0].item())"""
    command = program(code, "--model={model}")
    own = Program(ProgramOptions(run=command), Subject.of(Path("hub/onnx/a.onnx")))
    path = Path("hub/onnx/a.onnx").resolve()
    assert printed(own.run({"": Path("b.onnx")})) == ["beside above", f"{path} 2.0"]
    assert Path("hub/config.json").read_text() == "above"


def test_a_feed_is_recorded_as_it_was_and_one_that_is_refused_is_not():
    def evaluate(path):
        import onnxruntime as ort

        session, x = ort.InferenceSession(path), np.float32([[5001]])
        session.run(None, {"x": x})
        x += 1
        with pytest.raises(Exception, match="Invalid rank"):
            session.run(None, {"x": x[0]})

    own = Program(ProgramOptions(evaluate=evaluate), Subject.of(Path(line("a.onnx"))))
    assert fed(own.run({}, records=True)) == [1]


def test_a_function_leaves_onnxruntime_and_the_environment_as_they_were():
    import onnxruntime as ort

    def state():
        return ort.InferenceSession.run, dict(vars(ort.IOBinding)), dict(os.environ)

    before = state()
    run = Program(ProgramOptions(evaluate=lambda _: 1 / 0), Subject.of(Path(line("a.onnx")))).run(
        {}
    )
    assert run.failure == "raises ZeroDivisionError" and state() == before


def sampled(folder, count, most_calls, most_bytes, kind=lambda _number: "usual", processes=1):
    samples = [Sample(folder, most_calls, most_bytes) for _ in range(processes)]
    for turn in range(count):
        number = (own := samples[turn % processes]).count()
        if own.wants(rank := spread_rank(number), kind(number)):
            own.keep(b"x" * 100, rank, number, kind(number))
            assert len(kept_in(folder)) <= min(most_calls, max(most_bytes // 100, 1))
    return sorted(each.number for each in kept_in(folder))


@pytest.mark.parametrize(
    ("calls", "size", "processes"), [(32, 10**6, 1), (99, 3200, 1), (32, 10**6, 9)]
)
def test_the_sample_is_bounded_and_spread_evenly(tmp_path, calls, size, processes):
    numbers = sampled(tmp_path, 1600, calls, size, processes=processes)
    assert len(numbers) == 32 and np.diff([0, *numbers, 1600]).max() < 2 * 1600 / 32
    assert np.bincount(np.array(numbers) % 16).max() <= 8  # It falls in with no period.


def test_a_rare_kind_of_call_keeps_a_place(tmp_path):
    numbers = sampled(tmp_path, 1000, 12, 10**6, lambda n: "first" if n % 250 == 7 else "step")
    assert sum(number % 250 == 7 for number in numbers) == 3


def test_one_call_is_kept_even_past_the_bytes(tmp_path):
    assert sampled(tmp_path, 9, 12, 10) == [1]


COUNTING = """session = ort.InferenceSession(sys.argv[1])
for n in range(40):
    print(session.run(None, {"x": np.float32([[5000 + n]])})[0].item())"""


def test_recordings_are_removed_unless_they_are_saved(cli, program, monkeypatch, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(programs, "MOST_CALLS", 10)
    line("m/sub/a.onnx"), line("m/b.onnx")
    command = ["optimize", "m", "--dry-run", "--run", program(COUNTING, "m/sub/a.onnx")]
    for _ in range(2):  # Earlier recordings are replaced.
        done = cli(*command, "--save-inputs", "calls")
        assert done.exit_code == 0 and "10 of its 40 calls became inputs" in done.output
    files = sorted(Path("calls").rglob("*.npz"))
    assert [each.parent for each in files] == [Path("calls/sub/a.onnx")] * 10
    assert not list(scratch.glob(".onnxfuse*"))
    assert not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (Path("calls"), *files))
    again = cli("verify", "m/sub/a.onnx", "m/b.onnx", "--inputs", "calls")
    assert again.exit_code == 0 and "on 10 inputs" in again.output


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("m/calls", "lies in"),
        ("out/calls", "lies in"),
        (".", "would hold"),
        ("mine", "no recording"),
    ],
)
def test_recordings_replace_nothing_and_do_not_ship_with_a_model(cli, program, folder, cause):
    line("m/a.onnx"), Path("mine").mkdir(), np.savez("mine/0001.npz", x=[1])
    command = program("open('ran', 'w')")
    done = cli("optimize", "m", "out", "--run", command, "--save-inputs", folder)
    assert done.exit_code == 2 and cause in done.output
    assert not Path("ran").exists() and np.load("mine/0001.npz")["x"] == [1]


def test_bench_times_a_few_of_the_calls(cli, program):
    line("a.onnx"), line("b.onnx", gain=2)
    code = """session = ort.InferenceSession("a.onnx")
for n in range(1, 10):
    session.run(None, {"x": np.ones((n, 1), np.float32)})"""
    done = cli("bench", "a.onnx", "b.onnx", "--seconds", "0.01", "--run", program(code))
    timed = [each.split()[2] for each in done.output.splitlines() if each.startswith("Input:")]
    assert done.exit_code == 0 and timed == ["1", "5", "9"]
