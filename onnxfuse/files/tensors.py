"""Weights that stay on disk until they are read."""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.errors import InputError

# Smaller tensors are kept in memory at load, and inside the model file at save.
LARGE_BYTES = 4096
_CHUNK_BYTES = 1 << 20


class OpenFile:
    """A file held open while any tensor needs it, so that it outlives being replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._position_lock = threading.Lock()
        self.size = os.fstat(self.fileno()).st_size
        weakref.finalize(self, self._file.close)

    def fileno(self) -> int:
        return self._file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._position_lock:
            self._file.seek(offset)
            while buffer:
                count = self._file.readinto(buffer)
                if not count:
                    raise InputError(f"{self.path} was cut short while it was in use")
                buffer = buffer[count:]

    def read(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)


@dataclass(frozen=True)
class Span:
    """A run of bytes in an open file."""

    file: OpenFile
    offset: int
    length: int

    def read(self) -> bytes:
        return self.file.read(self.offset, self.length)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.length, _CHUNK_BYTES):
            yield self.file.read(self.offset + start, min(_CHUNK_BYTES, self.length - start))


class FileTensor(ir.LazyTensor):
    """A tensor whose bytes are read from a file on every use. Nothing is cached or mapped."""

    __slots__ = ("span",)

    def __init__(self, span: Span, header: onnx.TensorProto) -> None:
        dtype, dims = ir.DataType(header.data_type), tuple(header.dims)
        super().__init__(
            lambda: _read_tensor(span, dtype, dims),
            dtype,
            ir.Shape(dims, frozen=True),
            name=header.name,
            doc_string=header.doc_string or None,
            metadata_props=ir.serde.deserialize_metadata_props(header.metadata_props),
        )
        self.span = span

    def __repr__(self) -> str:
        return f"{self._repr_base()}({self.span.file.path.name!r}, name={self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> FileTensor:
        return self

    def tobytes(self) -> bytes:
        return self.span.read()

    def tofile(self, file: BinaryIO) -> None:
        file.writelines(self.span.chunks())


def _read_tensor(span: Span, dtype: ir.DataType, dims: tuple[int, ...]) -> ir.TensorProtocol:
    if dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=dtype.value, dims=dims, raw_data=span.read())
        return ir.serde.deserialize_tensor(packed)
    data = np.empty(span.length, np.uint8)
    span.file.read_into(data.data, span.offset)
    array = data.view(dtype.numpy()).reshape(dims)
    return ir.Tensor(array if sys.byteorder == "little" else array.byteswap(), dtype)


def packed_size(dtype: ir.DataType, dims: tuple[int, ...]) -> int:
    """The bytes that a tensor takes as raw data."""
    return (math.prod(dims) * dtype.bitwidth + 7) // 8


def tensor_head(tensor: ir.TensorProtocol, n: int) -> bytes:
    """The first `n` stored bytes. Of a tensor on disk or in an array, no more are touched."""
    if isinstance(tensor, FileTensor):
        return tensor.span.file.read(tensor.span.offset, min(n, tensor.span.length))
    if tensor.dtype == ir.DataType.STRING:
        return b"\0".join(tensor.numpy().flat[:n])[:n]
    if isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth >= 8:
        elements = tensor.numpy().flat[: math.ceil(n / tensor.dtype.itemsize)]
        return ir.Tensor(elements, tensor.dtype).tobytes()[:n]
    return tensor.tobytes()[:n]
