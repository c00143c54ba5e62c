"""Every way that a command can stop early, as an exit code and one line."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import click

from onnxfuse.errors import InputError, OnnxFuseError

INTERNAL_ERROR = 70  # EX_SOFTWARE; Python's own 1 would read as "parity failed"
SIGNAL_BASE = 128
TRACEBACK_VARIABLE = "ONNXFUSE_TRACEBACK"
STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]


class Terminated(KeyboardInterrupt):
    """A signal asked the process to end. It unwinds just as Ctrl-C does."""

    def __init__(self, cause: signal.Signals) -> None:
        self.cause = cause


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    def stop(number: int, _frame: FrameType | None) -> None:
        # CI runners repeat the signal, which must not cut the clean-up short.
        signal.signal(number, signal.SIG_IGN)
        raise Terminated(signal.Signals(number))

    # A signal that is ignored, as under nohup, stays ignored.
    handled = [s for s in STOP_SIGNALS if signal.getsignal(s) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        handled = []
    for number in handled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def diagnose(error: BaseException) -> tuple[int, str]:
    if os.environ.get(TRACEBACK_VARIABLE):
        traceback.print_exception(error)
    if isinstance(error, OnnxFuseError):
        return error.exit_code, str(error)
    if isinstance(error, click.ClickException):
        return InputError.exit_code, error.format_message()
    if isinstance(error, KeyboardInterrupt | click.Abort):
        cause = error.cause if isinstance(error, Terminated) else signal.SIGINT
        return SIGNAL_BASE + cause, f"stopped by {cause.name}"
    if isinstance(error, MemoryError):
        return INTERNAL_ERROR, "ran out of memory"
    hint = f"{TRACEBACK_VARIABLE}=1 shows where"
    return INTERNAL_ERROR, f"internal error, {type(error).__name__}: {error} ({hint})"
