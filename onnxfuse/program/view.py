"""Shows a program other models in the original's place, with none of the user's files touched."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from onnxfuse.files.links import make_link, real_path
from onnxfuse.files.readers import locations_in
from onnxfuse.files.walking import MOST_FILES

# Where links cannot be made, a tokenizer or a config is copied, and a data set is not.
_MOST_COPIED_BYTES = 50_000_000


@dataclass(frozen=True)
class Subject:
    """The model or the folder that a program is about. Its paths are absolute."""

    path: Path
    models: Mapping[str, Path]  # by their paths below the folder; a lone model's name is ""

    @classmethod
    def of(cls, path: Path, names: list[Path] | None = None) -> Subject:
        """`names` are the models of a folder."""
        # Folders are resolved, so that ".." is gone. A model that is a link stays in its own.
        path = real_path(path) if names else real_path(path.absolute().parent) / path.name
        return cls(path, {name.as_posix(): path / name for name in names} if names else {"": path})

    @property
    def top(self) -> Path:
        """A program may look for its other files up to here."""
        return self.path.parent.parent if "" in self.models else self.path.parent


def build_view(subject: Subject, swapped: Mapping[str, Path], view: Path) -> Subject:
    """Makes `view` look like the subject's `top`: the swapped models, among links to the rest."""

    def inside(path: Path) -> Path:
        return view / path.relative_to(subject.top)

    opened = {p for name in swapped for p in subject.models[name].parents}
    opened = {each for each in opened if each.is_relative_to(subject.top)}
    for name, model in subject.models.items():
        # onnxruntime refuses weights that are a link to another folder.
        if name in swapped or (model.parent in opened and locations_in(model)):
            _copy_model(swapped.get(name, model), inside(model), view)
            # A newer file would make a program rebuild the user's cache from it, through a link.
            os.utime(inside(model), ns=(time.time_ns(), model.stat().st_mtime_ns))
    opened |= {subject.top / each.relative_to(view) for each in view.rglob("*") if each.is_dir()}
    for folder in opened:
        with suppress(OSError):  # A folder that cannot be listed shows nothing.
            for path in islice(folder.iterdir(), MOST_FILES):
                _link(path, inside(path))
    return Subject(inside(subject.path), {k: inside(path) for k, path in subject.models.items()})


def _copy_model(source: Path, target: Path, view: Path) -> None:
    copies = {target: source}
    for location in locations_in(source):
        found = filter(
            Path.is_file, (each.parent / location for each in (source, real_path(source)))
        )
        if real_path(place := target.parent / location).is_relative_to(real_path(view)):
            copies.update(zip([place], found, strict=False))
    for place, file in copies.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place)


def _link(path: Path, link: Path) -> None:
    with suppress(OSError):
        is_there = link.exists() or make_link(link, path, seen_from=link.parent)
        if not is_there and path.is_file() and path.stat().st_size <= _MOST_COPIED_BYTES:
            shutil.copyfile(path, link)
