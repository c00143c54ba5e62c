"""`--max-drop` and `--max-rise`: the last number that a program prints is its score."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse.errors import InputError
from onnxfuse.program.printed import Line

_NO_NUMBER = re.compile(r"nan|inf(inity)?", re.I)
# Such a comma may part thousands, a fraction or two columns.
_WITH_A_COMMA = re.compile(r"\d,(\d+|\d{3}\.\d+)\D*$")


def last_number(lines: Sequence[Line], like: Sequence[Line] | None = None) -> float | None:
    """NaN for a word such as nan. `like` is what the original printed.

    If it follows another word than there, the score is missing, and a count must not stand in.
    """
    number, word = _last_number(lines)
    return number if like is None or word == _last_number(like)[1] else None


def _last_number(lines: Sequence[Line]) -> tuple[float | None, str | None]:
    """With the nearest word before it in its line."""
    for line in reversed(lines):
        for at, token in reversed(list(enumerate(line.tokens))):
            if token.is_number or _NO_NUMBER.fullmatch(token.text):
                words = (each.text for each in reversed(line.tokens[:at]) if each.text.isalpha())
                return float(token.text) if token.is_number else math.nan, next(words, None)
    return None, None


@dataclass(frozen=True)
class ScoreLimit:
    max_drop: float | None
    max_rise: float | None

    @property
    def flag(self) -> str:
        limits = ("--max-drop", self.max_drop), ("--max-rise", self.max_rise)
        return " ".join(f"{flag} {limit:g}" for flag, limit in limits if limit is not None)

    def original_score(self, lines: Sequence[Line], who: str) -> float:
        score = last_number(lines)
        if score is None or not math.isfinite(score):
            found = "none" if score is None else "nan or inf"
            raise InputError(
                f"{self.flag} needs a score as the last number, and {who} gives {found}"
            )
        line = next(each for each in reversed(lines) if last_number([each]) is not None)
        if _WITH_A_COMMA.search(line.text):
            raise InputError(
                f"{self.flag}: the last number, in line {line.number}, follows a digit and a "
                "comma, which can be read in two ways; print the score alone, with a decimal point"
            )
        return score

    def used(self, before: float, after: float | None) -> float:
        """The share of the limit; above 1 fails."""
        if after is None or not math.isfinite(after):
            return math.inf
        # Printed decimals are not exact in binary, and 93.2 - 92.7 must be 0.5.
        change = float(f"{after - before:.9g}")
        limit = self.max_drop if change < 0 else self.max_rise
        if limit is None or not change:
            return 0.0
        return abs(change) / limit if limit else math.inf

    def why_blind(
        self, first: float | None, second: float | None, *disturbed: float | None, is_caught: bool
    ) -> str | None:
        """Why the limit would show nothing. It completes "the program …"."""
        assert first is not None
        if second is None or max(self.used(first, second), self.used(second, first)) > 1:
            return (
                f"ends in a number that varies by more than {self.flag} between two runs of the "
                "original; print the score last, after any timing, and seed its chances"
            )
        if is_caught:
            return None
        moved = [each for each in disturbed if each is not None and each != first]
        if not moved:
            return "ends in the same number whatever the model returns; print the score last"
        farthest = max(moved, key=lambda each: abs(each - first))
        is_limited = (self.max_drop if farthest < first else self.max_rise) is not None
        other = "--max-drop" if farthest < first else "--max-rise"
        hint = "the limit is in the score's own units" if is_limited else f"did you mean {other}?"
        return (
            f"scores {farthest:g} with a disturbed model and {first:g} with the original, so even "
            f"a broken model meets {self.flag}; {hint}"
        )
