"""Reads a model into onnx_ir."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.options import StrPath


@dataclass(frozen=True)
class LoadedModel:
    model: ir.Model
    size: int
    external: bool
    label: str


def read_proto(path: StrPath) -> onnx.ModelProto:
    try:
        return onnx.load(os.fspath(path))
    except Exception as error:
        raise InputError(f"{path}: {error}") from error


def load_model(source: StrPath | onnx.ModelProto) -> LoadedModel:
    if isinstance(source, onnx.ModelProto):
        proto, label = onnx.ModelProto.FromString(source.SerializeToString()), "<model>"
    else:
        proto, label = read_proto(source), os.fspath(source)
    model = ir.serde.deserialize_model(proto)
    model.graph.sort()
    return LoadedModel(model, proto.ByteSize(), False, label)


@contextmanager
def runnable(source: StrPath | onnx.ModelProto) -> Iterator[Path]:
    if not isinstance(source, onnx.ModelProto):
        yield Path(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(source, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")
