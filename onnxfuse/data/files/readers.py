"""The kinds of file that `--inputs` and `--expect` take."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnxfuse.data.case import Case
from onnxfuse.data.files import arrays, data_sets
from onnxfuse.data.files.common import AUDIO, Recipient, find_files
from onnxfuse.data.files.images.reader import find_images, image_cases
from onnxfuse.data.files.tables.parsing import find_table
from onnxfuse.data.files.tables.reader import table_cases
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port
from onnxfuse.options import StrPath

Source = StrPath | Mapping[str, Any] | Case

_OTHER_TABLES = frozenset({".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".json"})


@dataclass(frozen=True)
class Reader:
    find: Callable[[Path], Sequence[Path]]  # the files of its kind that a path stands for
    read: Callable[[Path, Recipient], Iterator[Case]]


def _refuse_audio(source: Path, _recipient: Recipient) -> Iterator[Case]:
    raise InputError(f"{source} holds audio, which only your own program can prepare; use --run")


_DATA_SETS = Reader(
    data_sets.find_data_sets, lambda path, to: data_sets.data_set_cases(path, to.ports, "input")
)
_ARRAYS = Reader(arrays.find_arrays, lambda path, to: arrays.array_cases(path, to.ports))
READERS = (
    _DATA_SETS,
    Reader(find_table, table_cases),
    Reader(find_images, image_cases),
    _ARRAYS,
    Reader(partial(find_files, suffixes=AUDIO), _refuse_audio),
)


def read_inputs(sources: Sequence[Source], recipient: Recipient) -> Iterator[Case]:
    def read(path: Path) -> Iterator[Case]:
        return _reader_for(path, recipient).read(path, recipient)

    return _read_sources(sources, recipient.ports, "input", read)


def _reader_for(path: Path, recipient: Recipient) -> Reader:
    """A folder is taken for what it holds most of, so a stray preview or list does no harm."""
    if _DATA_SETS.find(path):
        return _DATA_SETS
    counts = {each: len(each.find(path)) for each in READERS}
    if counts[best := max(READERS, key=counts.__getitem__)]:
        return best
    if path.suffix.lower() in _OTHER_TABLES:
        raise InputError(f"{path}: {path.suffix} files are not read; save it as CSV or JSON Lines")
    if not path.is_dir():
        return _ARRAYS  # An archive may have any name.
    if any(port.required for port in recipient.ports.values()):
        raise InputError(
            f"{path} holds no input_0.pb, no test_data_set_* folder, no .npz or .npy file and no "
            "image; for other files, let your program supply the inputs with --run"
        )
    return _DATA_SETS


def read_outputs(sources: Sequence[Source], ports: Mapping[str, Port]) -> Iterator[Case]:
    def read(path: Path) -> Iterator[Case]:
        if path.is_dir() and (
            data_sets.find_data_sets(path, "output") or not arrays.find_arrays(path)
        ):
            return data_sets.data_set_cases(path, ports, "output")
        if arrays.is_lone_array(path) and len(ports) > 1 and path.is_file():
            raise InputError(f"{path} holds one array without a name; give it as NAME={path}")
        return arrays.array_cases(path, ports)

    return _read_sources(sources, ports, "output", read)


def _read_sources(
    sources: Sequence[Source],
    ports: Mapping[str, Port],
    side: data_sets.Side,
    read: Callable[[Path], Iterator[Case]],
) -> Iterator[Case]:
    """All the single arrays that are named after a port make one case together."""
    single_arrays: dict[str, Any] = {}
    single_labels = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Case):
            yield source
        elif isinstance(source, Mapping):
            yield Case(f"{side} {number}", source)
        elif named := _named_array(label := os.fspath(source), ports):
            name, file = named
            if name in single_arrays:
                raise InputError(f"{label}: {name} is given twice; use one .npz file for each case")
            single_arrays[name] = arrays.read_npy(file)
            single_labels.append(label)
        else:
            yield from read(Path(source))
    if single_arrays:
        yield Case(" ".join(single_labels), single_arrays)


def _named_array(source: str, ports: Mapping[str, Port]) -> tuple[str, Path] | None:
    """From NAME=FILE.npy, or from NAME.npy where there are several ports."""
    if "=" in source and not Path(source).exists():
        name, _, file = source.partition("=")
        return name, Path(file)
    path = Path(source)
    is_named = arrays.is_lone_array(path) and len(ports) > 1 and path.stem in ports
    return (path.stem, path) if is_named else None
