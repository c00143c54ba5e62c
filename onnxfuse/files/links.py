"""Tells where paths lead, and whether two of them are one, whatever links lie on the way."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path

from onnxfuse.options import StrPath


def real_path(path: StrPath) -> Path:
    # Path.resolve raises on a loop of links before Python 3.13.
    return Path(os.path.realpath(path))


def is_link(path: Path) -> bool:
    """A symbolic link, or a junction of Windows."""
    try:
        status = path.lstat()
    except OSError:
        return False
    if sys.platform == "win32" and status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return True
    return stat.S_ISLNK(status.st_mode)


def leads_to_file(path: Path) -> bool:
    """Path.is_file raises where it may not look, as behind a link into another user's home."""
    return os.path.isfile(path)  # noqa: PTH113


def leads_to_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def is_plain_folder(path: Path) -> bool:
    return not is_link(path) and path.is_dir()


def identity(path: StrPath, *, follow: bool = True) -> Hashable | None:
    """Equal for all names of one file: links, hard links, other mounts and other spellings."""
    try:
        status = Path(path).stat(follow_symlinks=follow)
    except (OSError, ValueError):
        return None
    # Some network drives number no files.
    return (status.st_dev, status.st_ino) if status.st_ino else real_path(path)


def is_same(first: StrPath, second: StrPath) -> bool:
    """Whether both lead to one file or folder, which need not exist yet."""
    return (identity(first) or real_path(first)) == (identity(second) or real_path(second))


def entry(path: Path) -> Hashable | None:
    """The name in a folder that a rename to `path` takes over. Hard links do not share theirs."""
    own = identity(path, follow=False)
    return own and (identity(path.parent), own, path.name.casefold())


def entries_on_the_way(paths: Iterable[Path]) -> dict[Hashable, Path]:
    """Each entry whose replacement changes what one of `paths` leads to, with such a path."""
    found: dict[Hashable, Path] = {}
    seen: set[Path] = set()
    for path in paths:
        steps = [path.absolute()]
        while steps:
            if (step := steps.pop()) in seen:
                continue
            seen.add(step)
            steps.append(step.parent)
            if (own := entry(step)) and own not in found:
                found[own] = path
                if is_link(step):
                    steps.append(real_path(step.parent) / step.readlink())
    return found


def make_link(path: Path, like: Path, seen_from: Path) -> bool:
    """Makes a link that leads where `like` does, once it has moved to the real folder `seen_from`.

    Gives False where links cannot be made, as on FAT, or on Windows without the privilege.
    """
    target = real_path(like)
    links = (each for each in (like, *like.parents) if is_link(each))
    is_relative = not any(each.readlink().is_absolute() for each in list(links)[:1])
    if is_relative and target.anchor == seen_from.anchor:
        target = Path(os.path.relpath(target, seen_from))
    try:
        path.symlink_to(target, target_is_directory=leads_to_folder(like))
    except OSError:
        return False
    return is_link(path)
