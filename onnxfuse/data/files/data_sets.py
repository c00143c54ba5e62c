"""ONNX's test_data_set folders, which hold inputs and outputs as protocol buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import onnx
from onnx import numpy_helper

from onnxfuse.data.case import Case
from onnxfuse.data.files.arrays import reading
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Port

Side = Literal["input", "output"]


def find_data_sets(folder: Path, side: Side = "input") -> list[Path]:
    return [*folder.glob(f"{side}_0.pb"), *folder.glob(f"test_data_set_*/{side}_0.pb")]


def data_set_cases(folder: Path, ports: Mapping[str, Port], side: Side) -> Iterator[Case]:
    sets = sorted(folder.glob("test_data_set_*")) or [folder]
    return (Case(str(each), _read_data_set(each, ports, side)) for each in sets)


def _read_data_set(folder: Path, by_name: Mapping[str, Port], side: str) -> dict[str, Any]:
    ports = sorted(by_name.values(), key=lambda port: port.has_default)
    feed = {}
    index = 0
    while (path := folder / f"{side}_{index}.pb").exists():
        if index == len(ports):
            raise InputError(f"{folder} holds more {side}s than the model's {len(ports)}")
        with reading(path, f"an ONNX value of type {ports[index].type_name}"):
            name, value = _parse_value(path.read_bytes(), ports[index])
        feed[name if name in by_name else ports[index].name] = value
        index += 1
    if not feed and ports:
        raise InputError(f"{folder} holds no {side}_0.pb")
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
