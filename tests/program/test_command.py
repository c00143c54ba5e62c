"""How the command is split, started, limited and ended."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from onnxfuse.errors import InputError
from onnxfuse.program import command
from onnxfuse.program.command import run_command, split_command
from tests.program.models import line


def test_it_is_split_like_a_shells_words_and_nothing_is_expanded(tmp_path):
    words = split_command("""echo "a b" c\\ d '$HOME' *.py '|' #1 `id`""")
    assert run_command(words, {}, tmp_path).printed == "a b c d $HOME *.py | #1 `id`\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("python a.py | tail", "uses no shell"),
        ("cd x && python a.py", "uses no shell"),
        ("python 'a.py", "no closing quotation"),
        ("  ", "is empty"),
        ("no-such-program a", "cannot start no-such-program"),
        ("TOKEN=secret python a.py", "cannot start TOKEN: .*env NAME=VALUE"),
    ],
)
def test_a_command_that_cannot_run_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        run_command(split_command(text), {}, tmp_path)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_run_past_its_limit_is_ended_with_its_children(tmp_path):
    ending = run_command(["sh", "-c", "sleep 600 & echo $!; echo oh >&2; wait"], {}, tmp_path, 1)
    assert ending[1:] == ("does not end within 1 s", ["oh"])
    assert until(lambda: not is_alive(ending.printed.strip()))


def test_endless_printing_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "MOST_PRINTED_BYTES", 10**6)
    ending = run_command(["sh", "-c", "yes | head -c 3000000; sleep 600"], {}, tmp_path)
    assert ending.failure == "prints more than 1 MB" and len(ending.printed) == 10**6


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_program_and_its_children(tmp_path, stop):
    line("a.onnx"), (scratch := tmp_path / "scratch").mkdir()
    script = "sleep 600 & echo $$ $! > part; mv part pids; wait"
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "onnxfuse",
            "optimize",
            "a.onnx",
            "b.onnx",
            "--run",
            f"sh -c '{script}'",
        ],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert until(Path("pids").exists)
    process.send_signal(stop)
    assert process.communicate(timeout=60)[1].decode() == f"onnxfuse: stopped by {stop.name}\n"
    assert until(lambda: not any(map(is_alive, Path("pids").read_text().split())))
    assert not list(scratch.glob(".onnxfuse*")) and not Path("b.onnx").exists()
