"""Checks that a tensor holds what it declares, before anything is allocated for it."""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files.tensors import packed_size

MAX_RANK = 64  # numpy's limit
MAX_ELEMENTS = 1 << 40

ELEMENT_TYPES = {dtype.value for dtype in ir.DataType} - {ir.DataType.UNDEFINED.value}


def check_shape(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> None:
    name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
    dims = list(tensor.dims)
    if len(dims) > MAX_RANK:
        raise InputError(f"tensor {name!r} has {len(dims)} dimensions; the limit is {MAX_RANK}")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) > MAX_ELEMENTS:
        raise InputError(f"tensor {name!r} declares the impossible shape {dims}")


def element_type(tensor: onnx.TensorProto) -> ir.DataType:
    if tensor.data_type not in ELEMENT_TYPES:
        raise InputError(
            f"tensor {tensor.name!r} has element type {tensor.data_type}, "
            f"which onnx {onnx.__version__} does not define"
        )
    return ir.DataType(tensor.data_type)


def check_raw_length(tensor: onnx.TensorProto, length: int | None) -> int:
    """The bytes of raw data that `tensor` declares. `length`, if known, must agree."""
    dtype = element_type(tensor)
    if dtype == ir.DataType.STRING:
        raise InputError(f"tensor {tensor.name!r} holds strings, which cannot be raw data")
    needed = packed_size(dtype, tensor.dims)
    if length not in (None, needed):
        raise _mismatch(tensor, f"{needed:,} bytes, but holds {length:,}")
    return needed


def check_inline_data(tensor: onnx.TensorProto) -> None:
    if tensor.HasField("raw_data"):
        check_raw_length(tensor, len(tensor.raw_data))
        return
    dtype = element_type(tensor)
    needed = math.prod(tensor.dims)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        needed *= 2
    elif dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
        needed = packed_size(dtype, tensor.dims)
    held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
    if held != needed:
        raise _mismatch(tensor, f"{needed:,} values, but holds {held:,}")


def _mismatch(tensor: onnx.TensorProto, counts: str) -> InputError:
    return InputError(f"tensor {tensor.name!r} of shape {list(tensor.dims)} needs {counts}")
