"""Numbers as spreadsheets write them. Where a cell could mean two things, it is refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"})
_WORDS = {"true": "1", "false": "0", "inf": "inf", "+inf": "inf", "-inf": "-inf"}
# Spaces and apostrophes only ever group digits.
_GROUPING = re.compile(r"(?<=\d)[ \u00a0\u202f'’](?=\d{3}(?!\d))")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)[$€£¥]?\s?(?P<digits>[.,]?\d[\d.,]*)(?P<power>e[-+]?\d{1,3})?\s?(?P<unit>[%€]?)"
)
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_POINT = re.compile(r"(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?")
_SWAPPED = str.maketrans(".,", ",.")


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.lower() in _MISSING)


def _parts(cell: str) -> re.Match[str] | None:
    text = _GROUPING.sub("", cell.lower().replace("−", "-").replace("$-", "-$"))
    return _NUMBER.fullmatch(f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text)


def is_number(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    parts = _parts(cell)
    return bool(_marks(parts)) if parts else cell.lower() in _WORDS


def _marks(parts: re.Match[str]) -> str:
    """The decimal marks with which it is a number."""
    readings = {".": parts["digits"], ",": parts["digits"].translate(_SWAPPED)}
    marks = [mark for mark, digits in readings.items() if _WITH_POINT.fullmatch(digits)]
    # Nobody groups the digits before a power of ten.
    return "".join([m for m in marks if parts["power"] and m in parts["digits"]] or marks)


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """As the first cell shows it that has only one reading."""
    found = (_parts(cell) for cell in cells if isinstance(cell, str) and not cell.isdigit())
    return next((marks for parts in found if parts and len(marks := _marks(parts)) == 1), None)


def read_number(cell: Any, mark: str | None) -> Decimal:
    """Raises ValueError with what is wrong with the cell. A missing value is NaN."""
    if is_missing(cell):
        return Decimal("nan")
    if isinstance(cell, int | float):
        return Decimal(cell)
    if not is_number(cell):
        raise ValueError("is not a number")
    if not (parts := _parts(cell)):
        return Decimal(_WORDS[cell.lower()])
    digits, marks = parts["digits"], _marks(parts)
    if mark is None and len(marks) > 1 and _TWO_READINGS.fullmatch(digits):
        raise ValueError(
            f"may be {digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}; save the file "
            "with commas between cells, decimal points and no separator of thousands"
        )
    if mark and mark not in marks:
        raise ValueError(f"does not have the decimal mark {mark!r} of the other numbers")
    digits = digits.translate(_SWAPPED) if (mark or marks[0]) == "," else digits
    number = Decimal(parts["sign"] + digits.replace(",", "") + (parts["power"] or ""))
    return number / 100 if parts["unit"] == "%" else number
