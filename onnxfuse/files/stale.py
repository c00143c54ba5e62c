"""Removes the weights files of earlier outputs, once no model needs them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onnxfuse.files.readers import reader_of
from onnxfuse.files.scratch import claim
from onnxfuse.files.walking import files_near
from onnxfuse.files.write import is_weights_name


def remove_stale_weights(destination: Path, is_in_use: Callable[[Path], object]) -> None:
    """Only a file with a name that onnxfuse gave for `destination` is ever removed."""
    with suppress(OSError):
        for file in sorted(destination.parent.iterdir()):
            if is_weights_name(file.name, destination.name) and not is_in_use(file):
                with claim(file) as unclaimed:
                    if unclaimed and not _is_needed(file, destination):
                        file.unlink()


def _is_needed(weights: Path, destination: Path) -> bool:
    """A renamed or copied earlier output still needs its weights. In doubt, they stay."""
    if reader_of(weights, [destination]):
        return True
    files = files_near(weights.parent)
    beside = (each for each in files if each.parent == weights.parent and each.suffix != ".data")
    is_hidden = any(".onnx" in f.name and f.exists() and not os.access(f, os.R_OK) for f in beside)
    return is_hidden or reader_of(weights, files) is not None
