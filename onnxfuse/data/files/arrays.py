"""Inputs and expected outputs as files: .npz, NAME=FILE.npy, and ONNX's test_data_set folders."""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxfuse.data.case import Case
from onnxfuse.errors import InputError
from onnxfuse.files import Guard, SideFile
from onnxfuse.graph.interface import Port
from onnxfuse.options import RunOptions, StrPath

# An .npz file holds arrays only, so item 0 of a sequence "x" is stored as "x[0]", and a map as
# "x[keys]" and "x[values]". "x[]" stands for an empty sequence.
_PART = re.compile(r"(.+)\[(\d*|keys|values)\]")
_SIGNATURE = b"onnxfuse: a failing input"

Flags = TypeVar("Flags", bound=RunOptions)


def read_cases(
    sources: Sequence[StrPath | Mapping[str, Any]],
    ports: Mapping[str, Port],
    side: Literal["input", "output"],
    read_other: Callable[[Path], Iterator[Case] | None] = lambda _path: None,
) -> Iterator[Case]:
    """A case for each source. All the NAME=FILE.npy sources together make one.

    `read_other` gives the cases of a file or folder in another form, and None for these forms.
    """
    single_arrays: dict[str, Any] = {}
    single_labels = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            yield Case(f"{side} {number}", source)
            continue
        text = os.fspath(source)
        is_named = "=" in text and not Path(text).exists()
        is_data = is_named or _data_sets(Path(text), side)
        if not is_data and (other := read_other(Path(text))):
            yield from other
        elif Path(text).is_dir():
            sets = sorted(Path(text).glob("test_data_set_*")) or [Path(text)]
            yield from (Case(str(each), _read_data_set(each, ports, side)) for each in sets)
        elif is_named:
            name, _, file = text.partition("=")
            if name in single_arrays:
                raise InputError(f"{text}: {name} is given twice; use one .npz file for each case")
            single_arrays[name] = _read_npy(Path(file))
            single_labels.append(text)
        else:
            yield Case(text, _read_npz(Path(text), ports))
    if single_arrays:
        yield Case(" ".join(single_labels), single_arrays)


def with_guarded_saving(options: Flags, guard: Guard) -> Flags:
    """Refuses now, before the work, a --save-failing that would replace a file in use."""
    path = options.save_failing
    return replace(options, save_failing=_failing_file(path, guard)) if path else options


def _failing_file(path: StrPath, guard: Guard) -> SideFile:
    # One that is guarded already comes from the run on a whole folder, which knows more.
    if isinstance(path, SideFile):
        return path
    return SideFile(Path(path), "--save-failing", guard, _is_saved_case)


def _is_saved_case(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _SIGNATURE
    except (OSError, zipfile.BadZipFile):
        return False


def save_case(case: Case, path: StrPath) -> None:
    """Write a file that `--inputs` reads back."""
    arrays: dict[str, Any] = {}
    for name, value in case.feed.items():
        if isinstance(value, Mapping):
            arrays |= {f"{name}[keys]": list(value), f"{name}[values]": list(value.values())}
        elif isinstance(value, list):
            arrays |= {f"{name}[{i}]": item for i, item in enumerate(value)} or {f"{name}[]": []}
        elif value is not None:
            arrays[name] = value
    buffer = io.BytesIO()
    # Not np.savez, which takes inputs named "file" or "allow_pickle" for its own arguments.
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _SIGNATURE
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.kind == "O" else array)
    _failing_file(path, Guard([])).write(buffer.getvalue())


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        if "Object arrays" in str(error):
            message = "holds pickled objects, which are not read; store text with dtype=str"
            raise InputError(f"{path} {message}") from error
        raise InputError(f"{path} is not {kind}") from error


def _read_npy(path: Path) -> Any:
    with _reading(path, "a .npy file"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: Path, ports: Mapping[str, Port]) -> dict[str, Any]:
    with _reading(path, "an .npz file"), path.open("rb") as file:
        archive = np.load(file, allow_pickle=False)
        if isinstance(archive, np.ndarray):
            raise InputError(f"{path} holds one array without a name; give it as NAME={path}")
        arrays = dict(archive)
    if not arrays and any(p.required for p in ports.values()):
        raise InputError(f"{path} holds no arrays")
    feed: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        if key not in ports and (part := _PART.fullmatch(key)):
            parts.setdefault(part[1], {})[part[2]] = array
        else:
            feed[key] = array
    for name, found in parts.items():
        if found.keys() == {"keys", "values"}:
            feed[name] = dict(zip(found["keys"].tolist(), found["values"].tolist(), strict=False))
        else:
            feed[name] = [found[key] for key in sorted(filter(str.isdigit, found), key=int)]
    return feed


def holds_outputs(folder: Path) -> bool:
    return bool(_data_sets(folder, "output"))


def _data_sets(folder: Path, side: str) -> list[Path]:
    return [*folder.glob(f"{side}_0.pb"), *folder.glob(f"test_data_set_*/{side}_0.pb")]


def _read_data_set(folder: Path, by_name: Mapping[str, Port], side: str) -> dict[str, Any]:
    ports = sorted(by_name.values(), key=lambda port: port.has_default)
    feed = {}
    index = 0
    while (path := folder / f"{side}_{index}.pb").exists():
        if index == len(ports):
            raise InputError(f"{folder} holds more {side}s than the model's {len(ports)}")
        with _reading(path, f"an ONNX value of type {ports[index].type_name}"):
            name, value = _parse_value(path.read_bytes(), ports[index])
        feed[name if name in by_name else ports[index].name] = value
        index += 1
    if not feed and ports:
        images = ", no image" if side == "input" else ""
        raise InputError(f"{folder} holds no {side}_0.pb{images} and no test_data_set_* folder")
    return feed


def _parse_value(data: bytes, port: Port) -> tuple[str, Any]:
    match port.containers[:1]:
        case ("sequence",):
            sequence = onnx.SequenceProto.FromString(data)
            return sequence.name, numpy_helper.to_list(sequence)
        case ("optional",):
            optional = onnx.OptionalProto.FromString(data)
            return optional.name, numpy_helper.to_optional(optional)
        case ("map",):
            mapping = onnx.MapProto.FromString(data)
            entries = numpy_helper.to_dict(mapping).items()
            return mapping.name, {
                key.decode() if isinstance(key, bytes) else key: value.item()
                for key, value in entries
            }
    tensor = onnx.TensorProto.FromString(data)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return tensor.name, numpy_helper.to_array(tensor)
