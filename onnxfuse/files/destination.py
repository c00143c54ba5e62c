"""Checks the path of an output, and replaces what is there in one step."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.access import Access
from onnxfuse.files.guard import Guard
from onnxfuse.files.links import real_path
from onnxfuse.files.parse import TEXT_SUFFIXES
from onnxfuse.files.scratch import missing_folders, move, scratch_folder, writing
from onnxfuse.options import StrPath

# onnx and onnxruntime choose their parser by these, and would not read a binary model.
_OTHER_FORMATS = {
    *TEXT_SUFFIXES,
    *(".ort", ".json", ".onnxjson", ".textproto", ".txtpb", ".pbtxt", ".prototxt"),
}


def check_destination(destination: StrPath, guard: Guard) -> None:
    """Raises InputError now, before the work, if a model could not be saved as `destination`."""
    path = Path(destination)
    if os.fspath(destination).endswith(("/", os.sep)):
        raise InputError(f"cannot write {destination}: it is a folder; give a file name")
    check_replaceable(path)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"cannot write {path}: the output is binary ONNX, so name it .onnx")
    guard.check_model(path)
    _try_out(path, guard.model_access & guard.folder_access(path))


def _try_out(path: Path, access: Access) -> None:
    # Only trying tells: root, access lists and read-only mounts all overrule the mode bits.
    with scratch_folder(path, access) as folder, writing(path):
        (folder / path.name).touch()


def check_replaceable(path: Path) -> None:
    with writing(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; give a file name")
        if _is_stream(path):
            raise InputError(f"cannot write {path}: it is a device or a pipe, not a file")
        if path.exists() and not path.is_symlink() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: the file is read-only")
        nearest = path.absolute().parents[len(missing_folders(path.absolute().parent))]
        if not nearest.is_dir():
            raise InputError(f"cannot write {path}: {nearest} is not a folder")


@dataclass(frozen=True)
class SideFile(os.PathLike[str]):
    """A report or a failing input. Making one asks the guard, and so does writing it."""

    path: Path
    flag: str
    guard: Guard
    is_earlier: Callable[[Path], bool]  # whether a file is one of this kind
    follows_link: bool = False

    def __post_init__(self) -> None:
        self._check()
        # It is worked out now, since a save in place changes the files that it is read from.
        _ = self.guard.data_access

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    def try_out(self) -> None:
        """Raises InputError if it could not be written."""
        with writing(self.path):
            if not _is_stream(self.path):
                check_replaceable(self._target)
                _try_out(self._target, self._folder_access)

    def write(self, data: bytes) -> None:
        """Whole or not at all. A stream such as /dev/stdout is written to."""
        self._check()
        with writing(self.path):
            if _is_stream(self.path):
                with self.path.open("ab") as stream:
                    stream.write(data)
                return
            target = self._target
            check_replaceable(target)
            with scratch_folder(target, self._folder_access) as folder:
                (folder / "file").write_bytes(data)
                self.guard.data_access.settle(folder / "file", replacing=target)
                move(folder / "file", target)

    @property
    def _target(self) -> Path:
        return real_path(self.path) if self.follows_link else self.path

    @property
    def _folder_access(self) -> Access:
        return self.guard.data_access & self.guard.folder_access(self._target)

    def _check(self) -> None:
        self.guard.check_side_file(self.path, self.flag, self.is_earlier)


def _is_stream(path: Path) -> bool:
    # /dev/stdout and /dev/fd/1 are links that may lead to a regular file.
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd")):
        return path.exists() and not path.is_dir()
    return path.exists() and not (path.is_file() or path.is_dir())
