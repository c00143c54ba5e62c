"""The cells of a file, by column, and what each column holds."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, Literal

from onnxfuse.data.files.common import AUDIO
from onnxfuse.data.files.images.reader import SUFFIXES
from onnxfuse.data.files.tables.numbers import is_missing, is_number

Kind = Literal["number", "list", "image", "audio", "text", "other"]

SAMPLE = 200  # This many rows tell what a file or a column is like.


def as_list(cell: Any) -> list[Any] | None:
    """pandas writes a list into a cell as JSON does."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell if isinstance(cell, list) else None


def kind_of(cell: Any) -> Kind:
    if is_number(cell):
        return "number"
    if as_list(cell) is not None:
        return "list"
    if not isinstance(cell, str):
        return "other"
    suffix = cell[cell.rfind(".") :].lower()
    return "image" if suffix in SUFFIXES else "audio" if suffix in AUDIO else "text"


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # Without a header, it is its number, counted from 1.
    cells: Sequence[Any]

    @cached_property
    def sample(self) -> list[Any]:
        spread = self.cells[:: len(self.cells) // SAMPLE + 1]
        return list(filterfalse(is_missing, spread)) or list(
            islice(filterfalse(is_missing, self.cells), 1)
        )

    @cached_property
    def kind(self) -> Kind:
        """That of most cells, so that one bad cell is named and does not hide its column."""
        counts = Counter(map(kind_of, self.sample))
        return max(counts, key=counts.__getitem__, default="number")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: Sequence[Column]
    lines: Sequence[int]  # at which each row starts
    delimiter: str = ""
