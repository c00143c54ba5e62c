"""Finds the weights files that a file names, whatever its own name, and even if it is unusable."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxfuse.errors import InputError
from onnxfuse.files import protos, wire
from onnxfuse.files.links import entries_on_the_way, entry, real_path
from onnxfuse.files.parse import is_text
from onnxfuse.files.spans import InputFile

_HEAD_BYTES = 4096
# ir_version, and the tag of one of ModelProto's next fields.
_BINARY_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
# Fields may come in any order: up to two numbers, and then one that has a length.
_ANY_START = re.compile(
    rb"([\x08\x28][\x80-\xff]*[\0-\x7f]){,2}[\x12\x1a\x22\x32\x3a\x42\x72\xa2\xca]"
)
# ONNX's own syntax, and protobuf's text and JSON forms.
_TEXT_START = re.compile(rb'ir_version|irVersion|"graph"\s*:')
_TEXT_LOCATION = re.compile(rb'"location"\s*(?::|,?\s*"?value"?\s*:)\s*"((?:[^"\\\n]|\\.)*)"')
_ESCAPE = re.compile(rb"\\([0-7]{3})|\\u([0-9a-fA-F]{4})|\\(.)")


def is_binary_model(file: Path) -> bool:
    return _is_binary(file, head_of(file))


def _is_binary(file: Path, head: bytes) -> bool:
    if _BINARY_START.match(head):
        return True
    with suppress(OSError, InputError, DecodeError):
        return bool(_ANY_START.match(head)) and wire.has_model_fields(InputFile(file))
    return False


def head_of(file: Path) -> bytes:
    """The start of a regular file that can be read, and otherwise nothing."""
    with suppress(OSError, ValueError):
        # The files of /proc have no size, and reading one may block.
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as opened:
                return opened.read(_HEAD_BYTES)
    return b""


def locations_in(file: Path) -> set[str]:
    """The weights files of `file`, as it spells them. There are none if it is no model."""
    head = head_of(file)
    with suppress(OSError, InputError, DecodeError):
        if _is_binary(file, head):
            model = onnx.load_model_from_string(wire.without_weights(InputFile(file)))
            found = {each.value for each in _location_entries(model)}
            return {each for each in found if isinstance(each, str) and "\0" not in each} - {""}
        if head and b"\0" not in head and (is_text(file) or _TEXT_START.search(head)):
            with file.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as text:
                found = set(map(_unescaped, _TEXT_LOCATION.findall(text)))
                return {each for each in found if "\0" not in each} - {""}
    return set()


def weights_named_by(file: Path) -> list[Path]:
    """Each place where a loader may look. A model that is a link has two folders."""
    if not (locations := sorted(locations_in(file))):
        return []
    folders = dict.fromkeys([file.parent, real_path(file).parent])
    return [folder / location for folder in folders for location in locations]


def reader_of(path: Path, files: Iterable[Path]) -> Path | None:
    """One of `files` whose weights would change if `path` were replaced or removed."""
    own = entry(path)
    return next((f for f in files if own in entries_on_the_way(weights_named_by(f))), None)


def with_suffixes(model: Path, suffixes: Mapping[str, str]) -> bytes:
    """The content of `model`, with a suffix added to some of its `locations_in`."""

    def renamed(found: re.Match[bytes]) -> bytes:
        return found[0][:-1] + suffixes.get(_unescaped(found[1]), "").encode() + b'"'

    if not is_binary_model(model):
        return _TEXT_LOCATION.sub(renamed, model.read_bytes())
    proto = onnx.load_model_from_string(model.read_bytes())
    for each in _location_entries(proto):
        each.value += suffixes.get(each.value, "")
    return bytes(proto.SerializeToString())


def _location_entries(model: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    tensors = protos.tensors(protos.roots_of(model))
    parts = (part for tensor in tensors for part in protos.dense_parts(tensor))
    return [each for part in parts for each in part.external_data if each.key == "location"]


def _unescaped(text: bytes) -> str:
    def plain(escape: re.Match[bytes]) -> bytes:
        octal, code, other = escape.groups()
        if code:
            return chr(int(code, 16)).encode("utf-8", "surrogatepass")
        return bytes([int(octal, 8) & 0xFF]) if octal else other

    decoded = "\0"
    with suppress(UnicodeError):  # JSON spells some characters as two halves, which this joins.
        halves = _ESCAPE.sub(plain, text).decode("utf-8", "surrogatepass")
        decoded = halves.encode("utf-16", "surrogatepass").decode("utf-16")
    return decoded
