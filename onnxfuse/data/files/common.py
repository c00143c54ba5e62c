"""What the readers share."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Dim, Port
from onnxfuse.signature.config import find_beside
from onnxfuse.signature.inputs import Input
from onnxfuse.signature.masks import Mask

Example = TypeVar("Example")

BATCH = 8
MOST_EXAMPLES, MOST_FILES, MOST_BYTES = 100_000, 10_000, 4e9


@dataclass(frozen=True)
class Recipient:
    """The model that examples are read for, and the files that say how."""

    inputs: Sequence[Input]
    masks: Mapping[str, Mask]  # those that an experiment has confirmed
    home: Path | None
    tokenizer: Path | None = None
    preprocessor: Path | None = None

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


def named_or_beside(
    named: Path | None, home: Path | None, name: str, flag: str, source: Path
) -> Path:
    if named and named.is_dir():
        named = named / name
    if named and not named.is_file():
        raise InputError(f"{flag} {named}: no such file")
    if (found := named or find_beside(home, name)) is None:
        raise InputError(
            f"{source} needs a {name}, and there is none beside the model or one folder up; "
            f"name one with {flag}"
        )
    return found


def need_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "pillow" if module.startswith("PIL") else module
        raise InputError(
            f"--inputs needs {package} for {extra}; run: pip install 'onnxfuse[{extra}]'"
        ) from error


def in_batches(
    examples: Sequence[Example], shape: tuple[Dim, ...] | None, *, can_batch: bool
) -> Iterator[Sequence[Example]]:
    """A batch of a fixed size is filled up with its own examples."""
    fixed = shape[0] if shape and isinstance(shape[0], int) else None
    size = fixed or (BATCH if can_batch else 1)
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        yield list(islice(cycle(batch), fixed or len(batch)))
