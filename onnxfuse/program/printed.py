"""Reads what a program printed as words and numbers, and pairs the lines of two runs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import zip_longest
from operator import eq
from typing import Literal, NamedTuple

_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A number does not start inside a word, as in float32, and a version such as 1.2.3 is none.
_NUMBER = r"(?<![\w.])[-+]?(?>\d*\.\d+|\d+\.?)(?:[eE][-+]?\d{1,3}(?!\d))?+(?!\.?\d)"
_CLOCK = r"(?<![\w:])(?:\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?"
_TOKEN = re.compile(rf"(?P<clock>{_CLOCK})|(?P<number>{_NUMBER})|\w+|(?P<space>\s+)|.", re.ASCII)
_HAS_FRACTION = re.compile(r"\.\d|[eE]")
_UNIT_OF_TIME = re.compile(r"[mun]?s|µ|secs?|seconds?|milliseconds?|mins?|minutes?|fps|it", re.I)

# The search for equal lines takes quadratic time, so it looks at this many at once.
_WINDOW = 2000

Pair = tuple[int | None, int | None]
Slot = tuple[str, str, int, int]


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

    def before(self, at: int) -> str:
        return _masked(self.tokens[max(at - 2, 0) : at])

    def slot(self, at: int) -> Slot:
        """What stands around a token, by which it is known in other lines."""
        return self._slots[at]

    @cached_property
    def _slots(self) -> list[Slot]:
        # The fields of CSV or JSON all stand between the same marks, so they are numbered too.
        tokens, seen = self.tokens, Counter[tuple[str, str, bool]]()
        found = []
        for at, token in enumerate(tokens):
            before, after = self.before(at), _masked(tokens[at + 1 : at + 2])
            seen[key := (before, after, token.kind == "text")] += 1
            found.append((key, seen[key]))
        return [(*key[:2], number, seen[key]) for key, number in found]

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

    by_place: list[Pair] = list(zip_longest(range(len(left)), range(len(right))))
    # Moving lines costs two misses, and between many equal lines it would find false partners.
    if misses(by_place) <= max(abs(len(left) - len(right)), 2):
        return by_place
    # Where the answers take turns, each one's neighbour would look like one line that has moved.
    turn = len(set(left))
    if len(left) == len(right) and 2 * sum(map(eq, left, left[turn:])) > len(left):
        return by_place
    anchored = list(_by_anchors(left, right))
    doubt = 2 if len(left) == len(right) else 1
    return anchored if doubt * misses(anchored) < misses(by_place) else by_place


def _by_anchors(left: Sequence[str], right: Sequence[str]) -> Iterator[Pair]:
    a = b = 0
    while a < len(left) or b < len(right):
        steps = SequenceMatcher(None, left[a : a + _WINDOW], right[b : b + _WINDOW]).get_opcodes()
        is_cut_off = a + _WINDOW < len(left) or b + _WINDOW < len(right)
        if is_cut_off and steps[-1][0] != "equal" and steps[-1][1] > _WINDOW // 2:
            steps.pop()  # Their partners may lie beyond the window.
        for _, own, own_end, other, other_end in steps:
            yield from zip_longest(range(a + own, a + own_end), range(b + other, b + other_end))
        a, b = a + steps[-1][2], b + steps[-1][4]
