"""Keeps the files of an output folder that a run would replace, as NAME.old."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path

from onnxfuse.files.access import Access
from onnxfuse.files.links import is_link, leads_to_file, leads_to_folder
from onnxfuse.files.readers import locations_in, with_suffixes


def is_equal(first: Path, second: Path) -> bool:
    are_files = leads_to_file(first) and leads_to_file(second)
    return are_files and filecmp.cmp(first, second, shallow=False)


def keep_earlier(
    old: Path, new: Path, replaced: Collection[Path], precious: Collection[Path]
) -> dict[Path, Path]:
    """Copies each of `precious` that differs from `old` to `new`, and gives the new names.

    A model is kept together with those of its weights that are `replaced`, and names the copies.
    """

    def differs(name: Path) -> bool:
        # A link of the new tree does not resolve until the tree is in place.
        return is_link(new / name) or not is_equal(old / name, new / name)

    weights: dict[Path, dict[str, Path]] = {}
    for name in precious:
        named = {k: Path(os.path.normpath(name.parent / k)) for k in locations_in(old / name)}
        own = {location: each for location, each in named.items() if each in replaced}
        if differs(name) or any(map(differs, own.values())):
            weights[name] = own
    kept: dict[Path, Path] = {}
    for name in sorted({*weights, *(each for own in weights.values() for each in own.values())}):
        spare = (name.with_name(f"{name.name}.old{n or ''}") for n in count())
        free = (n for n in spare if not (os.path.lexists(old / n) or os.path.lexists(new / n)))
        kept[name] = next(each for each in free if each not in kept.values())
    for name, spare_name in kept.items():
        own = weights.get(name, {})
        suffixes = {k: kept[each].name.removeprefix(each.name) for k, each in own.items()}
        _copy(old / name, new / spare_name, suffixes)
    return kept


def _copy(source: Path, copy: Path, suffixes: dict[str, str]) -> None:
    if is_link(source) and not suffixes:
        copy.symlink_to(source.readlink(), target_is_directory=leads_to_folder(source))
        return
    if suffixes:
        copy.write_bytes(with_suffixes(source, suffixes))
    else:
        shutil.copyfile(source, copy)
    status = source.stat()
    Access.of([source]).settle(copy, replacing=source, executable=status.st_mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
