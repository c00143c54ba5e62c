"""Finds the bytes of a model's external tensors, and refuses those that lie elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files import declared, file_kinds, hub, protos
from onnxfuse.files.links import real_path
from onnxfuse.files.spans import InputFile, Span
from onnxfuse.files.wire import OWN_FILE

# Some exporters write a file for each tensor: more than a process may have open.
_MAX_HELD_OPEN = 32


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


class WeightFiles:
    """The files that hold the weights of one model. A model in memory has none."""

    def __init__(self, model_file: InputFile | None) -> None:
        self._model_file = model_file
        self._by_location: dict[str, InputFile] = {OWN_FILE: model_file} if model_file else {}
        self.external: dict[Path, InputFile] = {}  # by real path
        # A model that is a symbolic link has two folders. Here are those where files were found.
        self.folders_used: set[Path] = set()

    @property
    def locations(self) -> list[str]:
        """The names of the weights files, as the model spells them."""
        return [each for each in self._by_location if each != OWN_FILE]

    def span(self, tensor: onnx.TensorProto) -> Span:
        """Where the data of an external `tensor` lies."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._by_location:
            self._by_location[location] = self._open(location, tensor.name)
        file = self._by_location[location]
        offset = _whole_number(entries, "offset", tensor.name)
        # As in onnxruntime, a length of 0 stands for the size that the shape gives.
        stated_length = _whole_number(entries, "length", tensor.name) or None
        length = declared.check_raw_length(tensor, stated_length)
        if offset + length > file.size:
            raise InputError(
                f"weights file {location!r} is truncated: tensor {tensor.name!r} ends at byte "
                f"{offset + length:,}, past the end of the file at {file.size:,}"
            )
        return Span(file, offset, length)

    def bring_inline(self, tensor: onnx.TensorProto) -> None:
        """Reads the data of `tensor` into it, if it is external."""
        if is_external(tensor):
            tensor.raw_data = self.span(tensor).read()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def bring_all_inline(self, tensors: Iterable[protos.Tensor]) -> None:
        for tensor in tensors:
            for part in protos.dense_parts(tensor):
                self.bring_inline(part)

    def _open(self, location: str, tensor_name: str) -> InputFile:
        if self._model_file is None:
            raise InputError(
                f"tensor {tensor_name!r} is in the file {location!r}, but a ModelProto has no "
                "folder; pass the model's path, or load its external data first"
            )
        if not location or "\0" in location:
            raise InputError(f"tensor {tensor_name!r} is external, but names no file")
        try:
            path = self._find(location, self._model_file.path)
            if path not in self.external:
                file = InputFile(path, hold_open=len(self.external) < _MAX_HELD_OPEN)
                if kind := file_kinds.identify_failed_download(file.read(0, file_kinds.HEAD_BYTES)):
                    raise InputError(f"weights file {location!r} seems to be {kind}")
                self.external[path] = file
        except OSError as error:
            raise InputError(f"cannot read weights file {location!r}: {error.strerror}") from error
        return self.external[path]

    def _find(self, location: str, model_path: Path) -> Path:
        folders = [real_path(model_path.parent), real_path(model_path).parent]
        for folder in folders:
            path = real_path(folder / location)
            is_near = any(map(path.is_relative_to, folders))
            is_plain = ".." not in Path(location).parts and model_path.is_symlink()
            is_stored = is_plain and all(map(hub.leads_to_blob, [model_path, folder / location]))
            if Path(location).is_absolute() or not (is_near or is_stored):
                raise InputError(
                    f"weights file {location!r} is refused: it must be a relative path that "
                    "does not lead outside the model's folder"
                )
            if path.is_file():
                self.folders_used.add(folder if is_near else path.parent)
                return path
            if path.exists():
                raise InputError(f"weights file {location!r} is not a regular file")
        raise InputError(f"weights file {location!r} is missing from {folders[0]}")


def _whole_number(entries: dict[str, str], key: str, tensor_name: str) -> int:
    text = entries.get(key) or "0"
    if not text.isdecimal() or len(text) > 20:
        raise InputError(f"tensor {tensor_name!r} has the external data {key} {text[:40]!r}")
    return int(text)
