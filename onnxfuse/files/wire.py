"""Just enough of protobuf's wire format to take weights out of a model and put them back.

protobuf's own parser and writer hold every weight in memory twice. With the weights cut out,
what remains of a model is small, and they handle that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import onnx
from google.protobuf.message import DecodeError

from onnxfuse.files.spans import InputFile
from onnxfuse.files.tensors import LARGE_BYTES

# The external-data location of weights that lie in the model's own file. No file has this name.
OWN_FILE = "\0"

# For each message, the numbers of the fields that can lead to a tensor.
_TOWARDS_TENSORS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_RAW_DATA = 9
# Packed float_data and double_data hold the same bytes as raw_data does.
_RAW_IN_EFFECT = {4: onnx.TensorProto.FLOAT, 10: onnx.TensorProto.DOUBLE}
_DATA_FIELDS = {_RAW_DATA, *_RAW_IN_EFFECT}

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_HEADER_BYTES = 20
_WINDOW_BYTES = 16384
_MAX_MESSAGE_DEPTH = 100  # protobuf's own limit

_Read = Callable[[int, int], bytes]
_Weight = TypeVar("_Weight")


class TruncatedError(DecodeError):  # type: ignore[misc,unused-ignore]
    """A field runs past the end of what holds it, to byte `needed`."""

    def __init__(self, needed: int) -> None:
        super().__init__(f"a field ends at byte {needed}")
        self.needed = needed


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def has_model_fields(file: InputFile) -> bool:
    """Whether it has a graph, and no field that a model lacks. Raises if it is no message."""
    known, numbers = onnx.ModelProto.DESCRIPTOR.fields_by_number, set[int]()
    with file.kept_open():
        for field in _fields(file.read, 0, file.size, 0):
            if field.number not in known:
                return False
            numbers.add(field.number)
    return onnx.ModelProto.GRAPH_FIELD_NUMBER in numbers


def without_weights(file: InputFile) -> bytes:
    """The model in `file`, with each large tensor as external data that lies in `OWN_FILE`."""
    with file.kept_open():
        return _cut(file.read, 0, file.size, "model", 0)


def _cut(read: _Read, start: int, end: int, message: str, depth: int) -> bytes:
    if message == "tensor":
        return _cut_tensor(read, start, end)
    children = _TOWARDS_TENSORS[message] if depth < _MAX_MESSAGE_DEPTH else {}
    parts = []
    for field in _fields(read, start, end, LARGE_BYTES):
        if field.number in children:
            child = _cut(read, field.payload, field.end, children[field.number], depth + 1)
            parts += [read(start, field.start - start), _header(field.number, len(child)), child]
            start = field.end
    return b"".join([*parts, read(start, end - start)])


def _cut_tensor(read: _Read, start: int, end: int) -> bytes:
    found = [field for field in _fields(read, start, end, 0) if field.number in _DATA_FIELDS]
    if len(found) == 1:
        number, field_start, payload, field_end = found[0]
        rest = read(start, field_start - start) + read(field_end, end - field_end)
        tensor = onnx.TensorProto.FromString(rest)
        is_raw = number == _RAW_DATA or _RAW_IN_EFFECT[number] == tensor.data_type
        is_inline = tensor.data_location != onnx.TensorProto.EXTERNAL
        if is_raw and is_inline and field_end - payload >= LARGE_BYTES:
            point_at(tensor, OWN_FILE, payload, field_end - payload)
            return bytes(tensor.SerializeToString())
    return read(start, end - start)


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Makes `tensor` refer to external data."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def with_weights(
    model: bytes, prefix: bytes, weights: Mapping[bytes, tuple[_Weight, int]]
) -> tuple[list[bytes | _Weight], int]:
    """The pieces of `model` with its weights put in, and their total size.

    `weights` maps the raw data that holds a weight's place to that weight and its size.
    Each such placeholder starts with `prefix`, which occurs nowhere else.
    """

    def read(offset: int, length: int) -> bytes:
        return model[offset : offset + length]

    def splice(start: int, end: int, message: str) -> tuple[list[bytes | _Weight], int]:
        if message == "placeholder":
            weight, size = weights[model[start:end]]
            return [weight], size
        children = {_RAW_DATA: "placeholder"} if message == "tensor" else _TOWARDS_TENSORS[message]
        pieces: list[bytes | _Weight] = []
        size = end - start
        for field in _fields(read, start, end, len(prefix)):
            if field.number in children and model.find(prefix, field.payload, field.end) >= 0:
                inner, inner_size = splice(field.payload, field.end, children[field.number])
                header = _header(field.number, inner_size)
                pieces += [model[start : field.start] + header, *inner]
                size += len(header) + inner_size - (field.end - field.start)
                start = field.end
        return [*pieces, model[start:end]], size

    return splice(0, len(model), "model") if weights else ([model], len(model))


def _fields(read: _Read, start: int, end: int, min_length: int) -> Iterator[_Field]:
    """The length-delimited fields of one message that hold at least `min_length` bytes."""
    window, base = b"", start
    while start < end:
        if start + _MAX_HEADER_BYTES > base + len(window) < end:
            window, base = read(start, min(_WINDOW_BYTES, end - start)), start
        try:
            tag, index = _varint(window, start - base)
            kind = tag & 7
            if tag < 8 or kind not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
                raise DecodeError(f"no field starts at byte {start}")
            if kind == _DELIMITED:
                length, index = _varint(window, index)
            elif kind == _VARINT:
                length, index = 0, _varint(window, index)[1]
            else:
                length = 8 if kind == _FIXED64 else 4
        except IndexError:
            raise TruncatedError(end + 1) from None
        payload = base + index
        if payload + length > end:
            raise TruncatedError(payload + length)
        if kind == _DELIMITED and length >= min_length:
            yield _Field(tag >> 3, start, payload, payload + length)
        start = payload + length


def _varint(data: bytes, index: int) -> tuple[int, int]:
    value = data[index]
    if value < 0x80:
        return value, index + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        index += 1
        value |= (data[index] & 0x7F) << shift
        if data[index] < 0x80:
            return value, index + 1
    raise DecodeError("a number is longer than ten bytes")


def _header(number: int, length: int) -> bytes:
    encoded = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
