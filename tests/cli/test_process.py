"""What only a real process shows: imports, signals, terminals and pipes."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from onnxfuse import __version__
from onnxfuse.cli import streams

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")

# The command, around a pipeline that reports a step and then runs the given statement.
PROGRAM = """
import os, signal, sys, types
from pathlib import Path
from onnxfuse.cli import main
from tests.render import records

def optimize_file(source, output, options):
    options.progress("Step [/red]")
    try:
        {statement}
    finally:
        Path(output).write_text("cleaned up")
    return records.report("naïve")

sys.modules["onnxfuse.pipeline.optimize"] = types.SimpleNamespace(optimize_file=optimize_file)
main()
"""


def run(folder, statement="pass", environment=(), **streams):
    code = PROGRAM.format(statement=statement)
    arguments = ["optimize", "in.onnx", folder / "out", "--report", folder / "r.json"]
    inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=Path(__file__).parents[2],
        env=inherited | {"TERM": "xterm", **dict(environment)},
        timeout=60,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )


def run_on_terminal(folder, **environment):
    screen, device = os.openpty()
    run(folder, environment=environment, stdout=device, stderr=device)
    os.close(device)
    shown = b""
    with suppress(OSError):  # how Linux says that the other side has closed
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    return shown.decode()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--version", __version__), ("--help", "inspect"), ("optimize --help", "--max-size")],
)
def test_help_imports_nothing_heavy(arguments, words):
    command = [sys.executable, "-X", "importtime", "-m", "onnxfuse", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert words in done.stdout
    assert "click" in imported
    assert not imported & {"onnx", "onnx_ir", "numpy", "onnxruntime"}


@posix
@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGTERM], ids=lambda cause: cause.name)
def test_a_signal_unwinds_and_is_reported(tmp_path, cause):
    # A shell starts background jobs with SIGINT ignored.
    listen = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    done = run(tmp_path, f"{listen}; signal.raise_signal({cause.value})")
    assert done.returncode == 128 + cause
    assert done.stderr.decode() == f"onnxfuse: stopped by {cause.name}\n"
    assert (tmp_path / "out").read_text() == "cleaned up"
    assert json.loads((tmp_path / "r.json").read_text())["exit_code"] == 128 + cause


@posix
def test_a_terminal_gets_progress_and_colour(tmp_path):
    shown = run_on_terminal(tmp_path)
    assert "Step [/red]" in shown
    assert "\x1b[1;32mVerified and saved." in shown


@posix
def test_no_color_turns_both_off(tmp_path):
    shown = run_on_terminal(tmp_path, NO_COLOR="1")
    assert "Verified and saved." in shown
    assert "Step" not in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("quiet", [False, True])
def test_a_log_gets_a_plain_line_each_minute(monkeypatch, quiet):
    lines, has_two = [], threading.Event()

    def write(_stream, line):
        lines.append(line)
        if "Step" in line and len(lines) > 1:
            has_two.set()

    monkeypatch.setattr(streams, "MINUTE", 0.01)
    monkeypatch.setattr(streams, "_write", write)
    with streams.progress_line(quiet=quiet) as progress:
        progress("Step\n\x1b[31m")
        assert has_two.wait(0.2 if quiet else 30) != quiet
    assert [line.split("]")[0] for line in lines[:2]] == ([] if quiet else ["[1 min", "[2 min"])
    assert all(line.count("\n") == 1 and "\x1b" not in line for line in lines)


def test_a_log_gets_neither_whatever_its_encoding(tmp_path):
    done = run(tmp_path, environment={"FORCE_COLOR": "1", "PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"in.onnx -> out.onnx" in done.stdout
    assert rb"na\xefve" in done.stdout
    assert b"\x1b" not in done.stdout


@posix
def test_a_closed_pipe_does_not_change_the_exit_code(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(tmp_path, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
