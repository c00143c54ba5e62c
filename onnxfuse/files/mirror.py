"""Builds the output of a folder beside its place: the models, the other files and the links."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from onnxfuse.errors import InputError
from onnxfuse.files.access import Access
from onnxfuse.files.destination import check_replaceable
from onnxfuse.files.earlier import is_equal, keep_earlier
from onnxfuse.files.folders import Folder, needed_by
from onnxfuse.files.guard import Guard
from onnxfuse.files.links import (
    entries_on_the_way,
    entry,
    is_link,
    is_plain_folder,
    is_same,
    leads_to_folder,
    make_link,
    real_path,
)
from onnxfuse.files.readers import weights_named_by
from onnxfuse.files.scratch import scratch_folder, writing
from onnxfuse.files.tree import can_swap, publish_tree
from onnxfuse.files.walking import files_above, files_below


@dataclass
class Published:
    """What the user should hear of. The paths are relative to the output."""

    kept: dict[Path, Path] = field(default_factory=dict)  # earlier files, with their new names
    opened: dict[Path, Path] = field(default_factory=dict)  # links that became folders, with ends
    unmade: list[Path] = field(default_factory=list)  # links that this file system cannot hold


class Mirror:
    """The caller writes the models below `path`, where they will lie below the destination."""

    path: Path

    def __init__(self, folder: Folder, destination: Path, guard: Guard) -> None:
        self._folder, self._guard = folder, guard
        self._shown, self._old = destination, real_path(destination)
        self._in_place = is_same(folder.root, destination)
        self._copies = [] if self._in_place else folder.others
        ends = ((name, real_path(folder.root / name)) for name in folder.links)
        self._links = sorted(name for name, end in ends if real_path(self._old / name) != end)

    def check(self, written: Collection[Path]) -> None:
        """Refuses if putting the `written` files and the others in place would fail or do harm."""
        root, shown = self._folder.root, self._shown
        names = {*written, *self._copies, *self._links}
        with writing(shown):
            same = {n for n in [*self._copies, *self._links] if is_equal(root / n, shown / n)}
        links = set(self._links)
        for name in sorted(names):
            if link := self._link_above(name):
                if not self._in_place and name not in same:
                    self._guard.check(shown / link)
                continue
            if name not in links:
                check_replaceable(shown / name)
            elif is_plain_folder(shown / name):
                raise InputError(
                    f"cannot write {shown / name}: it is a folder, and {root / name} is a link "
                    "that leaves the input; move the folder away"
                )
            if name not in same or name in links:
                self._guard.check(shown / name, in_place=self._in_place)
        self._require_no_other_reader(names, names - same)

    def publish(self, written: Mapping[Path, Path]) -> Published:
        """`written` has the model of the input that each file below `path` may be made from."""
        made = {name: model for name, model in written.items() if (self.path / name).exists()}
        self.check(made)
        root, published = self._folder.root, Published()
        for name in self._copies:
            self._copy(name)
        with writing(self._shown):
            for name, model in made.items():
                sources = [root / model, *weights_named_by(root / model)]
                self._settle(name, Access.of(sources) & self._gates(model))
            for name in self._links:
                self._link(name, root / name, published)
            names = [*made, *self._copies, *(n for n in self._links if n not in published.unmade)]
            for link in sorted({link for name in names if (link := self._link_above(name))}):
                published.opened[link] = real_path(self._old / link)
                self._link_the_rest(link, published)
            published.kept = self._keep_earlier(names, made)
            for folder in {parent for name in names for parent in name.parents}:
                self._folder_access(folder).restrict(self.path / folder)
            publish_tree(self.path, self._old)
        return published

    def _link_above(self, name: Path) -> Path | None:
        """The link of the output that a write to `name` would pass through."""
        links = (each for each in reversed(name.parents[:-1]) if is_link(self._old / each))
        return next((each for each in links if leads_to_folder(self._old / each)), None)

    def _replaces(self, name: Path) -> bool:
        return os.path.lexists(self._old / name) and not self._link_above(name)

    def _require_no_other_reader(self, names: set[Path], changed: set[Path]) -> None:
        """A file that stays must not be left with another model's weights."""
        top = self._shown
        if not (at_risk := [name for name in changed if os.path.lexists(top / name)]):
            return
        replaced = {entry(top / name) for name in names if self._replaces(name)}
        # A folder with two names is walked under one, so those that are written to are added.
        homes = {top / parent for name in at_risk for parent in name.parents}
        beside = (file for home in sorted(homes) for file in files_below(home, depth=0))
        files = dict.fromkeys([*files_below(top), *beside, *files_above(top)])
        gone = {top / name for name in names}
        for file in files:
            if file not in gone and weights_named_by(file):
                is_inside = file.is_relative_to(top)
                # What lies behind a link is not touched, but is no longer found by its name here.
                own = [n for n in at_risk if is_inside or self._replaces(n)]
                needed = needed_by(top, own, [file])
                if needed and replaced.isdisjoint(entries_on_the_way([file])):
                    raise InputError(f"cannot write {top / min(needed)}: {file} needs it")

    def _copy(self, name: Path) -> None:
        source = self._folder.root / name
        try:
            opened = source.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from error
        with opened, writing(self._shown / name):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.path / name).open("xb") as copy:
                shutil.copyfileobj(opened, copy)
            self._settle(name, Access.of([source]) & self._gates(name), source.stat().st_mode)

    def _settle(self, name: Path, access: Access, executable: int = 0) -> None:
        new = self.path / name
        old = self._old / name if self._replaces(name) else new
        access.settle(new, replacing=old, executable=executable)

    def _gates(self, name: Path) -> Access:
        """A folder that is there already keeps its permissions, so the file must make up for it."""
        access = Access()
        for parent in () if self._in_place else name.parents:
            own = Access.through(self._folder.root / parent)
            if self._replaces(parent) and not is_link(self._old / parent):
                there = Access.through(self._old / parent)
                access &= Access() if there & own == there else own
        return access

    def _folder_access(self, name: Path) -> Access:
        source = self._folder.root / name
        if name == Path():
            return Access.of([real_path(source)])
        return Access.of([source]) & self._gates(name)

    def _link(self, name: Path, like: Path, published: Published) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if not make_link(self.path / name, like, seen_from=(self._old / name).parent):
            published.unmade.append(name)

    def _link_the_rest(self, folder: Path, published: Published) -> None:
        """What a link led to is still found in the folder that takes its place."""
        for path in sorted((self._old / folder).iterdir()):
            name = folder / path.name
            if not os.path.lexists(self.path / name):
                self._link(name, path, published)
            elif leads_to_folder(path) and is_plain_folder(self.path / name):
                self._link_the_rest(name, published)

    def _keep_earlier(self, names: list[Path], made: Collection[Path]) -> dict[Path, Path]:
        replaced = set(filter(self._replaces, names))
        root = self._folder.root
        # Unless that was asked for, a model that lies below the input is not ours to replace.
        is_inside = not self._in_place and self._folder.holds_skipped
        copies = {n for n in self._links if is_equal(root / n, self._old / n)}
        precious = {n for n in replaced - copies if is_inside or n not in made}
        return keep_earlier(self._old, self.path, replaced, precious)


@contextmanager
def stage_folder(
    folder: Folder, destination: Path, written: Collection[Path], guard: Guard
) -> Iterator[Mirror]:
    """Refuses now, before the work, if the result with these files could not be put in place."""
    real = real_path(destination)
    if os.path.lexists(destination) and not real.is_dir():
        raise InputError(f"cannot write {destination}: it is a file, and the input is a folder")
    mirror = Mirror(folder, destination, guard)
    mirror.check(written)
    is_inside = real.exists() and not can_swap(real)
    with scratch_folder(real / "file" if is_inside else real, guard.folder_access(real)) as scratch:
        mirror.path = scratch / "new"
        mirror.path.mkdir()
        yield mirror
