"""A model's inputs and outputs, and how two models differ in them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.files.stand_ins import restore_type

Dim = int | str | None  # a size, a name, or nothing

LISTED_NAMES = 6


@dataclass(frozen=True)
class Port:
    """One input or output."""

    name: str
    containers: tuple[str, ...]  # "optional", "sequence" and "map", outermost first
    dtype: np.dtype[Any] | None  # of the innermost tensor; None where it is not declared
    shape: tuple[Dim, ...] | None
    key_dtype: np.dtype[Any] | None = None
    has_default: bool = False

    @property
    def required(self) -> bool:
        return not self.has_default and self.containers[:1] != ("optional",)

    @property
    def type_name(self) -> str:
        return " of ".join([*self.containers, dtype_name(self.dtype)])

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == dim for size, dim in zip(shape, self.shape, strict=True) if isinstance(dim, int)
        )

    def __str__(self) -> str:
        if self.shape is None:
            return self.type_name
        dims = ", ".join("?" if dim is None else str(dim) for dim in self.shape)
        return f"{self.type_name}[{dims}]"


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def select(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The part of another model's feed that this one takes."""
        return {name: value for name, value in feed.items() if name in self.inputs}


def dtype_name(dtype: np.dtype[Any] | None) -> str:
    if dtype is None:
        return "undeclared"
    return "string" if dtype.kind in "OUS" else dtype.name


def bound_dims(ports: Iterable[Port], feed: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that a feed gives to the model's dynamic dimensions."""
    return {
        dim or f"(axis {axis})": feed[port.name].shape[axis]
        for port in ports
        if isinstance(feed.get(port.name), np.ndarray)
        for axis, dim in enumerate(port.shape or ())
        if not isinstance(dim, int)
    }


def axis_key(input_name: str, axis: int) -> str:
    """How a user names an axis that the model has not named."""
    return f"{input_name}:{axis}"


def has_dimension(interface: Interface, name: str) -> bool:
    return any(
        name in (dim, axis_key(port.name, axis))
        for port in interface.inputs.values()
        for axis, dim in enumerate(port.shape or ())
        if not isinstance(dim, int)
    )


def matching(pattern: str, names: Iterable[str | None]) -> list[str]:
    """The name itself, or else all that fit it, with * for any text and ? for one character."""
    known = [name for name in names if name is not None]
    glob = pattern.replace("[", "[[]")
    return [pattern] if pattern in known else [name for name in known if fnmatchcase(name, glob)]


def list_names(names: Sequence[str]) -> str:
    more = len(names) - LISTED_NAMES
    return ", ".join(names[:LISTED_NAMES]) + (f" and {more} more" if more > 0 else "") or "none"


def read_interface(model: ir.Model) -> Interface:
    inputs = [_read_port(value, value.is_initializer()) for value in model.graph.inputs]
    outputs = [_read_port(value, False) for value in model.graph.outputs]
    return Interface({port.name: port for port in inputs}, {port.name: port for port in outputs})


def _read_port(value: ir.Value, has_default: bool) -> Port:
    declared = ir.serde.serialize_value(value).type
    restore_type(declared)  # onnx_ir holds a map only as a stand-in
    containers, key_dtype = [], None
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        containers.append(kind.removesuffix("_type"))
        if kind == "map_type":
            key_dtype = _numpy_dtype(declared.map_type.key_type)
            declared = declared.map_type.value_type
        else:
            declared = getattr(declared, kind).elem_type
    tensor = declared.tensor_type
    shape = tuple(map(_read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    dtype = _numpy_dtype(tensor.elem_type)
    return Port(value.name or "", tuple(containers), dtype, shape, key_dtype, has_default)


def _numpy_dtype(element_type: int) -> np.dtype[Any] | None:
    return ir.DataType(element_type).numpy() if element_type else None


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    # Exporters give these placeholders to axes that have nothing to do with each other.
    return None if dim.dim_param in ("", "?", "-1", "None", "*") else dim.dim_param


def differences(
    original: Interface, candidate: Interface, fixed_dims: Mapping[str, int]
) -> list[str]:
    """What a caller of the original would notice in the candidate's inputs and outputs."""
    # An input that has a default, or is optional, is no burden to callers that do not know it.
    inputs = {
        name: port
        for name, port in candidate.inputs.items()
        if port.required or name in original.inputs
    }
    return [
        *_name_differences("input", list(original.inputs), list(inputs)),
        *_name_differences("output", list(original.outputs), list(candidate.outputs)),
        *(
            f"input {name} {change}"
            for name, port in original.inputs.items()
            if name in inputs and (change := _input_change(port, inputs[name], fixed_dims))
        ),
        *(
            f"output {name} was {port}, and is {new}"
            for name, port in original.outputs.items()
            if (new := candidate.outputs.get(name)) and _types_differ(port, new)
        ),
    ]


def _name_differences(kind: str, old: list[str], new: list[str]) -> Iterator[str]:
    missing, added = set(old) - set(new), set(new) - set(old)
    if missing:
        yield f"the candidate lacks {kind} {list_names([name for name in old if name in missing])}"
    if added:
        yield f"the candidate adds {kind} {list_names([name for name in new if name in added])}"
    if not (missing or added) and old != new:
        yield f"the {kind}s are in another order: {list_names(new)}"


def _types_differ(old: Port, new: Port) -> bool:
    return old.dtype is not None and new.dtype is not None and old.type_name != new.type_name


def _input_change(old: Port, new: Port, fixed_dims: Mapping[str, int]) -> str | None:
    if old.has_default and new.required:
        return "has lost its default value"
    if _types_differ(old, new) or _narrows(old.shape, new.shape, fixed_dims):
        return f"was {old}, and is {new}"
    return None


def _narrows(
    old: tuple[Dim, ...] | None, new: tuple[Dim, ...] | None, fixed_dims: Mapping[str, int]
) -> bool:
    """Whether the new shape refuses something that the old one accepts."""
    if new is None or old is None:
        return new is not None
    return len(old) != len(new) or any(
        isinstance(after, int) and after not in (before, fixed_dims.get(str(before)))
        for before, after in zip(old, new, strict=True)
    )
