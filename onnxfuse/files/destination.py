"""Checks the path of an output, and replaces what is there in one step."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.load import LoadedModel, source_files
from onnxfuse.files.parse import TEXT_SUFFIXES
from onnxfuse.files.scratch import missing_folders, scratch_folder, writing
from onnxfuse.files.weights import real_path
from onnxfuse.options import StrPath

# onnx and onnxruntime choose their parser by these, and would not read a binary model.
_OTHER_FORMATS = {
    *TEXT_SUFFIXES,
    *(".ort", ".json", ".onnxjson", ".textproto", ".txtpb", ".pbtxt", ".prototxt"),
}


def check_destination(destination: StrPath, loaded: LoadedModel) -> None:
    """Raises InputError now, before the work, if a model could not be saved as `destination`."""
    path = Path(destination)
    if os.fspath(destination).endswith(("/", os.sep)):
        raise InputError(f"cannot write {destination}: it is a folder; give a file name")
    check_replaceable(path)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"cannot write {path}: the output is binary ONNX, so name it .onnx")
    if real_path(path) in source_files(loaded.model).weights:
        raise InputError(f"cannot write {path}: it holds the weights of {loaded.label}")
    # Only trying tells: root, access lists and read-only mounts all overrule the mode bits.
    with scratch_folder(path) as folder, writing(path):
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


def write_atomically(path: StrPath, data: bytes) -> None:
    """Writes a small file whole or not at all. A stream such as /dev/stdout is written to."""
    target = Path(path)
    with writing(target):
        if _is_stream(target):
            with target.open("ab") as stream:
                stream.write(data)
            return
        check_replaceable(target)
        with scratch_folder(target) as folder:
            (folder / "file").write_bytes(data)
            settle(folder / "file", like=target)
            (folder / "file").replace(target)


def settle(file: Path, *, like: Path) -> None:
    """Gets `file` ready to be renamed into place: on the disk, and as private as `like` is."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    if like.is_file() and not like.is_symlink():
        file.chmod(stat.S_IMODE(like.stat().st_mode))


def _is_stream(path: Path) -> bool:
    # /dev/stdout and /dev/fd/1 are links that may lead to a regular file.
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd")):
        return path.exists() and not path.is_dir()
    return path.exists() and not (path.is_file() or path.is_dir())
