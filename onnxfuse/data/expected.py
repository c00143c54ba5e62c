"""The outputs that `--expect` gives: those of the framework that a model was exported from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.files.data_sets import find_data_sets
from onnxfuse.data.files.readers import read_outputs
from onnxfuse.data.given import is_complete
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Interface, Port, list_names
from onnxfuse.options import RunOptions
from onnxfuse.run.values import Outputs, is_float

_RETURNED = "what expect returned"


@dataclass
class Expected:
    results: dict[Case, Outputs] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    narrow_types: dict[str, str] = field(default_factory=dict)  # where they have fewer digits

    @property
    def names(self) -> list[str]:
        first, *others = self.results.values()
        return [name for name in first if all(name in each for each in others)]


def with_inputs_of_expected(options: RunOptions) -> RunOptions:
    """A test data folder holds the inputs too."""
    if options.inputs or not options.expect or callable(options.expect):
        return options
    if not all(isinstance(s, str | os.PathLike) and Path(s).is_dir() for s in options.expect):
        raise InputError("--expect needs the --inputs that gave those outputs")
    return replace(options, inputs=options.expect)


def unused_outputs(options: RunOptions) -> list[str]:
    """A note for each folder of inputs whose outputs nobody asked to compare."""
    paths = (Path(each) for each in options.inputs if isinstance(each, str | os.PathLike))
    return [
        f"The outputs in {path} were not used; --expect {path} compares with them."
        for path in paths
        if not options.expect and find_data_sets(path, "output")
    ]


def from_function(
    function: Callable[[dict[str, Any]], Any], cases: Sequence[Case], interface: Interface
) -> Expected:
    expected, errors = Expected(), []
    for case in cases:
        try:
            result = function(deepcopy(dict(case.feed)))  # It may write into what it is given.
        except Exception as error:
            errors += [] if case.probe else [(case, error)]
        else:
            _add(expected, case, result, interface, _RETURNED)
    if errors:
        case, first = errors[0]
        cause = f"expect raised {type(first).__name__} on {case.label}: {first}"
        if all(each.probe for each in expected.results):
            raise InputError(cause) from first
        expected.notes.append(f"{len(errors)} of the inputs were left out: {cause}")
    return _with_subset_note(expected, interface)


def from_files(sources: Sequence[Any], cases: Sequence[Case], interface: Interface) -> Expected:
    stored = list(read_outputs(sources, interface.outputs))
    if len(stored) < len(cases):
        stored = _batched_like(cases, stored) or stored
    if len(stored) != len(cases):
        raise InputError(f"--expect gives {len(stored)} sets of outputs for {len(cases)} of inputs")
    expected = Expected()
    for case, outputs in zip(cases, stored, strict=True):
        if not is_complete(case.feed, interface):
            lacking = [
                n for n, port in interface.inputs.items() if port.required and n not in case.feed
            ]
            raise InputError(f"{case.label} lacks {list_names(lacking)}, which --expect needs")
        _add(expected, case, outputs.feed, interface, outputs.label)
    return _with_subset_note(expected, interface)


def _batched_like(cases: Sequence[Case], stored: Sequence[Case]) -> list[Case]:
    """A file of examples is read in batches, so the rows of its outputs are divided likewise."""
    parts, left = [], iter(cases)
    for outputs in stored:
        counts = {
            each.shape[:1] if hasattr(each, "shape") else () for each in outputs.feed.values()
        }
        count, start = sum(counts.pop()) if len(counts) == 1 else 0, 0
        while start < count and (case := next(left, None)):
            own = np.arange(start, start := start + len(case.origins))
            if not len(own) or start > count:
                return []
            # Rows that only fill a fixed batch repeat the first ones.
            sizes = (len(each) for each in case.feed.values() if np.ndim(each))
            rows = np.resize(own, min((n for n in sizes if n >= len(own)), default=len(own)))
            parts.append(Case(outputs.label, {n: each[rows] for n, each in outputs.feed.items()}))
        if not count or start < count:
            return []
    return parts


def _add(expected: Expected, case: Case, result: Any, interface: Interface, label: str) -> None:
    ports = interface.outputs
    outputs = expected.results[case] = {}
    for name, value in _by_name(result, ports, label).items():
        try:
            outputs[name] = _as_numpy(value, ports[name], expected.narrow_types)
        except (TypeError, ValueError) as error:
            raise InputError(f"{label}: {name} is not a tensor: {error}") from error


def _by_name(result: Any, ports: Mapping[str, Port], label: str) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        unknown = [key for key in result if key not in ports]
        is_stored = label != _RETURNED
        if result and not unknown:
            return result
        if not is_stored and len(unknown) < len(result):
            return {name: value for name, value in result.items() if name in ports}
        # np.savez numbers the arrays that it is given no names for.
        if is_stored and list(result) != [f"arr_{n}" for n in range(len(result))]:
            known = list_names(list(ports))
            raise InputError(f"{label}: the model has no output {unknown[0]!r}; it has {known}")
        result = tuple(result.values())
    is_one = not isinstance(result, list | tuple) or (
        len(ports) == 1 and next(iter(ports.values())).containers
    )
    values = [result] if is_one else result
    if not 0 < len(values) <= len(ports) or result is None:
        count = 0 if result is None else len(values)
        raise InputError(
            f"{label} holds {count} outputs, and the model has {list_names(list(ports))}"
        )
    return dict(zip(ports, values, strict=False))


def _as_numpy(value: Any, port: Port, narrow_types: dict[str, str]) -> Any:
    if value is None or isinstance(value, Mapping):
        return value
    if "sequence" in port.containers:
        return [_as_numpy(each, replace(port, containers=()), narrow_types) for each in value]
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if port.dtype is None or "O" in (array.dtype.kind, port.dtype.kind):
        return array
    if is_float(array.dtype) and array.itemsize < port.dtype.itemsize:
        narrow_types[port.name] = array.dtype.name
    return array.astype(port.dtype) if is_float(array.dtype) == is_float(port.dtype) else array


def _with_subset_note(expected: Expected, interface: Interface) -> Expected:
    names = expected.names
    if lacking := [name for name in interface.outputs if name not in names]:
        expected.notes.append(
            f"--expect does not hold {list_names(lacking)}, so that was not compared."
        )
    return expected
