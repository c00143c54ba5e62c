"""The parent's end of the child process: calls, time limits, and what a death means."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from onnxfuse.files import remove_leftovers
from onnxfuse.run.child import send
from onnxfuse.run.failure import Failure, Stage

CHILD_SCRIPT = Path(__file__).with_name("child.py")
# Neither the working folder nor the script's own may hide a module.
_LAUNCHER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)
_WINDOWS_FAULTS = 0xC0000000


class ChildProcess:
    """One running `child.py`. Unlike multiprocessing, it never imports the caller's script."""

    def __init__(self, python: str | None = None) -> None:
        """`python` is the interpreter of another environment, which must see nothing of ours."""
        # A notebook may have added the folder that holds onnxruntime at run time.
        paths = "" if python else os.pathsep.join(map(str, filter(None, sys.path)))
        environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self._process = subprocess.Popen(
            [python or sys.executable, "-c", _LAUNCHER, str(CHILD_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        self._timed_out = False
        self.runtime = "it" if python else "onnxruntime"  # what a crash is blamed on

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, stage: Stage, timeout: float, method: str, *arguments: Any) -> Any:
        """The result of a method of the child's `Sessions`, or a `Failure`."""
        assert self._process.stdin and self._process.stdout
        alarm = threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._time_out)
        alarm.daemon = True
        alarm.start()
        try:
            send((method, arguments), self._process.stdin)
            succeeded, result = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return self._death(stage, timeout)
        except BaseException:
            self.close()  # after Ctrl-C, the next reply would answer the wrong request
            raise
        finally:
            alarm.cancel()
        return result if succeeded else Failure(stage, "error", result)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                if stream:
                    stream.close()
        remove_leftovers()  # Windows would not remove the files that it had open.

    def _time_out(self) -> None:
        self._timed_out = True
        self._process.kill()

    def _death(self, stage: Stage, timeout: float) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)  # the pipe closes just before the exit status is known
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.close()
        if self._timed_out:
            verb = "load" if stage == "load" else "finish"
            return Failure(stage, "timeout", f"did not {verb} within {timeout:g} s")
        code = self._process.returncode
        how = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit code {code}"
        if code >= _WINDOWS_FAULTS:
            how = f"exception 0x{code:X}"
        if how == "Killed":
            how += ", perhaps for lack of memory"
        return Failure(stage, "crash", f"{self.runtime} crashed ({how}) {last_words}".strip())
