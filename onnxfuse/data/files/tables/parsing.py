"""Reads the cells of a file, as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from onnxfuse.data.files.common import MOST_EXAMPLES
from onnxfuse.data.files.tables.numbers import is_missing, is_number
from onnxfuse.data.files.tables.table import SAMPLE, Column, Table, kind_of
from onnxfuse.errors import InputError, plural

MOST_BYTES, MOST_CELLS = 64 << 20, 20_000_000
_JSON = (".jsonl", ".ndjson")
# A comma comes last, since it also stands in the numbers and texts of the others.
_DELIMITERS = "\t;|,"
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)')
_INDEX = re.compile(r"(Unnamed: \d+)?")  # what pandas calls a column of row numbers
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

Row = tuple[int, list[str]]  # its line, and its cells


def find_table(path: Path) -> list[Path]:
    is_table = path.suffix.lower() in (".txt", ".csv", ".tsv", *_JSON) and not path.is_dir()
    return [path] if is_table else []


def read_table(path: Path, known_names: Collection[str], *, for_text: bool) -> Table:
    """`known_names` tell a header from a row. A .txt file has numbers unless it is `for_text`."""
    text, suffix = _read_text(path), path.suffix.lower()
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no text; it needs one example a line")
    if suffix in _JSON:
        return _json_table(path, _limited(path, lines))
    if suffix == ".txt" and 2 * sum("\t" in line.strip() for _, line in lines) <= len(lines):
        rows = [(n, line.replace(", ", " ").split()) for n, line in _limited(path, lines)]
        if for_text or not all(map(is_number, rows[-1][1])):
            column = Column("1", [line.strip() for _, line in lines])
            return Table(path, [column], [n for n, _ in lines])
        return _with_header(path, rows, " ", known_names)
    if stated := _STATED_DELIMITER.match(text):
        text, delimiter = text[stated.end() :], stated[1]
    else:
        delimiter = (
            "\t" if suffix == ".txt" else _delimiter(text, "\t" if suffix == ".tsv" else ",")
        )
    return _with_header(path, _rows(path, text, delimiter), delimiter, known_names)


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MB; give a sample")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, as UTF-16 does; save it as UTF-8")
    return text


def _limited(path: Path, rows: Iterable[Any], spare: int = 0) -> list[Any]:
    found = list(islice(rows, MOST_EXAMPLES + spare + 1))
    if len(found) > MOST_EXAMPLES + spare:
        raise InputError(f"{path} is over the limit of {MOST_EXAMPLES:,} examples; give a sample")
    return found


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise InputError(f"{path} is over the limit of {MOST_CELLS:,} cells; give a sample")


def _json_table(path: Path, lines: Sequence[tuple[int, str]]) -> Table:
    """An object has its columns by name. Anything else is one cell, but for a list of texts."""
    records = []
    for number, line in lines:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{path}, line {number}: this is not JSON ({cause}); it needs one value a line"
            ) from error
        is_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
        numbered = {str(n): each for n, each in enumerate(value if is_texts else [value], 1)}
        records.append(value if isinstance(value, dict) else numbered)
    names = dict.fromkeys(name for record in records for name in record)
    _check_size(path, len(records), len(names))
    columns = [Column(name, [record.get(name) for record in records]) for name in names]
    return Table(path, columns, [number for number, _ in lines])


def _split(text: str, delimiter: str, **dialect: Any) -> Iterator[Row]:
    """The rows that hold anything. A csv.Error has the line on which its row starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line) from error


def _delimiter(text: str, usual: str) -> str:
    """The one that gives most rows the same number of cells."""

    def evenness(delimiter: str) -> float:
        widths = [len(cells) for _, cells in islice(_split(text, delimiter), SAMPLE)]
        width, count = Counter(widths or [1]).most_common(1)[0]
        # In a file of one column, another mark than the usual may well stand in most texts.
        is_likely = delimiter == usual or count > 1 + len(widths) // 2 or count == len(widths)
        return count / len(widths) if width > 1 and is_likely else 0

    shares = {delimiter: evenness(delimiter) for delimiter in _DELIMITERS}
    return best if shares[best := max(shares, key=shares.__getitem__)] else usual


def _rows(path: Path, text: str, delimiter: str) -> list[Row]:
    if delimiter == "\t":
        # Spreadsheets quote cells between tabs, while programs leave a text's own quotes bare.
        bare = _limited(path, _split(text, delimiter, quoting=csv.QUOTE_NONE), SAMPLE)
        with suppress(csv.Error):
            quoted = list(_split(text, delimiter, strict=True))
            if len(quoted) == len(bare) or len({len(cells) for _, cells in bare}) > 1:
                return quoted
        return bare
    try:
        # Spaces behind a closing quote do no harm, but the strict reader would refuse them.
        list(islice(_split(re.sub(r'" +', '"', text), delimiter, strict=True), MOST_EXAMPLES))
    except csv.Error as error:
        raise InputError(
            f"{path}, line {error}: a quote does not end its cell; write a quote in a text twice"
        ) from error
    return _limited(path, _split(text, delimiter), SAMPLE)


def _filled(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds anything."""
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1])


def _with_header(path: Path, rows: list[Row], delimiter: str, known: Collection[str]) -> Table:
    if not rows:
        raise InputError(f"{path} holds only empty cells")
    counts = Counter(_filled(cells) for _, cells in rows[:SAMPLE])
    usual = max(counts, key=lambda width: (counts[width], width))
    # Titles and remarks above the table are narrower than it.
    start = next(at for at, (_, cells) in enumerate(rows) if _filled(cells) >= usual)
    above = enumerate(cells for _, cells in rows[:start])
    start = next((at for at, own in above if _is_data(own) or _is_like(own, rows[start][1])), start)
    (top, first), *below = rows = rows[start:]
    has_header = _is_header(first, [cells for _, cells in below[:SAMPLE]], path, known)
    if has_header and below[1:] and _heads_numbers(below[0][1], below[1:SAMPLE]):
        # One of two such rows names groups of columns, or units.
        both = (below.pop(0), (top, first))
        top, first = max(both, key=lambda row: _count_names(row[1], known))
    if has_header and below[1:] and _is_total(below[-1][1]):
        below.pop()
    width = _filled(first) if has_header else max(usual, len(first))
    rows = _limited(path, (row for row in below if row[1] != first) if has_header else rows)
    if not rows:
        raise InputError(f"{path} holds a header and no rows")
    _check_size(path, len(rows), width)
    for line, cells in rows:
        if _filled(cells) > max(width, len(first)) or len(cells) < min(width, usual):
            raise InputError(
                f"{path}, line {line} has {plural(len(cells), 'cell')}, and line {top} has {width}"
                + (f"; put a cell that holds {delimiter!r} in quotes" if len(cells) > width else "")
            )
    names = [first[0].removeprefix("#").strip(), *first[1:]]
    columns = [
        Column(
            names[at] if has_header else str(at + 1),
            [cells[at] if at < len(cells) else "" for _, cells in rows],
        )
        for at in range(width)
    ]
    kept = [c for c in columns if not _INDEX.fullmatch(c.name) and (has_header or any(c.cells))]
    return Table(path, kept, [line for line, _ in rows], delimiter)


def _is_data(cells: Sequence[str]) -> bool:
    return all(kind_of(cell) != "text" for cell in cells if not is_missing(cell))


def _is_like(cells: Sequence[str], full: Sequence[str]) -> bool:
    """Whether it is a row of the same table, whose last cells are empty."""
    pairs = [(kind_of(a), kind_of(b)) for a, b in zip(cells, full, strict=False) if a and b]
    return len(pairs) > 1 and all(a == b for a, b in pairs) and any(a != "text" for a, _ in pairs)


def _is_total(cells: Sequence[str]) -> bool:
    title, *sums = filter(None, cells)
    return bool(sums and _TOTAL.fullmatch(title)) and _is_data(sums)


def _heads_numbers(cells: Sequence[str], below: Sequence[Row]) -> bool:
    """Whether it has only short names, also above each of the columns of numbers."""
    columns = (Column("", [row[at] for _, row in below if row[at:]]) for at in range(len(cells)))
    pairs = zip(cells, columns, strict=True)
    above = [cell for cell, column in pairs if column.sample and column.kind == "number"]
    are_short = all(len(cell.split()) <= 2 and not re.search(r"\d", cell) for cell in cells)
    return are_short and not _is_data(above) and not any(map(is_number, above))


def _count_names(cells: Sequence[str], known: Collection[str]) -> tuple[int, int]:
    return sum(cell in known for cell in cells), len({cell for cell in cells if len(cell) > 2})


def _is_header(
    first: Sequence[str], below: Sequence[Sequence[str]], path: Path, known: Collection[str]
) -> bool:
    names = [cell for cell in first if cell]
    if names == [str(number) for number in range(len(names))]:
        # pandas numbers the columns that have no names. A row of whole numbers may look the same.
        return not first[0] or any(not cell.isdigit() for cells in below for cell in cells if cell)
    for at, name in enumerate(first):
        column = Column(name, [cells[at] for cells in below if at < len(cells)])
        if column.sample and column.kind != "text" and not _is_data([name]):
            return True
    if any(kind_of(name) != "text" for name in names):
        return False
    # Above texts, only its brevity tells a header. A .csv file usually has one.
    most_words = {".csv": 3, ".tsv": 1}.get(path.suffix.lower(), 0)
    are_brief = all(
        len(n.split()) <= most_words and n.isascii() and n[-1] not in ".?!" for n in names
    )
    return any(name in known for name in names) or are_brief
