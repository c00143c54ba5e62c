"""Tensors that stay on disk, and cheap ways to the bytes of any tensor."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.files.spans import Span

# Smaller tensors are kept in memory at load, and inside the model file at save.
LARGE_BYTES = 1024


class FileTensor(ir.LazyTensor):
    """A tensor that is read from its file on every use.

    Nothing is cached or mapped, so its memory is free again once the array is dropped.
    """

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
        for chunk in self.span.chunks():
            file.write(chunk)


def _read_tensor(span: Span, dtype: ir.DataType, dims: tuple[int, ...]) -> ir.TensorProtocol:
    if not _stored_as_in_memory(dtype):
        stored = onnx.TensorProto(data_type=dtype.value, dims=dims, raw_data=span.read())
        return ir.serde.deserialize_tensor(stored)
    data = np.empty(span.length, np.uint8)
    span.file.read_into(data.data, span.offset)
    return ir.Tensor(data.view(dtype.numpy()).reshape(dims), dtype)


def _stored_as_in_memory(dtype: ir.DataType) -> bool:
    return dtype.bitwidth >= 8 and sys.byteorder == "little"


def dtype_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name


def packed_size(dtype: ir.DataType, dims: Sequence[int]) -> int:
    """The bytes that a numeric tensor takes as raw data."""
    return (math.prod(dims) * dtype.bitwidth + 7) // 8


def stored_size(tensor: ir.TensorProtocol) -> int:
    """The bytes of a tensor's data. Only strings are read to find out."""
    if tensor.dtype == ir.DataType.STRING:
        return sum(map(len, tensor.numpy().flat))
    return packed_size(tensor.dtype, tensor.shape.numpy())


def tensor_chunks(tensor: ir.TensorProtocol) -> Iterator[memoryview]:
    """A numeric tensor's raw data, without a second copy of it in memory."""
    if isinstance(tensor, FileTensor):
        yield from tensor.span.chunks()
    elif _stored_as_in_memory(tensor.dtype):
        yield np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data
    else:
        yield memoryview(tensor.tobytes())


def tensor_head(tensor: ir.TensorProtocol, n: int) -> bytes:
    """The first `n` stored bytes. Of a tensor on disk or in an array, no more are touched."""
    if isinstance(tensor, FileTensor):
        return tensor.span.file.read(tensor.span.offset, min(n, tensor.span.length))
    if tensor.dtype == ir.DataType.STRING:
        return b"\0".join(tensor.numpy().flat[:n])[:n]
    if isinstance(tensor, ir.Tensor) and _stored_as_in_memory(tensor.dtype):
        return tensor.numpy().flat[: math.ceil(n / tensor.dtype.itemsize)].tobytes()[:n]
    return tensor.tobytes()[:n]
