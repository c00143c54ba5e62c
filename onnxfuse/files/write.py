"""Streams a model to disk, one weight at a time."""

from __future__ import annotations

import hashlib
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnxfuse.errors import InputError
from onnxfuse.files import wire
from onnxfuse.files.serialize import Skeleton, Weight
from onnxfuse.files.tensors import LARGE_BYTES, tensor_chunks

MAX_PROTOBUF_BYTES = (1 << 31) - 1

_DIGEST_DIGITS = 12
_MAX_SHAPE_BYTES = 1 << 16


def to_bytes(model: ir.Model) -> bytes:
    """The model as one protobuf, weights included."""
    buffer = io.BytesIO()
    _write_pieces(buffer, _inline_pieces(Skeleton(model))[0])
    return buffer.getvalue()


def inline_size(model: ir.Model) -> int:
    """The length that `to_bytes` would give. No large weight is read."""
    return _inline_pieces(Skeleton(model))[1]


def write_model(
    model: ir.Model, path: Path, final_name: str, *, external: bool, names: Sequence[Path] = ()
) -> list[Path]:
    """Writes `model` to `path`. Returns its weights files, which have `names` if any are given."""
    skeleton = Skeleton(model)
    if not external:
        pieces, size = _inline_pieces(skeleton)
        if size <= MAX_PROTOBUF_BYTES:
            with path.open("xb") as file:
                _write_pieces(file, pieces)
            return []
    moved = []
    for weight in skeleton.weights:
        if belongs_outside(weight.header, weight.size):
            moved.append(weight)
        else:
            weight.header.raw_data = weight.tensor.tobytes()
    if not names:
        data = [(weight.header, _chunks(weight)) for weight in moved]
        return write_with_external_data(skeleton.proto, data, path, final_name)
    for name, share in zip(names, _shares(moved, len(names)), strict=True):
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        data = [(weight.header, _chunks(weight)) for weight in share]
        for header, offset, length in _write_weights(data, path.parent / name)[0]:
            wire.point_at(header, name.as_posix(), offset, length)
    path.write_bytes(_serialized(skeleton.proto))
    return [path.parent / name for name in names]


def _shares(weights: Sequence[Weight], count: int) -> list[list[Weight]]:
    """Of about equal size, since a model is split to keep each file under a limit."""
    shares: list[list[Weight]] = [[] for _ in range(count)]
    sizes = [0] * count
    for weight in sorted(weights, key=lambda each: -each.size) if count > 1 else weights:
        lightest = sizes.index(min(sizes))
        shares[lightest].append(weight)
        sizes[lightest] += weight.size
    return shares


def belongs_outside(tensor: onnx.TensorProto, size: int) -> bool:
    # Shape inference cannot read external data, and an int64 vector may be a shape or a split.
    may_be_shape = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) == 1
    return size >= (_MAX_SHAPE_BYTES if may_be_shape else LARGE_BYTES)


def write_with_external_data(
    proto: onnx.ModelProto,
    weights: Iterable[tuple[onnx.TensorProto, Iterable[memoryview]]],
    path: Path,
    final_name: str,
) -> list[Path]:
    """Writes the data of `weights` to one file, and `proto`, which holds them, to `path`.

    The weights file is named after its content. So it never replaces the different weights of an
    earlier output, and renaming the model file alone switches from the old output to the new.
    """
    unnamed = path.with_name("weights")
    places, digest = _write_weights(weights, unnamed)
    name = f"{_weights_stem(final_name)}.{digest[:_DIGEST_DIGITS]}.data"
    for header, offset, length in places:
        wire.point_at(header, name, offset, length)
    path.write_bytes(_serialized(proto))
    if not places:
        unnamed.unlink()
        return []
    return [unnamed.rename(path.with_name(name))]


def _write_weights(
    weights: Iterable[tuple[onnx.TensorProto, Iterable[memoryview]]], path: Path
) -> tuple[list[tuple[onnx.TensorProto, int, int]], str]:
    """The offset and the length of each, and a digest of the file."""
    digest = hashlib.sha256()
    places = []
    with path.open("xb") as file:
        for header, chunks in weights:
            padding = bytes(-file.tell() % _alignment(header))
            offset = file.tell() + len(padding)
            file.write(padding)
            digest.update(padding)
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
            chunk = memoryview(b"")  # frees this weight before the next is computed
            places.append((header, offset, file.tell() - offset))
    return places, digest.hexdigest()


def is_weights_name(name: str, model_name: str) -> bool:
    """Whether `name` is one that this module gives to the weights of `model_name`."""
    pattern = rf"{re.escape(_weights_stem(model_name))}\.[0-9a-f]{{{_DIGEST_DIGITS}}}\.data"
    return re.fullmatch(pattern, name) is not None


def _weights_stem(model_name: str) -> str:
    # It has to be UTF-8, fit a file name with its suffix, and not look like a path to ONNX.
    stem = model_name.encode(errors="ignore")[:200].decode(errors="ignore")
    return re.sub(r"\.\.+|\.$|[\\:#]", "_", stem)


def _alignment(tensor: onnx.TensorProto) -> int:
    """A page for a weight that is worth mapping into memory, and a cache line otherwise."""
    return 4096 if math.prod(tensor.dims) >= 1 << 18 else 64


def _inline_pieces(skeleton: Skeleton) -> tuple[list[bytes | Weight], int]:
    weights = {weight.header.raw_data: (weight, weight.size) for weight in skeleton.weights}
    return wire.with_weights(_serialized(skeleton.proto), skeleton.placeholder_prefix, weights)


def _serialized(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except EncodeError as error:
        raise InputError("the model is past protobuf's 2 GB even without its weights") from error


def _write_pieces(file: BinaryIO, pieces: list[bytes | Weight]) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            file.writelines(_chunks(piece))


def _chunks(weight: Weight) -> Iterator[memoryview]:
    size = 0
    for chunk in tensor_chunks(weight.tensor):
        size += len(chunk)
        yield chunk
    # Its length is already in the file, so a lazy tensor that breaks its promise would corrupt it.
    if size != weight.size:
        raise ValueError(f"{weight.header.name!r} gave {size} bytes, not {weight.size}")
