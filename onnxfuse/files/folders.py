"""Lists the models of a folder, their weights files, and all else that it holds."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.opening import open_source
from onnxfuse.files.scratch import is_scratch
from onnxfuse.files.weights import real_path
from onnxfuse.options import StrPath

MOST_FILES, DEEPEST = 100_000, 32


@dataclass(frozen=True)
class Folder:
    """Every path is relative to `root`."""

    root: Path
    models: dict[Path, list[Path]]  # each with its weights files
    others: list[Path]


def read_folder(root: Path, skipped: Collection[StrPath] = ()) -> Folder:
    """Links are followed, as in the hub's cache. Refuses a folder with a model that is broken."""
    files: list[Path] = []
    try:
        for path in _files(root, [real_path(root)], {real_path(Path(each)) for each in skipped}):
            files.append(path.relative_to(root))
            if len(files) > MOST_FILES:
                raise InputError(f"{root} holds more than {MOST_FILES:,} files")
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    models = {path: weights_of(root, path) for path in files if _is_model(path)}
    if not models:
        inside = (p for p in skipped if real_path(root) in real_path(Path(p)).parents)
        aside = "".join(f", leaving aside {path}" for path in inside)
        raise InputError(f"{root}: there is no .onnx file in this folder, or below it{aside}")
    taken = {*models, *(path for own in models.values() for path in own)}
    return Folder(root, models, [path for path in files if path not in taken])


def _is_model(path: Path) -> bool:
    # macOS leaves a file with that prefix beside each one that it archives.
    return path.suffix.lower() == ".onnx" and not path.name.startswith("._")


def _files(folder: Path, above: list[Path], skipped: set[Path]) -> Iterator[Path]:
    if len(above) > DEEPEST:
        raise InputError(f"{folder} lies more than {DEEPEST} folders deep")
    for path in sorted(folder.iterdir()):
        real = real_path(path)
        if path.name == ".git" or is_scratch(path) or real in skipped:
            continue
        if path.is_dir():
            if any(each.is_relative_to(real) for each in above):
                raise InputError(f"{path} is a link to a folder that holds it")
            yield from _files(path, [*above, real], skipped)
        elif path.is_file():
            yield path
        else:
            what = "a broken link" if path.is_symlink() else "a pipe, a socket or a device"
            raise InputError(f"{path} is {what}")


def weights_of(root: Path, model: Path) -> list[Path]:
    with open_source(root / model) as opened:
        found = (Path(os.path.normpath(model.parent / each)) for each in opened.weights.locations)
        return sorted(set(found))
