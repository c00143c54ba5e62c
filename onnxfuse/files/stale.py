"""Removes the weights files of earlier outputs, once no model needs them."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.files import wire
from onnxfuse.files.parse import FIRST_BYTE, is_text
from onnxfuse.files.scratch import claim
from onnxfuse.files.spans import InputFile
from onnxfuse.files.weights import real_path
from onnxfuse.files.write import is_weights_name


def remove_stale_weights(destination: Path, keep: Collection[Path]) -> None:
    """Only a file with a name that onnxfuse gave for `destination` is ever removed."""
    with suppress(OSError):
        files = sorted(destination.parent.iterdir())
        for candidate in files:
            if (
                is_weights_name(candidate.name, destination.name)
                and real_path(candidate) not in keep
            ):
                with claim(candidate) as unclaimed:
                    # A renamed or copied earlier output still needs its weights.
                    models = [destination, *(file for file in files if file != destination)]
                    if unclaimed and not any(_names(model, candidate) for model in models):
                        candidate.unlink()


def _names(model: Path, weights: Path) -> bool:
    """Whether `model` is a model that mentions `weights`. In doubt, it does."""
    try:
        if model.suffix == ".data" or not model.is_file():
            return False
        file = InputFile(model)
        if file.read(0, 1) == FIRST_BYTE:
            return weights.name.encode() in wire.without_weights(file)
        return is_text(model) and weights.name.encode() in file.read(0, file.size)
    except DecodeError:
        return False
    except (OSError, InputError):
        return ".onnx" in model.name
