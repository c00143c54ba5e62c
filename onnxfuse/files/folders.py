"""Lists the models of a folder, their weights files, and all else that it holds."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from onnxfuse.errors import InputError
from onnxfuse.files import hub
from onnxfuse.files.file_kinds import identify_failed_download
from onnxfuse.files.links import entries_on_the_way, entry, is_link, leads_to_file, real_path
from onnxfuse.files.opening import open_source
from onnxfuse.files.parse import FIRST_BYTE
from onnxfuse.files.readers import head_of, is_binary_model, weights_named_by
from onnxfuse.files.walking import DEEPEST, MOST_FILES, is_left_out
from onnxfuse.options import StrPath


@dataclass(frozen=True)
class Folder:
    """Every path is relative to `root`."""

    root: Path
    models: dict[Path, list[Path]]  # each with its weights files
    others: list[Path]  # the files to copy
    links: list[Path]  # the files and folders that lie outside, and are not to be copied
    held: dict[Path, Path]  # the weights files that must not change, each with who else needs it
    holds_skipped: bool  # whether a skipped folder lies in it, or behind one of its links


class _Item(NamedTuple):
    path: Path
    is_own: bool  # whether its content belongs to the folder
    is_file: bool = True


def read_folder(root: Path, skipped: Collection[StrPath] = ()) -> Folder:
    """Refuses a folder with a model that is broken."""
    real_root, found = real_path(root), dict[Path, _Item]()
    walk = _Walk(real_root, {real_path(each) for each in skipped})
    try:
        for item in walk.inside(root, [real_root]):
            found[item.path.relative_to(root)] = item
            if len(found) > MOST_FILES:
                raise InputError(f"{root} holds more than {MOST_FILES:,} files")
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    models = {name: _weights_of(root, name) for name, item in found.items() if _is_model(item)}
    if not models:
        inside = (p for p in skipped if real_root in real_path(p).parents)
        aside = "".join(f", leaving aside {path}" for path in inside)
        raise InputError(f"{root}: there is no .onnx file in this folder, or below it{aside}")
    weights = {name for own in models.values() for name in own}
    rest = [name for name in found if name not in models and name not in weights]
    held = needed_by(root, weights, (root / name for name in rest if found[name].is_file))
    # What is hidden is more than weights, even if a model reads some of its bytes.
    held |= {name: name for name in weights if _is_hidden(name) and name in found}
    others = [name for name in [*rest, *held] if name in found and name not in models]
    copied = sorted(name for name in others if found[name].is_own)
    filled = {parent for name in [*models, *weights, *copied] for parent in name.parents}
    foreign = {name for name in others if not found[name].is_own and name not in filled}
    links = sorted(name for name in foreign if foreign.isdisjoint(name.parents))
    return Folder(root, models, copied, links, held, walk.has_skipped)


def needed_by(top: Path, names: Collection[Path], files: Iterable[Path]) -> dict[Path, Path]:
    """Those of `names`, which lie below `top`, that one of `files` has weights in."""
    by_entry = {entry(top / name): name for name in names}
    by_spelling = {os.path.abspath(top / name): name for name in names}  # noqa: PTH100
    needed: dict[Path, Path] = {}
    for file in files if names else ():
        paths = weights_named_by(file)
        spelled = (by_spelling.get(os.path.abspath(path)) for path in paths)  # noqa: PTH100
        reached = (by_entry.get(each) for each in entries_on_the_way(paths))
        needed |= {name: file for name in [*spelled, *reached] if name}
    return needed


def _is_hidden(name: Path) -> bool:
    return any(part.startswith(".") for part in name.parts)


def _is_model(item: _Item) -> bool:
    # macOS leaves a file with that prefix beside each one that it archives.
    if item.path.suffix.lower() != ".onnx" or item.path.name.startswith("._") or not item.is_file:
        return False
    # A link may have any name. A model that is cut short, or was never fetched, is still one.
    if item.is_own or is_binary_model(item.path):
        return True
    head = head_of(item.path)
    return head.startswith(FIRST_BYTE) or bool(identify_failed_download(head))


def _weights_of(root: Path, model: Path) -> list[Path]:
    with open_source(root / model) as opened:
        for location in opened.weights.locations:
            if any(map(is_left_out, map(Path, Path(location).parts))):
                raise InputError(f"weights file {location!r} is refused: no weights belong there")
        found = (Path(os.path.normpath(model.parent / each)) for each in opened.weights.locations)
        return sorted(set(found))


@dataclass
class _Walk:
    """In each method, `above` holds the real paths of the folders that were entered."""

    root: Path
    skipped: set[Path]
    has_skipped: bool = False

    def inside(self, folder: Path, above: list[Path]) -> Iterator[_Item]:
        if len(above) > DEEPEST:
            raise InputError(f"{folder} lies more than {DEEPEST} folders deep")
        for path, real in self._listing(folder, above).items():
            if not self._holds(real):
                yield from self._behind_link(path, real, above)
            elif path.is_dir():
                if any(each.is_relative_to(real) for each in above):
                    raise InputError(f"{path} is a link to a folder that holds it")
                yield from self.inside(path, [*above, real])
            elif path.is_file():
                yield _Item(path, is_own=True)
            else:
                what = "a broken link" if path.is_symlink() else "a pipe, a socket or a device"
                raise InputError(f"{path} is {what}")

    def _behind_link(self, link: Path, real: Path, above: list[Path]) -> list[_Item]:
        is_expected = link.suffix.lower() == ".onnx" or hub.leads_to_blob(link)
        if is_expected and not os.path.exists(link):  # noqa: PTH110
            raise InputError(f"{link} is a broken link")
        items = list(islice(self._outside(link, real, above), MOST_FILES + 1))
        # A data set is not searched to its end, and is listed only as the link.
        is_mixed = len(items) <= MOST_FILES and any(i.is_own or _is_model(i) for i in items)
        return items if is_mixed else items[:1]

    def _outside(self, path: Path, real: Path, above: list[Path]) -> Iterator[_Item]:
        if leads_to_file(path):
            yield _Item(path, self._holds(real) or (is_link(path) and hub.leads_to_blob(path)))
            return
        yield _Item(path, is_own=False, is_file=False)
        if len(above) <= DEEPEST and not any(each.is_relative_to(real) for each in above):
            try:
                listing = self._listing(path, [*above, real])
            except OSError:  # It is no folder, or not ours to read.
                return
            for inner, inner_real in listing.items():
                yield from self._outside(inner, inner_real, [*above, real])

    def _listing(self, folder: Path, above: list[Path]) -> Mapping[Path, Path]:
        """Each with its real path."""
        paths = (path for path in sorted(folder.iterdir()) if not is_left_out(path))
        real = {p: real_path(p) if is_link(p) else above[-1] / p.name for p in paths}
        self.has_skipped |= not self.skipped.isdisjoint(real.values())
        return {path: each for path, each in real.items() if each not in self.skipped}

    def _holds(self, real: Path) -> bool:
        return real.is_relative_to(self.root) and ".git" not in real.relative_to(self.root).parts
