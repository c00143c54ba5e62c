"""Version numbers, as tuples that compare in the order of release."""

from __future__ import annotations

import re
from functools import cache
from typing import TypeAlias

Release: TypeAlias = tuple[int, ...]

ALWAYS: Release = ()
NEVER: Release = (10**9,)


@cache
def parse_release(text: str) -> Release:
    """The leading numbers of a version such as "1.20.1" or "2025.1.0-18503", without end zeros."""
    leading = re.match(r"[0-9]{1,8}(\.[0-9]{1,8}){0,2}", text)
    if leading is None:
        raise ValueError(f"'{text}' is not a version such as 1.20")
    return tuple(map(int, re.sub(r"(\.0+)+$", "", leading[0]).split(".")))


def spell_release(release: Release) -> str:
    return ".".join(map(str, release))
