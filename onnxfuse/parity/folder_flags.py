"""Gives each model of a folder those of the flags that name something which it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from onnxfuse.data.chaining import chained_inputs
from onnxfuse.data.folder_inputs import inputs_by_model
from onnxfuse.errors import InputError
from onnxfuse.files import load_model
from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.interface import Interface, has_dimension, matching, read_interface
from onnxfuse.graph.layers import layer_names
from onnxfuse.metrics.budget import LIMITS
from onnxfuse.options import RunOptions
from onnxfuse.signature.signature import Signature, read_signature

Flags = TypeVar("Flags", bound=RunOptions)


@dataclass(frozen=True)
class _Names:
    """What a flag can name in one model."""

    interface: Interface
    inner: list[str]
    # The inner tensors that a cut makes inputs or outputs of.
    laid_open: list[str]
    layers: Collection[str]

    @classmethod
    def of(cls, path: Path, options: RunOptions) -> _Names:
        model = load_model(path).model
        inner = [value.name for node in model.graph for value in node.outputs if value.name]
        cuts = (*getattr(options, "outputs", ()), *getattr(options, "start_at", ()))
        laid_open = [name for cut in cuts for name in matching(cut, inner)]
        return cls(read_interface(model), inner, laid_open, layer_names(model))

    def has_input(self, name: str) -> bool:
        return name in self.interface.inputs or name in self.laid_open

    def has_output(self, name: str) -> bool:
        return name == "*" or name in self.interface.outputs or name in self.laid_open

    def has_port(self, name: str) -> bool:
        ports = (*self.interface.inputs, *self.interface.outputs, *self.laid_open)
        return bool(matching(name, ports))

    def has_dimension(self, name: str) -> bool:
        return has_dimension(self.interface, name)


# For each field: its flag, what it names, and whether a model has that.
_NAMING: dict[str, tuple[str, str, Callable[[_Names, str], object]]] = {
    "outputs": ("--outputs", "an output", lambda own, name: matching(name, own.interface.outputs)),
    "start_at": ("--start-at", "a tensor", lambda own, name: matching(name, own.inner)),
    "keep_float": ("--keep-float", "a layer", lambda own, name: matching(name, own.layers)),
    "input_shapes": ("--input-shape", "an input", _Names.has_input),
    "renames": ("--rename", "an input or output", _Names.has_port),
    "io_types": ("--io-type", "an input or output", _Names.has_port),
    "fix_dims": ("--fix-dim", "a dimension", _Names.has_dimension),
    "dims": ("--dim", "a dimension", _Names.has_dimension),
    "ranges": ("--range", "an input", _Names.has_input),
    "rtol": ("--rtol", "an output", _Names.has_output),
    "output_kinds": (
        "--output-kind",
        "an output",
        lambda own, name: matching(name, [*own.interface.outputs, *own.laid_open]),
    ),
    "atol": ("--atol", "an output", _Names.has_output),
}


def _having(field: str, key: str, names: Mapping[Path, _Names]) -> list[Path]:
    """The models that a name is meant for. An inner tensor counts if no output has the name."""
    flag, what, has = _NAMING[field]
    found = [path for path, own in names.items() if has(own, key)]
    if not found and field == "outputs":
        found = [path for path, own in names.items() if matching(key, own.inner)]
    if not found:
        raise InputError(f"{flag}: no model in the folder has {what} '{key}'")
    return found


def _signature(path: Path) -> Signature:
    inline_functions(model := load_model(path).model)
    return read_signature(model, read_interface(model))


def flags_by_model(models: Collection[Path], options: Flags) -> dict[Path, Flags]:
    """Raises InputError for a name or an input that no model has a use for."""
    if options.expect:
        raise InputError("--expect holds the outputs of one model, so it cannot take a folder")
    names = {path: _Names.of(path, options) for path in models}
    changes: dict[Path, dict[str, Any]] = {path: {} for path in models}
    for name in _NAMING:
        given = getattr(options, name, None)
        if not isinstance(given, Collection):
            continue
        meant = {key: _having(name, key, names) for key in given}
        for path in models:
            own = [key for key in given if path in meant[key]]
            is_table = isinstance(given, Mapping)
            changes[path][name] = ({k: given[k] for k in own} or _empty(name)) if is_table else own  # type: ignore[index]
    limits = {name: limit for name, limit in LIMITS.items() if getattr(options, name, None)}
    traits = {path: _signature(path).outputs.values() for path in models} if limits else {}
    for name, limit in limits.items():
        fitting = [path for path in models if any(map(limit.suits, traits[path]))]
        for path in (each for each in models if fitting and each not in fitting):
            changes[path][name] = None
    found = {path: replace(options, **changes[path]) for path in models}
    if not options.inputs:
        return found
    signatures = {path: _signature(path) for path in models}
    shares = inputs_by_model(found, signatures)
    found = {path: replace(own, inputs=shares[path]) for path, own in found.items()}
    if not (getattr(options, "verify", True) or getattr(options, "precision", None)):
        return found  # No model is run.
    chained = chained_inputs(found, signatures)
    return {path: replace(own, inputs=chained.get(path, own.inputs)) for path, own in found.items()}


def _empty(name: str) -> dict[str, Any] | None:
    return None if name in ("rtol", "atol") else {}
