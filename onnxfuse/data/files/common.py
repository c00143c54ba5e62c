"""What the readers share."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port
from onnxfuse.options import RunOptions
from onnxfuse.signature.inputs import Input
from onnxfuse.signature.masks import Mask

MOST_EXAMPLES, MOST_FILES, MOST_BYTES = 100_000, 10_000, 4e9
AUDIO = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aiff"})


@dataclass(frozen=True)
class Recipient:
    """The model that examples are read for, and the flags that say how."""

    inputs: Sequence[Input]
    outputs: Collection[Port]
    masks: Mapping[str, Mask]  # those that an experiment has confirmed
    home: Path | None
    options: RunOptions

    @property
    def ports(self) -> dict[str, Port]:
        return {item.name: item.port for item in self.inputs}


class Allowance:
    """Refuses a source that has too many files, or whose arrays take too much memory."""

    def __init__(self, source: Path, count: int, noun: str) -> None:
        self._source, self._held = source, 0
        if count > MOST_FILES:
            raise InputError(f"{source} is over the limit of {MOST_FILES:,} {noun}; give a sample")

    def spend(self, arrays: Iterable[Any]) -> None:
        self._held += sum(getattr(each, "nbytes", 0) for each in arrays)
        if self._held > MOST_BYTES:
            raise InputError(
                f"{self._source} is over the limit of {MOST_BYTES / 1e9:g} GB; give a sample"
            )


def find_files(source: Path, suffixes: Collection[str]) -> list[Path]:
    """Hidden files are left out: some systems put one beside each file."""
    if not source.is_dir():
        return [source] if source.suffix.lower() in suffixes else []
    found = (p for p in source.rglob("*") if p.suffix.lower() in suffixes and not p.is_dir())
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(source).parts))
    return sorted(shown)


def named_file(path: Path, flag: str) -> Path:
    if not path.is_file():
        raise InputError(f"{flag} {path}: no such file")
    return path


def need_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "pillow" if module.startswith("PIL") else module
        raise InputError(
            f"--inputs needs {package} for {extra}; run: pip install 'onnxfuse[{extra}]'"
        ) from error
