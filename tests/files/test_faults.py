"""Whatever stops a save, the old output or the new one is whole."""

import signal
import subprocess
import sys

import pytest

from onnxfuse.errors import InputError
from onnxfuse.files import load_model, to_bytes
from tests.files.models import IS_WINDOWS, computes, copy_model, listing, posix_only, save, weighted

if not IS_WINDOWS:
    import resource

# Runs the command, which signals itself just before its nth change to the files of the output.
INTERRUPTED = """
import os, runpy, signal, sys
number, remaining = int(sys.argv.pop(1)), int(sys.argv.pop(1))
signal.signal(signal.SIGINT, signal.default_int_handler)
def hook(event, arguments):
    global remaining
    name = {"os.rename": "out.onnx", "os.remove": ".data"}.get(event)
    if name and name in str(arguments):
        remaining -= 1
        if remaining == 0:
            os.kill(os.getpid(), number)
sys.addaudithook(hook)
runpy.run_module("onnxfuse", run_name="__main__")
"""


# On Windows, each signal that a process sends itself kills it outright.
KILL = signal.SIGTERM if IS_WINDOWS else signal.SIGKILL
STOPS = [(KILL, 3), (KILL, 4)]
STOPS += [] if IS_WINDOWS else [(KILL, 1), (KILL, 2), (signal.SIGINT, 3), (signal.SIGTERM, 3)]


# The steps: name the new weights, move them in, move the model in, remove the old weights.
@pytest.mark.parametrize(("number", "step"), STOPS)
def test_a_signal_at_each_step_of_publishing(tmp_path, number, step):
    source, output = save(weighted(1), tmp_path / "in.onnx"), tmp_path / "out" / "out.onnx"
    copy_model(weighted(0), output, external_data=True)
    before = listing(output.parent)
    arguments = [int(number), step, "optimize", source, output, "--no-verify", "--external-data"]
    result = subprocess.run([sys.executable, "-c", INTERRUPTED, *map(str, arguments)])
    assert result.returncode in ([number] if IS_WINDOWS else [-number, 128 + number])
    assert computes(output, weighted(1 if step == 4 else 0))
    if number == signal.SIGINT:
        assert listing(output.parent) == before
    copy_model(weighted(0), output, external_data=True)
    assert listing(output.parent) == before


@posix_only
@pytest.mark.parametrize("flags", [[], ["--external-data"]])
def test_a_full_disk(tmp_path, flags):
    source, output = save(weighted(1, width=256), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    copy_model(weighted(0), output, external_data=True)
    before = listing(tmp_path)
    result = subprocess.run(
        [sys.executable, "-B", "-m", "onnxfuse", "optimize", source, output, "--no-verify", *flags],
        # A cap on file size fails a write part-way, as a full disk does, and needs no mount.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "cannot write" in result.stderr
    assert listing(tmp_path) == before


@posix_only
def test_an_absurd_tensor_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    model = weighted()
    model.graph.initializer[0].dims[:] = [1 << 19, 1 << 19]

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    paths = [save(model, tmp_path / "in.onnx"), tmp_path / "out.onnx"]
    command = [sys.executable, "-m", "onnxfuse", "optimize", *paths]
    result = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert result.returncode == 2 and "but holds 4,096" in result.stderr


def test_an_input_that_changes_during_the_run(tmp_path):
    path = save(weighted(), tmp_path / "m.onnx")
    loaded = load_model(path)
    path.write_bytes(b"")
    with pytest.raises(InputError, match="changed while it was in use"):
        to_bytes(loaded.model)
