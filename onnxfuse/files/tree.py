"""Builds the new content of a folder beside it, and puts all of it in place or none."""

from __future__ import annotations

import ctypes
import filecmp
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.destination import check_replaceable, settle
from onnxfuse.files.folders import weights_of
from onnxfuse.files.scratch import is_scratch, missing_folders, scratch_folder, writing
from onnxfuse.files.weights import real_path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class StagedTree:
    """Files are written below `path`, where they will lie below the destination."""

    def __init__(self, scratch: Path, destination: Path, files: Collection[Path]) -> None:
        self.path, self._scratch, self._destination = scratch / "new", scratch, destination
        self._taken = set(files)
        self.path.mkdir()

    def copy(self, source: Path, name: Path) -> None:
        old, new = self._destination / name, self.path / name
        with writing(old):
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, new)
            new.chmod(new.stat().st_mode | source.stat().st_mode & 0o111)
            settle(new, like=old)

    def keep_earlier(self, name: Path) -> Path | None:
        """If publishing would replace a different file, that gets the name which is returned."""
        old, new = self._destination / name, self.path / name
        with writing(old):
            if not (old.is_file() and new.exists()) or filecmp.cmp(old, new, shallow=False):
                return None
            spare = (name.with_name(f"{name.name}.old{n or ''}") for n in count())
            free = (each for each in spare if not os.path.lexists(self._destination / each))
            self._taken.add(kept := next(each for each in free if each not in self._taken))
            shutil.copy2(old, self.path / kept)
            return kept

    def publish(self) -> None:
        destination = self._destination
        with writing(destination):
            files = [p.relative_to(self.path) for p in sorted(self.path.rglob("*")) if p.is_file()]
            if not destination.exists():
                self.path.rename(destination)
            elif not (_can_swap(destination) and self._swap()):
                self._move_one_by_one(files)

    def _swap(self) -> bool:
        """One step that even SIGKILL cannot split. The old files join the new ones first."""
        try:
            _link_missing(self._destination, self.path)
            exchange = ctypes.CDLL(None).renameat2
        except (OSError, AttributeError):
            return False
        new, old = map(os.fsencode, (self.path, self._destination))
        return bool(exchange(_AT_FDCWD, new, _AT_FDCWD, old, _RENAME_EXCHANGE) == 0)

    def _move_one_by_one(self, files: Iterable[Path]) -> None:
        with ExitStack() as undo:
            for number, name in enumerate(files):
                new, final, aside = self.path / name, self._destination / name, self._scratch
                for folder in reversed(missing_folders(final.parent)):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                if os.path.lexists(final):
                    undo.callback(_move_if_there, aside / str(number), final)
                    final.rename(aside / str(number))
                else:
                    undo.callback(final.unlink, missing_ok=True)
                new.rename(final)
            undo.pop_all()


@contextmanager
def stage_tree(destination: Path, files: Collection[Path]) -> Iterator[StagedTree]:
    """Refuses now, before the work, if one of `files` could not be put in place."""
    real = real_path(destination)
    if os.path.lexists(destination) and not real.is_dir():
        raise InputError(f"cannot write {destination}: it is a file, and the input is a folder")
    for name in files:
        check_replaceable(destination / name)
    _require_no_other_reader(destination, set(files))
    is_inside = real.exists() and not _can_swap(real)
    with scratch_folder(real / "file" if is_inside else real) as scratch:
        yield StagedTree(scratch, real, files)


def _require_no_other_reader(destination: Path, files: set[Path]) -> None:
    """A model that stays in the destination must not be left with another model's weights."""
    for model in sorted(destination.rglob("*.onnx")):
        name = model.relative_to(destination)
        if name in files or any(map(is_scratch, name.parents)):
            continue
        try:
            shared = files.intersection(weights_of(destination, name))
        except InputError:  # It is broken already.
            continue
        if shared:
            raise InputError(f"cannot write {destination / min(shared)}: {model} needs it")


def _can_swap(folder: Path) -> bool:
    """Not under the feet of the shell that called, and not across a mount."""
    is_free = not real_path(Path.cwd()).is_relative_to(folder) and not os.path.ismount(folder)
    return sys.platform == "linux" and is_free and os.access(folder.parent, os.W_OK)


def _link_missing(old: Path, new: Path) -> None:
    new.mkdir(exist_ok=True)
    for path in old.iterdir():
        twin = new / path.name
        if path.is_symlink() and twin.is_dir():
            raise IsADirectoryError(path)  # The new files belong where the link leads.
        if path.is_dir() and not path.is_symlink():
            if os.path.ismount(path) or is_scratch(path):
                raise IsADirectoryError(path)
            _link_missing(path, twin)
        elif not os.path.lexists(twin):
            os.link(path, twin, follow_symlinks=False)
    owner = old.stat()
    os.chown(new, owner.st_uid, owner.st_gid)
    shutil.copystat(old, new)


def _move_if_there(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        source.replace(target)
