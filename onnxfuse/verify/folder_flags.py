"""Gives each model of a folder those of the flags that name something which it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.files import load_model
from onnxfuse.options import RunOptions
from onnxfuse.verify.graphs import inline_functions
from onnxfuse.verify.inputs.given import given_cases
from onnxfuse.verify.inputs.shapes import axis_key
from onnxfuse.verify.inputs.survey import survey_inputs
from onnxfuse.verify.interface import Interface, matching, read_interface
from onnxfuse.verify.outputs.decisions import find_decisions
from onnxfuse.verify.outputs.survey import survey_outputs

Flags = TypeVar("Flags", bound=RunOptions)


def _has_dimension(interface: Interface, name: str) -> bool:
    return any(
        name in (dim, axis_key(port.name, axis))
        for port in interface.inputs.values()
        for axis, dim in enumerate(port.shape or ())
        if not isinstance(dim, int)
    )


def _has_output(interface: Interface, name: str) -> bool:
    return name == "*" or name in interface.outputs


# For each field: its flag, what it names, and whether a model has that.
_NAMING: dict[str, tuple[str, str, Callable[[Interface, str], object]]] = {
    "outputs": ("--outputs", "an output", lambda own, name: matching(name, own.outputs)),
    "fix_dims": ("--fix-dim", "a dimension", _has_dimension),
    "dims": ("--dim", "a dimension", _has_dimension),
    "ranges": ("--range", "an input", lambda own, name: name in own.inputs),
    "rtol": ("--rtol", "an output", _has_output),
    "atol": ("--atol", "an output", _has_output),
}


# The kind of output that each budget speaks of.
_BUDGETS = {"min_top1": "scores", "min_cosine": "embeddings"}


def _inlined(path: Path) -> ir.Model:
    inline_functions(model := load_model(path).model)
    return model


def _kinds(path: Path) -> set[str | None]:
    model = _inlined(path)
    outputs = survey_outputs(model, find_decisions(model.graph)).values()
    return {"scores" if each.picked or each.selected else each.kind for each in outputs}


def flags_by_model(models: Collection[Path], options: Flags) -> dict[Path, Flags]:
    """Raises InputError for a name or an input that no model has a use for."""
    if options.expect:
        raise InputError("--expect holds the outputs of one model, so it cannot take a folder")
    interfaces = {path: read_interface(load_model(path).model) for path in models}
    changes: dict[Path, dict[str, Any]] = {path: {} for path in models}
    for name, (flag, what, has) in _NAMING.items():
        given = getattr(options, name, None)
        if not isinstance(given, Collection):
            continue
        for key in given:
            if not any(has(each, key) for each in interfaces.values()):
                raise InputError(f"{flag}: no model in the folder has {what} '{key}'")
        for path, interface in interfaces.items():
            own = [key for key in given if has(interface, key)]
            is_table = isinstance(given, Mapping)
            changes[path][name] = ({k: given[k] for k in own} or _empty(name)) if is_table else own  # type: ignore[index]
    for name, kind in _BUDGETS.items():
        fitting = [p for p in models if getattr(options, name, None) and kind in _kinds(p)]
        for path in (each for each in models if fitting and each not in fitting):
            changes[path][name] = None
    found = {path: replace(options, **changes[path]) for path in models}
    return _with_fitting_inputs(found, options.inputs) if options.inputs else found


def _empty(name: str) -> dict[str, Any] | None:
    return None if name in ("rtol", "atol") else {}


def _with_fitting_inputs(flags: dict[Path, Flags], sources: Sequence[Any]) -> dict[Path, Flags]:
    refusals: dict[int, InputError] = {}
    fitting = {path: _fitting(path, options, refusals) for path, options in flags.items()}
    for index, refusal in refusals.items():
        if not any(index in own for own in fitting.values()):
            raise InputError(f"no model in the folder takes these --inputs: {refusal}")
    return {p: replace(flags[p], inputs=[sources[i] for i in own]) for p, own in fitting.items()}


def _fitting(path: Path, options: RunOptions, refusals: dict[int, InputError]) -> list[int]:
    interface = read_interface(model := _inlined(path))
    inputs, fitting = survey_inputs(model, interface).inputs, []
    for index, source in enumerate(options.inputs):
        try:
            given_cases(replace(options, inputs=[source]), interface, {}, inputs, path.parent)
        except InputError as refusal:
            refusals.setdefault(index, refusal)
        else:
            fitting.append(index)
    return fitting
