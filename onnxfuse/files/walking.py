"""Lists files for the checks that must go on where a folder is broken or huge."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from onnxfuse.files.links import identity, is_link, leads_to_folder, real_path
from onnxfuse.files.scratch import is_scratch
from onnxfuse.options import StrPath

MOST_FILES, DEEPEST = 100_000, 32
_LEVELS_ABOVE, _LEVELS_BELOW, _MOST_NEAR = 2, 3, 10_000


def is_left_out(path: Path) -> bool:
    return path.name == ".git" or is_scratch(path)


def files_below(top: Path, skipped: Collection[StrPath] = (), depth: int = DEEPEST) -> list[Path]:
    """All but folders. What lies behind a link comes last, and so is cut first at the limit."""
    return list(islice(_walk(top, skipped, depth), MOST_FILES))


def files_above(folder: Path) -> list[Path]:
    """Those of the nearest parents, since a model may keep its weights in a subfolder."""
    parents = real_path(folder).parents[:_LEVELS_ABOVE]
    return [path for parent in parents for path in files_below(parent, depth=0)]


def files_near(folder: Path) -> list[Path]:
    """Where a model would lie that has weights in `folder`, which may be a home or a root."""
    below = islice(_walk(folder, (), _LEVELS_BELOW, stays=True), _MOST_NEAR)
    return list(dict.fromkeys([*files_below(folder, depth=0), *below, *files_above(folder)]))


def _walk(
    top: Path, skipped: Collection[StrPath], depth: int, *, stays: bool = False
) -> Iterator[Path]:
    """With `stays`, it enters no link and no mount."""
    seen = {*map(identity, [*skipped, *real_path(top).parents])}
    plain: deque[tuple[Path, int]] = deque([(top, 0)])
    linked: deque[tuple[Path, int]] = deque()
    for _ in range(MOST_FILES):
        if not (plain or linked):
            return
        folder, level = (plain or linked).popleft()
        if (own := identity(folder)) in seen and level:
            continue
        seen.add(own)
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            continue
        for path in paths:
            if not leads_to_folder(path):
                yield path
            elif level < depth and not is_left_out(path):
                is_linked = is_link(path)
                if not (stays and (is_linked or os.path.ismount(path))):
                    (linked if is_linked else plain).append((path, level + 1))
