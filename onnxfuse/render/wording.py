"""Numbers and names, as people read them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence


def printable(text: str) -> str:
    """Spell out what could break a line, move the cursor or reorder the text around it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def clip(text: str, length: int) -> str:
    """Cut from the middle, since generated names differ at their ends."""
    if len(text) <= length:
        return text
    head = (length - 1) // 2
    return f"{text[:head]}…{text[head + 1 - length :]}"


def scaled(amount: float, unit: str) -> str:
    prefix = ""
    for larger in "kMGTPE":
        if abs(amount) < 999.5:
            break
        amount, prefix = amount / 1000, larger
    return f"{amount:.3g} {prefix}{unit}"


def size(byte_count: float) -> str:
    return scaled(byte_count, "B")


def whole(number: float) -> str:
    return f"{number:,.0f}"


def figure(number: float) -> str:
    return f"{number:.2g}"


def amount(number: float) -> str:
    return whole(number) if 100 <= number < 1e7 else f"{number:.3g}"


def duration(milliseconds: float) -> str:
    return f"{amount(milliseconds)} ms"


def share(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "an unknown share"
    return "under 1%" if 0 < fraction < 0.01 else f"{math.ceil(100 * fraction)}%"


def largest_first(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def chart_rows(*series: Mapping[str, float]) -> list[tuple[str, list[float]]]:
    """A row for each name in any of the series. The longest bar comes first."""
    rows = [(name, [each.get(name, 0) for each in series]) for name in set().union(*series)]
    return sorted(rows, key=lambda row: (-max(row[1]), row[0]))


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in largest_first(counts))


def first_few(items: Sequence[str], limit: int = 3) -> list[str]:
    if len(items) <= limit + 1:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit:,} more"]
