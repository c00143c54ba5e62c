"""Scratch folders that clean up after themselves, and after runs that were killed."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.access import Access

if sys.platform != "win32":
    import fcntl

_STAGING, _CLAIM, EARLIER = (f".onnxfuse-{use}-" for use in ("staging", "claim", "earlier"))
# On Windows a virus scanner, or a process that is just ending, holds a file for a moment.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()

# Folders in which a runtime still had a file open, each with the parents that were made for it.
_leftovers: list[tuple[Path, list[Path]]] = []


@contextmanager
def claim(path: Path, *, wait: bool = False, later: Path | None = None) -> Iterator[bool]:
    """Marks a file or folder as in use, until the block or the process ends.

    The mark also holds once it is renamed to `later`. Gives False if another holds it, or if the
    system has no locks to tell.
    """
    with ExitStack() as stack:
        claimed = False
        with suppress(OSError):
            if sys.platform == "win32":
                # An open file cannot be renamed, so a marker is held, which goes with its handle.
                final = later or path
                marker = _CLAIM + hashlib.sha256(os.fsencode(final.name)).hexdigest()[:12]
                for pause in _PAUSES if wait else ():
                    time.sleep(pause * final.with_name(marker).exists())
                flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
                stack.callback(os.close, os.open(final.with_name(marker), flags))
            else:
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
        is_held = sys.platform == "win32" and isinstance(error, PermissionError)
        hint = "; another program may have it open" if is_held else ""
        raise InputError(f"cannot write {what}: {error.strerror or error}{hint}") from error


def move(source: Path, target: Path) -> Path:
    """Renames in one step, also over a file."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(pause)
    return source.replace(target)


@contextmanager
def scratch_folder(destination: Path | None, access: Access | None = None) -> Iterator[Path]:
    """An empty folder beside `destination`, so on the same file system, or a temporary one.

    Missing folders on the way are made within `access`, and removed again if they end up empty.
    """
    with ExitStack() as stack:
        with writing(destination or "to the temporary folder"):
            parent = (destination.parent if destination else Path(tempfile.gettempdir())).absolute()
            made = missing_folders(parent)
            stack.callback(_remove_empty, made)
            for folder in reversed(made):
                (access or Access()).make_folder(folder)
            _remove_abandoned(parent)
            folder = _claimed_folder(parent, made, _mode(is_published=bool(destination)), stack)
        yield folder


def remove_leftovers() -> None:
    """Tries again with the scratch folders that were in use when their time was up."""
    waiting, _leftovers[:] = list(_leftovers), []
    for folder, made in waiting:
        _remove(folder, made)
        _remove_empty(made)


def is_scratch(path: Path) -> bool:
    return path.name.startswith((_STAGING, _CLAIM, EARLIER))


def missing_folders(folder: Path) -> list[Path]:
    """`folder` and its parents, as far as they do not exist. The innermost comes first."""
    return [path for path in [folder, *folder.parents] if not os.path.lexists(path)]


def private_folder(parent: Path, prefix: str) -> Path:
    """A new folder that is never removed unasked."""
    folder = parent / f"{prefix}{secrets.token_hex(6)}"
    folder.mkdir(mode=_mode(is_published=True))
    return folder


def _mode(*, is_published: bool) -> int:
    # On Windows, 0o700 makes an owner-only access list, which files keep when they are moved out.
    return 0o777 if is_published and sys.platform == "win32" else 0o700


def _claimed_folder(parent: Path, made: list[Path], mode: int, stack: ExitStack) -> Path:
    while True:
        folder = parent / f"{_STAGING}{secrets.token_hex(6)}"
        # Registered first, so that no interrupt falls between making it and arranging its removal.
        stack.callback(_remove, folder, made)
        folder.mkdir(mode=mode)
        stack.enter_context(claim(folder, wait=True))
        # Until it was claimed, another run could take it for abandoned.
        if folder.exists():
            return folder


def _remove(folder: Path, made: list[Path]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        _leftovers.append((folder, made))


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_STAGING}*"):
        with claim(folder) as abandoned:
            if abandoned:
                shutil.rmtree(folder, ignore_errors=True)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
