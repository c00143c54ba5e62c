"""Inputs and expected outputs as numpy's files: .npz, .npy, and folders of them."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from onnxfuse.data.case import Case
from onnxfuse.data.files.common import Allowance, find_files
from onnxfuse.errors import InputError
from onnxfuse.files import Guard, SideFile
from onnxfuse.graph.interface import Port, list_names
from onnxfuse.options import RunOptions, StrPath

UNNAMED = "arr_0"  # as np.savez calls an array that it is given no name for
# An .npz file holds arrays only, so item 0 of a sequence "x" is stored as "x[0]", and a map as
# "x[keys]" and "x[values]". "x[]" stands for an empty sequence.
_PART = re.compile(r"(.+)\[(\d*|keys|values)\]")
_LABELS = re.compile(r"(labels?|targets?)\.npy", re.I)
_SIGNATURE = b"onnxfuse: a failing input"

Flags = TypeVar("Flags", bound=RunOptions)


def find_arrays(source: Path) -> list[Path]:
    return find_files(source, {".npz", ".npy"})


def model_folders(source: Path) -> list[Path]:
    """The subfolders that are named after a model, as `--save-inputs` writes them for a folder."""
    homes = {path.parent for path in find_arrays(source)} if source.is_dir() else set()
    return sorted(each for each in homes - {source} if each.suffix.lower() == ".onnx")


def array_cases(source: Path, ports: Mapping[str, Port]) -> Iterator[Case]:
    """A case for each file. Where .npy files are named after ports, their folder makes one."""
    if not source.is_dir():
        yield Case(str(source), _read_file(source, ports))
        return
    if len(folders := model_folders(source)) > 1:
        raise InputError(
            f"{source} holds the inputs of several models; give one of "
            f"{list_names([str(each) for each in folders])}"
        )
    paths = sorted(find_arrays(source), key=lambda path: path.parent)
    allowance = Allowance(source, len(paths), "files")
    for folder, group in groupby(paths, lambda path: path.parent):
        files = list(group)
        named = [path for path in files if is_lone_array(path)]
        if any(path.stem in ports for path in named):
            feed = {path.stem: read_npy(path) for path in named}
            allowance.spend(feed.values())
            yield Case(str(folder), feed)
            files = [path for path in files if not is_lone_array(path)]
        files = [path for path in files if not _LABELS.fullmatch(path.name)] or files
        for path in files:
            allowance.spend((feed := _read_file(path, ports)).values())
            yield Case(str(path), feed)


def is_lone_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _read_file(path: Path, ports: Mapping[str, Port]) -> dict[str, Any]:
    if is_lone_array(path):
        return {path.stem if path.stem in ports else UNNAMED: read_npy(path)}
    return _read_npz(path, ports)


def with_guarded_saving(options: Flags, guard: Guard) -> Flags:
    """Refuses now, before the work, a --save-failing that would replace a file in use."""
    path = options.save_failing
    return replace(options, save_failing=_failing_file(path, guard)) if path else options


def _failing_file(path: StrPath, guard: Guard) -> SideFile:
    # One that is guarded already comes from the run on a whole folder, which knows more.
    if isinstance(path, SideFile):
        return path
    return SideFile(
        Path(path), "--save-failing", guard, partial(has_signature, signature=_SIGNATURE)
    )


def has_signature(path: Path, signature: bytes) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == signature
    except (OSError, zipfile.BadZipFile):
        return False


def save_case(case: Case, path: StrPath) -> None:
    _failing_file(path, Guard([])).write(to_archive(case, _SIGNATURE))


def to_archive(case: Case, signature: bytes) -> bytes:
    """A file that `--inputs` reads back. Its signature lets a later run replace it."""
    arrays: dict[str, Any] = {}
    for name, value in case.feed.items():
        if isinstance(value, Mapping):
            arrays |= {f"{name}[keys]": list(value), f"{name}[values]": list(value.values())}
        elif isinstance(value, list):
            arrays |= {f"{name}[{i}]": item for i, item in enumerate(value)} or {f"{name}[]": []}
        elif value is not None:
            arrays[name] = value
    buffer = io.BytesIO()
    # Not np.savez, which takes inputs named "file" or "allow_pickle" for its own arguments.
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = signature
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.kind == "O" else array)
    return buffer.getvalue()


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except RuntimeError as error:  # of zipfile, for a password or an unknown compression
        raise InputError(f"{path} cannot be unpacked: {error}") from error
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        if "Object arrays" in str(error):
            message = "holds pickled objects, which are not read; store text with dtype=str"
            raise InputError(f"{path} {message}") from error
        raise InputError(f"{path} is not {kind}") from error


def read_npy(path: Path) -> Any:
    with reading(path, "a .npy file"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _member(archive: Mapping[str, Any], key: str, is_spare: bool) -> Any:
    """Labels are often pickled. They are left out anyway, so an empty array stands for them."""
    try:
        return archive[key]
    except ValueError:
        if is_spare and not _PART.fullmatch(key):
            return np.zeros(0)
        raise


def _read_npz(path: Path, ports: Mapping[str, Port]) -> dict[str, Any]:
    with reading(path, "an .npz file"), path.open("rb") as file:
        archive = np.load(file, allow_pickle=False)
        if isinstance(archive, np.ndarray):
            return {UNNAMED: archive}
        is_complete = all(name in archive for name, port in ports.items() if port.required)
        arrays = {key: _member(archive, key, is_complete and key not in ports) for key in archive}
    if not arrays and any(p.required for p in ports.values()):
        raise InputError(f"{path} holds no arrays")
    feed: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        if key not in ports and (part := _PART.fullmatch(key)):
            parts.setdefault(part[1], {})[part[2]] = array
        else:
            feed[key] = array
    for name, found in parts.items():
        if found.keys() == {"keys", "values"}:
            feed[name] = dict(zip(found["keys"].tolist(), found["values"].tolist(), strict=False))
        else:
            feed[name] = [found[key] for key in sorted(filter(str.isdigit, found), key=int)]
    return feed
