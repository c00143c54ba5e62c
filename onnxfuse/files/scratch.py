"""Scratch folders that clean up after themselves, and after runs that were killed."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxfuse.errors import InputError

if sys.platform != "win32":
    import fcntl

_PREFIX = ".onnxfuse-staging-"


@contextmanager
def claim(path: Path, *, wait: bool = False) -> Iterator[bool]:
    """Marks a file or folder as in use, until the block or the process ends.

    Gives False if another holds it, or if the system has no locks to tell.
    """
    with ExitStack() as stack:
        claimed = False
        if sys.platform != "win32":
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                claimed = True
        yield claimed


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Turns a full disk or a refusal by the system into a message."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {what}: {error.strerror or error}") from error


@contextmanager
def scratch_folder(destination: Path | None) -> Iterator[Path]:
    """An empty folder beside `destination`, so on the same file system, or a temporary one.

    Missing folders on the way are made, and removed again if they end up empty.
    """
    with ExitStack() as stack:
        with writing(destination or "to the temporary folder"):
            parent = (destination.parent if destination else Path(tempfile.gettempdir())).absolute()
            for folder in reversed(missing_folders(parent)):
                stack.callback(_remove_if_empty, folder)
                folder.mkdir(exist_ok=True)
            _remove_abandoned(parent)
            folder = _claimed_folder(parent, stack)
        yield folder


def is_scratch(path: Path) -> bool:
    return path.name.startswith(_PREFIX)


def missing_folders(folder: Path) -> list[Path]:
    """`folder` and its parents, as far as they do not exist. The innermost comes first."""
    return [path for path in [folder, *folder.parents] if not os.path.lexists(path)]


def _claimed_folder(parent: Path, stack: ExitStack) -> Path:
    while True:
        folder = parent / f"{_PREFIX}{secrets.token_hex(6)}"
        # Registered first, so that no interrupt falls between making it and arranging its removal.
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        stack.enter_context(claim(folder, wait=True))
        # Until it was claimed, another run could take it for abandoned.
        if folder.exists():
            return folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with claim(folder) as abandoned:
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
