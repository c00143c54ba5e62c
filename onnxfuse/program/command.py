"""Splits the user's command, runs it without a shell, and ends it with its children."""

from __future__ import annotations

import io
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from onnxfuse.errors import InputError
from onnxfuse.options import StrPath

MODEL = "{model}"
MOST_PRINTED_BYTES = 100_000_000
_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"}
_POLL_SECONDS, _GRACE_SECONDS = 0.2, 2.0
_STDERR_BYTES, _STDERR_LINES = 4000, 8


class Ending(NamedTuple):
    printed: str
    failure: str | None  # it completes "the program …"
    stderr: Sequence[str]  # its last lines


def split_command(command: str | Sequence[StrPath]) -> list[str]:
    if not isinstance(command, str):
        words = [os.fspath(each) for each in command]
    else:
        lexer = shlex.shlex(command, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        lexer.escape = "" if sys.platform == "win32" else lexer.escape  # It parts folders there.
        try:
            words = list(lexer)
        except ValueError as error:
            raise InputError(f"--run cannot be split into words: {str(error).lower()}") from error
        for word in _OPERATORS.intersection(words):
            if not (f"'{word}'" in command or f'"{word}"' in command):
                raise InputError(
                    f"--run uses no shell, so {word} has no meaning there; put the command in a "
                    "script, or in sh -c '…'"
                )
    if not words:
        raise InputError("--run is empty")
    return words


def run_command(
    words: Sequence[str], variables: Mapping[str, str], folder: Path, limit: float = math.inf
) -> Ending:
    """What it prints goes to files in `folder`."""
    stdout, stderr = folder / "stdout", folder / "stderr"
    with _pipe_to(stdout) as out, _pipe_to(stderr) as err:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            hint = "; set a variable with env NAME=VALUE" if "=" in words[0] else ""
            cause = getattr(error, "strerror", None) or error
            name = Path(words[0].split("=")[0]).name
            raise InputError(f"--run cannot start {name}: {cause}{hint}") from None
        try:
            failure = _wait(process, limit, [stdout, stderr])
        finally:
            _end(process)
    failure = _excess([stdout, stderr]) or failure
    with stderr.open("rb") as err, stdout.open("rb") as out:
        err.seek(max(stderr.stat().st_size - _STDERR_BYTES, 0))
        last_words = [line for line in _text(err.read()).splitlines() if line.strip()]
        return Ending(_text(out.read(MOST_PRINTED_BYTES)), failure, last_words[-_STDERR_LINES:])


@contextmanager
def _pipe_to(path: Path) -> Iterator[int]:
    """A program that opens /dev/stdout would empty a file. A lingering child is not waited for."""
    reading, writing = os.pipe()

    def drain() -> None:
        with suppress(OSError), io.FileIO(reading) as source, path.open("ab", 0) as file:
            shutil.copyfileobj(source, file)

    path.touch()
    (thread := threading.Thread(target=drain, daemon=True)).start()
    try:
        yield writing
    finally:
        os.close(writing)
        thread.join(_GRACE_SECONDS)


def _excess(files: Sequence[Path]) -> str | None:
    is_over = any(each.stat().st_size > MOST_PRINTED_BYTES for each in files)
    return f"prints more than {MOST_PRINTED_BYTES // 10**6} MB" if is_over else None


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def _wait(process: subprocess.Popen[bytes], limit: float, files: Sequence[Path]) -> str | None:
    deadline = time.monotonic() + limit
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if excess := _excess(files):
            return excess
        if (code := process.returncode) is not None:
            if code < 0:
                return f"is ended by a signal ({signal.strsignal(-code)})"
            return f"exits with {code}" if code else None
        if time.monotonic() > deadline:
            return f"does not end within {limit:.0f} s"


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its children have its process group, also once it is gone itself."""
    if sys.platform == "win32":
        if process.poll() is None:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(process.pid)], capture_output=True)
        process.kill()
    else:
        try:
            if process.poll() is None:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(_GRACE_SECONDS)
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()
