"""What the readers of text and of images share."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Dim
from onnxfuse.signature.config import find_beside
from onnxfuse.signature.inputs import Input
from onnxfuse.signature.masks import Mask

Example = TypeVar("Example")

BATCH = 8


@dataclass(frozen=True)
class Recipient:
    """The model that examples are read for, and the files that say how."""

    inputs: Sequence[Input]
    masks: Mapping[str, Mask]  # those that an experiment has confirmed
    home: Path | None
    tokenizer: Path | None = None
    preprocessor: Path | None = None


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
