"""What a report says, apart from its format. Every string is plain text; formats escape it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxfuse.report.optimization import Example

Tone = Literal["good", "unproven", "bad", "neutral"]
Entry = tuple[str, str]


@dataclass(frozen=True)
class Entries:
    """Labelled lines. A label that repeats is shown once."""

    rows: Sequence[Entry]

    def grouped(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for label, text in self.rows:
            groups.setdefault(label, []).append(text)
        return groups


@dataclass(frozen=True)
class Table:
    """A header that starts with ">" marks a column of numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def titles(self) -> list[str]:
        return [header.removeprefix(">") for header in self.headers]

    @property
    def numeric(self) -> list[bool]:
        return [header.startswith(">") for header in self.headers]

    def without(self, *titles: str) -> Table:
        kept = [index for index, title in enumerate(self.titles) if title not in titles]
        return Table([self.headers[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


@dataclass(frozen=True)
class Chart:
    """For each row, one bar for each series."""

    subject: str
    series: Sequence[str]
    rows: Sequence[tuple[str, Sequence[float]]]
    format: Callable[[float], str]

    def as_table(self) -> Table:
        headers = [self.subject, *(f">{name}" for name in self.series)]
        return Table(headers, [[label, *map(self.format, values)] for label, values in self.rows])


@dataclass(frozen=True)
class Gallery:
    """Regions before and after a rewrite. Formats that cannot draw leave it out."""

    rows: Sequence[Example]


@dataclass(frozen=True)
class Point:
    label: str
    x: float
    y: float
    mark: str = ""  # "chosen" or "estimated"


@dataclass(frozen=True)
class Plot:
    """Points, and a limit across. Formats that cannot draw leave it out."""

    across: str
    up: str
    rows: Sequence[Point]
    limit: float


Block = Entries | Table | Chart | Gallery | Plot


@dataclass(frozen=True)
class Section:
    title: str
    block: Block


@dataclass(frozen=True)
class Document:
    subject: str
    sections: Sequence[Section] = ()
    verdict: str = ""
    tone: Tone = "neutral"

    def filled_sections(self) -> list[Section]:
        return [section for section in self.sections if section.block.rows]
