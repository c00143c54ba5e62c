"""The kinds of file that `--inputs` takes beside arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.data.case import Case
from onnxfuse.data.files import images, text
from onnxfuse.data.files.common import Recipient


@dataclass(frozen=True)
class Reader:
    takes: Callable[[Path], object]
    read: Callable[[Path, Recipient], Iterator[Case]]


READERS = (Reader(text.is_text, text.text_cases), Reader(images.find_images, images.image_cases))


def read_examples(path: Path, recipient: Recipient) -> Iterator[Case] | None:
    """None if no reader takes the file."""
    return next((each.read(path, recipient) for each in READERS if each.takes(path)), None)
