"""The cost of a command, and the machine that it ran on."""

import json
import os
import platform
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from benchmarking.figures import Figures
from onnxfuse.version import __version__

TOOL_TIMEOUT = 1800


def run_measured(command: list[str], log: Path) -> Figures:
    """A child's peak memory starts from its parent's, so this process never loads a model."""
    with log.open("w") as stream:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stream, text=True)
        watchdog = threading.Timer(TOOL_TIMEOUT, process.kill)
        watchdog.daemon = True
        watchdog.start()
        printed = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        watchdog.cancel()
    if process.returncode:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return {"failure": f"exit {process.returncode}: {last_line}"}
    return {
        "version": printed.strip().rpartition("\n")[2] or __version__,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def optimized(source: Path, folder: Path, flags: str, given: Sequence[object] = ()) -> Path:
    """Made unless the folder has it. Beside it lie its report and its cost, as .json and .cost."""
    path = folder / (re.sub(r"[^a-z0-9]+", "-", f"ours {flags}").strip("-") + ".onnx")
    if not path.with_suffix(".cost").exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "onnxfuse", "optimize", source, path, *flags.split()]
        command += [*given, "--quiet", "--report", path.with_suffix(".json")]
        cost = run_measured(list(map(str, command)), path.with_suffix(".log"))
        if "failure" in cost:
            raise SystemExit(f"{source} with {flags}: {cost['failure']}")
        path.with_suffix(".cost").write_text(json.dumps(cost))
    return path


def machine() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.*)", text)
    vectors = next((f", {flag}" for flag in ("VNNI", "AVX2") if flag.lower() in text), "")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{named[1] if named else platform.machine()} ({cores} cores{vectors})"
