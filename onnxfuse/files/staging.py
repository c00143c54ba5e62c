"""Writes a model beside its destination, then moves it into place."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files.load import LoadedModel
from onnxfuse.options import StrPath


@dataclass
class Staged:
    path: Path
    size: int
    external: bool
    destination: Path | None

    def publish(self) -> None:
        assert self.destination is not None
        self.path = self.path.replace(self.destination)


def to_bytes(model: ir.Model) -> bytes:
    return ir.serde.serialize_model(model).SerializeToString()


def check_destination(destination: StrPath, loaded: LoadedModel) -> None:
    if Path(destination).is_dir():
        raise InputError(f"{destination} is a folder")


@contextmanager
def stage_model(
    model: ir.Model, destination: Path | None, *, external_data: bool = False
) -> Iterator[Staged]:
    if destination:
        destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination and destination.parent) as folder:
        path = Path(folder, "model.onnx").absolute()
        yield Staged(path, path.write_bytes(to_bytes(model)), False, destination)


def write_atomically(path: StrPath, data: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        Path(folder, "file").write_bytes(data)
        Path(folder, "file").replace(path)
