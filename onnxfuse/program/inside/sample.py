"""Counts and times one model's calls, and keeps a bounded sample of them.

All the processes of a program share the folder. Nothing waits for the end of one, since a worker
of a pool is killed and never ends.
"""

from __future__ import annotations

import json
import os
import struct
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

CALLS, SECONDS, LOST, ASKED, SUFFIX = "calls", "seconds", "lost", "asked", ".feed"
# The multiples of this, modulo 1, are spread evenly at every length and fall in with no period.
_GOLDEN = (5**0.5 - 1) / 2
# A rare kind of call, such as a decoder's first step, keeps this many places. So many kinds can.
_OF_EACH_KIND, _MOST_KINDS = 3, 8


class Kept(NamedTuple):
    rank: float  # the lowest stay
    number: int
    kind: str
    path: Path


def spread_rank(number: int) -> float:
    return (number - 1) * _GOLDEN % 1


def kept_in(folder: Path) -> list[Kept]:
    names = ((path.stem.split("_"), path) for path in folder.glob(f"*{SUFFIX}"))
    return sorted(Kept(float(n[0]), int(n[1]), n[2], path) for n, path in names)


class Sample:
    def __init__(self, folder: Path, most_calls: int, most_bytes: int) -> None:
        self._folder, self._most_calls, self._most_bytes = folder, most_calls, most_bytes
        self._cutoff = float("inf")
        self._offered: Counter[str] = Counter()
        self._asked: set[str] = set()

    def count(self) -> int:
        """The number of a new call, among those of all processes."""
        return self._append(CALLS, b".")

    def add_time(self, seconds: float) -> None:
        self._append(SECONDS, struct.pack("f", seconds))

    def note_asked(self, outputs: Iterable[str]) -> None:
        for name in set(outputs) - self._asked:
            self._append(ASKED, f"{json.dumps(name)}\n".encode())
            self._asked.add(name)

    def lose(self, cause: object) -> None:
        with suppress(OSError):
            (self._folder / LOST).write_text(str(cause), "utf-8", "replace")

    def wants(self, rank: float, kind: str = "") -> bool:
        is_watched = kind in self._offered or len(self._offered) < _MOST_KINDS
        if is_watched:
            self._offered[kind] += 1
        return rank < self._cutoff or 0 < self._offered[kind] <= _OF_EACH_KIND

    def keep(self, data: bytes, rank: float, number: int, kind: str = "") -> None:
        path = self._folder / f"{rank!r}_{number}_{kind}_{os.getpid()}-{threading.get_ident()}.part"
        try:
            path.write_bytes(data)
            path.rename(path.with_suffix(SUFFIX))
        finally:
            path.unlink(missing_ok=True)
        self._thin_out()

    def _thin_out(self) -> None:
        turns: Counter[str] = Counter()
        first, rest = [], []
        for each in kept_in(self._folder):
            if each.kind in turns or len(turns) < _MOST_KINDS:
                turns[each.kind] += 1
            if 0 < turns[each.kind] <= _OF_EACH_KIND:
                first.append((turns[each.kind], each))
            else:
                rest.append(each)
        size = 0
        for count, each in enumerate([*(each for _, each in sorted(first)), *rest], 1):
            with suppress(OSError):  # Another process has removed it.
                size += each.path.stat().st_size
                if count > self._most_calls or (size > self._most_bytes and count > 1):
                    self._cutoff = min(self._cutoff, each.rank)
                    each.path.unlink()

    def _append(self, name: str, data: bytes) -> int:
        with (self._folder / name).open("ab", buffering=0) as file:
            file.write(data)
            return file.tell()
