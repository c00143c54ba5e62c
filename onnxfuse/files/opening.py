"""Opens what the caller gave, a path or a ModelProto, as a checked ModelProto of our own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files import declared, protos
from onnxfuse.files.parse import parse
from onnxfuse.files.spans import InputFile
from onnxfuse.files.weights import WeightFiles, is_external
from onnxfuse.options import StrPath


@dataclass(frozen=True)
class OpenedModel:
    """A model whose tensors all hold, or point at, as much data as they declare."""

    proto: onnx.ModelProto
    label: str
    file: InputFile | None
    weights: WeightFiles

    def tensors(self) -> Iterator[onnx.TensorProto]:
        """The dense tensors. The parts of sparse ones are always in memory."""
        found = protos.tensors(protos.roots_of(self.proto))
        return (tensor for tensor in found if isinstance(tensor, onnx.TensorProto))


@contextmanager
def open_source(source: StrPath | onnx.ModelProto) -> Iterator[OpenedModel]:
    """Any InputError, in here or in the caller's block, gains the name of the source."""
    label = "<model>" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    try:
        if isinstance(source, onnx.ModelProto):
            file, proto = None, onnx.ModelProto()
            proto.CopyFrom(source)
        else:
            file = _open_file(Path(source).absolute())
            proto = parse(file)
        _check_header(proto)
        weights = WeightFiles(file)
        _check_tensors(proto, weights)
        yield OpenedModel(proto, label, file, weights)
    except InputError as error:
        raise InputError(f"{label}: {error}") from error


def read_proto(path: StrPath) -> onnx.ModelProto:
    """The model at `path`, with all its weights in memory."""
    with open_source(path) as source:
        source.weights.bring_all_inline(source.tensors())
        return source.proto


def _open_file(path: Path) -> InputFile:
    try:
        if path.is_dir():
            inside = min((model.name for model in path.glob("*.onnx")), default=None)
            hint = f"; give a model in it, such as {inside}" if inside else ", not a model file"
            raise InputError(f"this is a folder{hint}")
        if path.is_symlink() and not path.exists():
            raise InputError(f"no such file: it is a broken link to {path.readlink()}")
        if not path.exists():
            raise InputError("no such file")
        # Weights are read later and out of order, which a pipe does not allow.
        if not path.is_file():
            raise InputError("this is a pipe or a device; save the model to a file first")
        return InputFile(path)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error


def _check_header(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph"):
        raise InputError("the model has no graph")
    if proto.ir_version <= 0:
        raise InputError("the model has no ir_version")
    if not proto.opset_import:
        raise InputError("the model has no opset_import: it is truncated, or older than IR 3")


def _check_tensors(proto: onnx.ModelProto, weights: WeightFiles) -> None:
    for tensor in protos.tensors(protos.roots_of(proto)):
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        if is_sparse:
            declared.check_shape(tensor)
        for part in protos.dense_parts(tensor):
            declared.check_shape(part)
            if is_sparse:
                weights.bring_inline(part)
            if is_external(part):
                weights.span(part)
            else:
                declared.check_inline_data(part)
