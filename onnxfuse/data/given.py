"""Checks the inputs and the input flags that a user gives against what the model expects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.adapting import adapted
from onnxfuse.data.case import Case
from onnxfuse.data.files.common import Recipient
from onnxfuse.data.files.readers import read_inputs
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import Interface, Port, axis_key, bound_dims, dtype_name, list_names
from onnxfuse.options import RunOptions
from onnxfuse.run.values import Feed, is_float
from onnxfuse.signature.batch import Run
from onnxfuse.signature.signature import Signature


def given_cases(
    options: RunOptions, signature: Signature, fixed_dims: Mapping[str, int], home: Path | None
) -> Iterator[Case]:
    """Checks the input flags, and reads each case as it is asked for.

    A case may leave inputs to be invented.
    """
    interface = signature.interface
    _check_dims(options.dims, interface)
    _check_ranges(options.ranges, interface)
    # A dimension that is frozen is as good as declared.
    sized = [
        replace(item, shape=item.shape and tuple(fixed_dims.get(str(d), d) for d in item.shape))
        for item in signature.inputs
    ]
    masks = {mask.name: mask for each in signature.masks if (mask := each.shown)}
    recipient = Recipient(sized, interface.outputs.values(), masks, home, options)
    # These were made for this model already, by an edit of its interface or by another model.
    handed_on: set[Any] = {each for each in options.inputs if isinstance(each, Case)}
    for found in read_inputs(options.inputs, recipient):
        for case in [found] if found in handed_on else adapted(found, sized):
            feed = {}
            for name, value in case.feed.items():
                port = _port(interface, name, case.label)
                feed[name] = _conform(value, port, port.containers, case.label)
            for dim, size in bound_dims(interface.inputs.values(), feed).items():
                if fixed_dims.get(dim, size) != size:
                    raise InputError(
                        f"{case.label} has {dim}={size}, but it is fixed at {fixed_dims[dim]}"
                    )
            yield replace(case, feed=feed, is_given=case.is_given or found not in handed_on)


def with_right_masks(
    cases: list[Case], signature: Signature, run: Run, read: Callable[[Signature], Iterable[Case]]
) -> list[Case]:
    """A reader marks real tokens with 1. It reads again if running the model shows otherwise."""
    feeds = [case.feed for case in cases if case.origins]
    tried = signature.with_tried_masks(feeds, run) if feeds else signature
    is_inverted = any(mask.hides == 1 for each in tried.masks if (mask := each.shown))
    return list(read(tried)) if is_inverted else cases


def is_complete(feed: Feed, interface: Interface) -> bool:
    return all(name in feed for name, port in interface.inputs.items() if port.required)


def _check_dims(dims: Mapping[str, int], interface: Interface) -> None:
    named: dict[str, None] = {}
    by_axis = set()
    for port in interface.inputs.values():
        for axis, dim in enumerate(port.shape or ()):
            if not isinstance(dim, int):
                named[dim or axis_key(port.name, axis)] = None
                by_axis.add(axis_key(port.name, axis))
    for name, size in dims.items():
        if name not in named and name not in by_axis:
            known = list_names(list(named))
            raise InputError(f"--dim {name}: the model's dynamic dimensions are: {known}")
        if size < 0:
            raise InputError(f"--dim {name}={size}: a size cannot be negative")


def _check_ranges(ranges: Mapping[str, tuple[float, float]], interface: Interface) -> None:
    for name, (low, high) in ranges.items():
        flag = f"--range {name}={low:g}:{high:g}"
        port = _port(interface, name, flag)
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            raise InputError(f"{flag}: the ends must be finite, and the low one first")
        if port.dtype is None or is_float(port.dtype):
            continue
        if port.dtype.kind not in "biu":
            raise InputError(f"{flag}: the input is {port}, which has no range")
        limits = (0, 1) if port.dtype.kind == "b" else _integer_limits(port.dtype)
        if not limits[0] <= math.ceil(low) <= math.floor(high) <= limits[1]:
            raise InputError(f"{flag}: the input is {port}, which does not hold that range")


def _integer_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)


def _port(interface: Interface, name: str, source: str) -> Port:
    if name not in interface.inputs:
        ports = [f"{port.name} {port}" for port in interface.inputs.values()]
        raise InputError(f"{source}: the model has no input {name!r}; it has {list_names(ports)}")
    return interface.inputs[name]


def _conform(value: Any, port: Port, containers: tuple[str, ...], source: str) -> Any:
    def refuse(found: str) -> InputError:
        return InputError(f"{source}: {port.name} is {found}, but the model expects {port}")

    match containers[:1]:
        case ("optional",):
            return None if value is None else _conform(value, port, containers[1:], source)
        case ("sequence",) if isinstance(value, list | tuple) or np.ndim(value):
            return [_conform(item, port, containers[1:], source) for item in value]
        case ("map",) if isinstance(value, Mapping):
            return dict(value)
        case (_,):
            raise refuse(f"not a {containers[0]}")
    try:
        # Plain Python numbers have no width of their own, so they take the model's.
        plain = isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)
        array = np.asarray(value, port.dtype if plain else None)
    except (TypeError, ValueError, OverflowError) as error:
        raise refuse("not a tensor of that type") from error
    if port.dtype is not None and array.dtype.str == f"|V{port.dtype.itemsize}":
        array = array.view(port.dtype)  # numpy's files keep only the bits of a bfloat16
    if array.dtype.kind in "SU":
        try:
            array = (np.char.decode(array) if array.dtype.kind == "S" else array).astype(object)
        except UnicodeDecodeError as error:
            raise refuse("text that is not UTF-8") from error
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if (port.dtype is not None and array.dtype != port.dtype) or not port.fits(array.shape):
        raise refuse(f"{dtype_name(array.dtype)}{list(array.shape)}")
    return array
