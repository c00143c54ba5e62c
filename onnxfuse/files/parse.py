"""Turns a model file, binary or text, into a ModelProto whose large weights stay on disk."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.files import file_kinds, wire
from onnxfuse.files.spans import InputFile
from onnxfuse.files.structure import TOO_DEEP

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
# Writers put ir_version first, so a binary model starts with this tag.
FIRST_BYTE = b"\x08"

_TEXT_HEADER = '<ir_version: 10, opset_import: ["" : 20]>'


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES


def parse(file: InputFile) -> onnx.ModelProto:
    if file.size == 0:
        raise InputError("the file is empty")
    head = file.read(0, file_kinds.HEAD_BYTES)
    if is_text(file.path) and not head.startswith(FIRST_BYTE):
        if kind := file_kinds.identify_failed_download(head):
            raise InputError(f"not an ONNX model: it seems to be {kind}")
        return _parse_text(file.path)
    try:
        data = wire.without_weights(file)
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InputError(_why_unreadable(head, file.size, error)) from error
    if not (model.ir_version and model.HasField("graph")):
        raise InputError(_why_unreadable(head, file.size, None))
    try:
        _model_with_strict_text().FromString(data)
    except DecodeError as error:
        raise InputError("the file is damaged: a name or a doc string is not UTF-8") from error
    return model


def _why_unreadable(head: bytes, size: int, error: DecodeError | None) -> str:
    if kind := file_kinds.identify(head):
        return f"not an ONNX model: it seems to be {kind}"
    if not head.startswith(FIRST_BYTE):
        return "not an ONNX model"
    if error is None:
        return "the file holds no graph: it is truncated, or not an ONNX model"
    if isinstance(error, wire.TruncatedError) and error.needed > size:
        return f"the file is truncated: it has {size:,} bytes of at least {error.needed:,}"
    return TOO_DEEP if "MaxDepth" in str(error) else "the file is damaged, or not an ONNX model"


@functools.cache
def _model_with_strict_text() -> Any:
    """ModelProto as proto3, whose parser checks strings. In proto2, a bad one becomes bytes."""
    schema = descriptor_pb2.FileDescriptorProto()
    onnx.ModelProto.DESCRIPTOR.file.CopyToProto(schema)
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError("the text is not UTF-8; save it with that encoding") from error
    except DecodeError as error:
        raise InputError(TOO_DEEP) from error
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(_syntax_error(error)) from error
    if not model.ir_version:
        raise InputError(f"the text has no ir_version; start it with a line like {_TEXT_HEADER}")
    return model


def _syntax_error(error: Exception) -> str:
    """The parser's report on one line, without its copy of the source."""
    report = error.args[0]
    lines = (report.decode(errors="replace") if isinstance(report, bytes) else report).split("\n")
    position = re.search(r"line: (\d+) column: (\d+)", lines[0])
    where = f"line {position[1]}, column {position[2]}" if position else "not valid ONNX text"
    return f"{where}: {lines[-1].strip()}"
