"""Puts the new content of a folder in place: all of it, or none."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from onnxfuse.files.links import is_link, is_plain_folder, real_path
from onnxfuse.files.scratch import EARLIER, is_scratch, move, private_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def can_swap(folder: Path) -> bool:
    """Not under the feet of the shell that called, and not across a mount."""
    is_free = not real_path(Path.cwd()).is_relative_to(folder) and not os.path.ismount(folder)
    return sys.platform == "linux" and is_free and os.access(folder.parent, os.W_OK)


def publish_tree(new: Path, destination: Path) -> None:
    """What `new` does not hold stays. A link in `destination` is replaced, never followed."""
    if not destination.exists():
        move(new, destination)
        return
    # Listed first, since a swap that fails half-way leaves the old files among the new.
    names = list(_to_move(new, destination, Path()))
    if not (can_swap(destination) and _swap(new, destination)):
        _move_one_by_one(new, destination, names)


def _to_move(new: Path, destination: Path, folder: Path) -> Iterator[Path]:
    for path in sorted((new / folder).iterdir()):
        name = folder / path.name
        if is_plain_folder(path) and is_plain_folder(destination / name):
            yield from _to_move(new, destination, name)
        else:
            yield name


def _swap(new: Path, old: Path) -> bool:
    """One step that even SIGKILL cannot split. The old files join the new ones first."""
    try:
        _link_missing(old, new)
        exchange = ctypes.CDLL(None).renameat2
    except (OSError, AttributeError):
        return False
    paths = os.fsencode(new), os.fsencode(old)
    return bool(exchange(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)


def _link_missing(old: Path, new: Path) -> None:
    new.mkdir(exist_ok=True)
    for path in old.iterdir():
        twin = new / path.name
        if is_plain_folder(path):
            if os.path.ismount(path) or is_scratch(path) or is_link(twin):
                raise IsADirectoryError(path)
            _link_missing(path, twin)
        elif not os.path.lexists(twin):
            os.link(path, twin, follow_symlinks=False)
    if sys.platform != "win32":
        owner = old.stat()
        os.chown(new, owner.st_uid, owner.st_gid)
    shutil.copystat(old, new)


def _move_one_by_one(new: Path, destination: Path, names: list[Path]) -> None:
    """The old files wait in a folder that no later run clears, in case this one is killed."""
    aside = private_folder(destination, EARLIER)
    try:
        with ExitStack() as undo:
            for name in names:
                final = destination / name
                if os.path.lexists(final):
                    (aside / name).parent.mkdir(parents=True, exist_ok=True)
                    undo.callback(_move_if_there, aside / name, final)
                    move(final, aside / name)
                undo.callback(_take_back, final, new / name)
                move(new / name, final)
            undo.pop_all()
    except BaseException:
        for folder, _, _ in os.walk(aside, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _take_back(final: Path, new: Path) -> None:
    if not os.path.lexists(new):
        move(final, new)


def _move_if_there(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        move(source, target)
