import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from onnxfuse.options import RunOptions
from onnxfuse.run.failure import Failure
from onnxfuse.run.process import CHILD_SCRIPT
from onnxfuse.run.providers import known_provider
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from tests.support.networks import parse, save

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

NEGATE = parse("(float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString()
COUNTED = parse("""(int64 n, float[1] x) => (float[1] y) {
    y = Loop(n, , x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
        on = Identity(go) t = Neg(s) }> }""")
ONE = {"x": np.ones(1, np.float32)}
FOREVER = ONE | {"n": np.array(2**62)}


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for each in lists for child in each.read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_result_for_each_feed():
    with Runner(RunOptions()) as runner:
        good, bad, again = map(Session(runner, NEGATE).run, [ONE, {"x": np.ones(1)}, ONE])
        unloadable = Session(runner, b"not a model").run(ONE)
    assert good["y"] == again["y"] == -1
    assert (bad.stage, bad.cause, unloadable.stage) == ("run", "error", "load")


def test_sessions_take_turns_in_one_slot():
    with Runner() as runner:
        negating, counting = Session(runner, NEGATE), Session(runner, COUNTED.SerializeToString())
        twice = ONE | {"n": np.array(2)}
        results = [negating.run(ONE), counting.run(twice), negating.run(ONE)]
    assert [each["y"] for each in results] == [-1, 1, -1]


def test_it_goes_on_after_a_timeout():
    with Runner(RunOptions(timeout=2)) as runner:
        session = Session(runner, COUNTED.SerializeToString())
        assert session.load() is None
        assert session.run(FOREVER) == Failure("run", "timeout", "did not finish within 2 s")
        assert session.run(ONE | {"n": np.array(3)})["y"] == -1


@linux_only
def test_a_crash_becomes_a_message_and_the_child_is_replaced():
    before = children(os.getpid())
    with Runner(RunOptions()) as runner:
        session = Session(runner, COUNTED.SerializeToString())
        assert session.load() is None
        (child,) = children(os.getpid()) - before
        signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGSEGV))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        failure = session.run(FOREVER)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        assert (failure.cause, failure.message) == (
            "crash",
            "onnxruntime crashed (Segmentation fault)",
        )
        assert Session(runner, NEGATE).run(ONE)["y"] == -1
    assert children(os.getpid()) == before


# It has no __main__ guard, on purpose.
SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session

with Runner() as runner:
    session = Session(runner, Path(sys.argv[1]))
    print(session.load(), flush=True)
    session.run({"x": np.ones(1, np.float32), "n": np.array(2**62)})
"""


@linux_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_child_outlives_its_parent(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", save(COUNTED, tmp_path)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        # A test run in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stdout.readline() == "None\n"
        (child,) = children(parent.pid)
        time.sleep(0.1)
        parent.send_signal(getattr(signal, ending))
    deadline = time.monotonic() + 30
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_running(child)


def test_the_child_imports_neither_onnx_nor_the_package():
    command = [sys.executable, "-P", "-X", "importtime", CHILD_SCRIPT]
    log = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"onnx", "onnx_ir", "onnxfuse"}


@pytest.mark.parametrize("name", ["cpu", "CPU", "CPUExecutionProvider"])
def test_provider_names(name):
    assert known_provider(name) == "cpu"
