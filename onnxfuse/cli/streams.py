"""Standard output and standard error: colour, progress, encodings and closed pipes."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from onnxfuse.options import Progress
from onnxfuse.render.document import Document
from onnxfuse.render.wording import one_line, printable

MINUTE = 60.0
PLAIN_SIGNS = {"→": "->", "×": "x", "…": "...", "·": "*", "−": "-", "√": "sqrt"}


def print_document(document: Document) -> None:
    from onnxfuse.render.terminal import to_terminal

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    _write(sys.stdout, to_terminal(document, width=width, colour=_takes_styles(sys.stdout)))


def print_error(message: str, last_words: Sequence[str] = ()) -> None:
    quoted = "".join(f"  | {printable(line)}\n" for line in last_words)
    _write(sys.stderr, f"onnxfuse: {one_line(message)}\n{quoted}")


def share_one_destination() -> bool:
    """Whether a line written to both streams would be seen twice."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return False


@contextmanager
def progress_line(*, quiet: bool) -> Iterator[Progress]:
    if quiet:
        yield lambda _step: None
        return
    with _spinner() if _takes_styles(sys.stderr) else _logged() as progress:
        yield progress


@contextmanager
def _logged() -> Iterator[Progress]:
    """From a thread, since one step can take minutes, and CI ends a job that stays silent."""
    step, ended = "Starting", threading.Event()

    def note(name: str) -> None:
        nonlocal step
        step = name

    def log() -> None:
        for minutes in itertools.count(1):
            if ended.wait(MINUTE):
                return
            _write(sys.stderr, f"[{minutes} min] {one_line(step)}\n")

    (logger := threading.Thread(target=log, daemon=True)).start()
    try:
        yield note
    finally:
        ended.set()
        logger.join()


@contextmanager
def _spinner() -> Iterator[Progress]:
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Display(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Starting", total=None)
        yield lambda step: display.update(task, description=one_line(step))


def _takes_styles(stream: TextIO) -> bool:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    from rich.console import detect_legacy_windows

    return not detect_legacy_windows()  # Such a console would print the escape codes.


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    for sign, plain in PLAIN_SIGNS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Windows reports a closed pipe as an invalid argument.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            raise
        # A reader that left, such as `head`, must not change the exit code when Python flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
