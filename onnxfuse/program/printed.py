"""Reads what a program printed as words and numbers, and pairs the lines of two runs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import zip_longest
from typing import Literal, NamedTuple

_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A number does not start inside a word, as in float32, and a version such as 1.2.3 is none.
_NUMBER = r"(?<![\w.])[-+]?(?>\d*\.\d+|\d+\.?)(?:[eE][-+]?\d{1,3}(?!\d))?+(?!\.?\d)"
_CLOCK = r"(?<![\w:])(?:\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?"
_TOKEN = re.compile(rf"(?P<clock>{_CLOCK})|(?P<number>{_NUMBER})|\w+|(?P<space>\s+)|.", re.ASCII)
_HAS_FRACTION = re.compile(r"\.\d|[eE]")
_UNIT_OF_TIME = re.compile(r"[mun]?s|µ|secs?|seconds?|milliseconds?|mins?|minutes?|fps|it", re.I)

Pair = tuple[int | None, int | None]


class Token(NamedTuple):
    text: str
    kind: Literal["text", "whole", "decimal", "clock"] = "text"

    @property
    def is_number(self) -> bool:
        return self.kind in ("whole", "decimal")

    @property
    def last_digit(self) -> float:
        """What a step of its last digit is worth."""
        return float(f"1e{Decimal(self.text).as_tuple().exponent}")


@dataclass(frozen=True, eq=False)
class Line:
    number: int
    text: str

    @cached_property
    def tokens(self) -> list[Token]:
        """Without the spaces beside numbers, which only keep columns straight."""
        found = list(map(_token, _TOKEN.finditer(self.text.strip())))
        return [
            each
            for at, each in enumerate(found)
            if each.text != " " or not (found[at - 1].is_number or found[at + 1].is_number)
        ]

    def slot(self, at: int) -> tuple[str, str]:
        """What stands around a number, by which it is known in other lines."""
        before, after = (self.tokens[max(at - 2, 0) : at], self.tokens[at + 1 : at + 2])
        return _masked(before), _masked(after)

    def is_time(self, at: int) -> bool:
        token, after = self.tokens[at], _masked(self.tokens[at + 1 : at + 2])
        return token.kind == "clock" or (token.is_number and bool(_UNIT_OF_TIME.fullmatch(after)))

    @cached_property
    def outline(self) -> str:
        """Lines with one outline differ in decimals and times at most."""
        parts = enumerate(self.tokens)
        return "".join("\0" if t.kind == "decimal" or self.is_time(n) else t.text for n, t in parts)

    @cached_property
    def form(self) -> str:
        """Lines of one form differ in numbers at most."""
        return _masked(self.tokens)


def _token(match: re.Match[str]) -> Token:
    if match["number"]:
        return Token(match[0], "decimal" if _HAS_FRACTION.search(match[0]) else "whole")
    return (
        Token(match[0], "clock") if match["clock"] else Token(" " if match["space"] else match[0])
    )


def _masked(tokens: Sequence[Token]) -> str:
    return "".join(each.text if each.kind == "text" else "\0" for each in tokens)


def lines_of(printed: str) -> list[Line]:
    """As a terminal would leave them: without styles, and without what a \\r overwrites."""
    texts = _STYLE.sub("", printed).removesuffix("\n").split("\n") if printed else []
    return [Line(n, text.rstrip("\r").rpartition("\r")[2]) for n, text in enumerate(texts, 1)]


def paired(first: Sequence[Line], second: Sequence[Line]) -> list[Pair]:
    """By their places, unless lines have come or gone. None stands for a missing partner."""
    left, right = ([line.outline for line in each] for each in (first, second))

    def misses(pairs: Sequence[Pair]) -> int:
        return sum(a is None or b is None or left[a] != right[b] for a, b in pairs)

    def by_anchors() -> Iterator[Pair]:
        for _, a, a_end, b, b_end in SequenceMatcher(None, left, right).get_opcodes():
            yield from zip_longest(range(a, a_end), range(b, b_end))

    by_place: list[Pair] = list(zip_longest(range(len(left)), range(len(right))))
    # Moving lines costs two misses, and between many equal lines it would find false partners.
    if misses(by_place) <= max(abs(len(left) - len(right)), 2):
        return by_place
    anchored = list(by_anchors())
    doubt = 2 if len(left) == len(right) else 1
    return anchored if doubt * misses(anchored) < misses(by_place) else by_place
