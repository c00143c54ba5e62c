"""What the name of an axis suggests. It is a guess, so it may never loosen a check."""

from __future__ import annotations

import re

_BATCH = re.compile(r".*batch.*|bs?|.*seq(uence)?s", re.IGNORECASE)
# A count of sequences has one of these words too, so callers ask for a batch first.
_POSITION_WORDS = ("seq", "len", "time", "step", "frame", "token", "position")
_LENGTH_WORDS = (*_POSITION_WORDS, "past", "total", "height", "width", "channel")


def names_a_batch(name: object) -> bool:
    return bool(_BATCH.fullmatch(str(name)))


def names_positions(name: object) -> bool:
    """Whether it counts the steps of a sequence."""
    return _has_any(name, _POSITION_WORDS) or str(name).lower() in ("s", "t", "l")


def names_a_length(name: object) -> bool:
    """Whether it counts anything within one example, such as positions or an image's rows."""
    return has_length_word(name) or names_positions(name) or str(name).lower() in ("h", "w", "c")


def has_length_word(name: object) -> bool:
    """For a name that a model's author chose, where a single letter says too little."""
    return _has_any(name, _LENGTH_WORDS)


def _has_any(name: object, words: tuple[str, ...]) -> bool:
    return any(word in str(name).lower() for word in words)
