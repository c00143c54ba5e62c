"""Confirms a cut, a renaming or a retyping, and restates the options for the edited model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.expected import from_files, from_function, with_inputs_of_expected
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError
from onnxfuse.files import load_model
from onnxfuse.graph.interface import Interface, has_dimension, read_interface
from onnxfuse.options import Options, RunOptions
from onnxfuse.parity.edits.experiments import for_inputs_of
from onnxfuse.parity.edits.whole_model import WholeModelComparison, renamed_keys
from onnxfuse.parity.reference import Reference
from onnxfuse.report.parity import Parity
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Outputs, is_float

_BYTES = (0, 255)


@dataclass(frozen=True)
class ConfirmedEdits:
    options: Options  # in terms of the edited model
    notes: list[str] = field(default_factory=list)
    # How the whole model compares with `expect`, where the edited one cannot be held to that.
    expected: Parity | None = None


def confirm_edits(
    whole: Path | None,
    edited: Path,
    options: Options,
    names: Mapping[str, str],
    before: Interface,
    *,
    home: Path | None,
) -> ConfirmedEdits:
    """Raises ParityError.

    `whole` has its first wiring, and the tensors of the cut among its outputs. It is None if that
    is all that was done. `names` are the new ones, and `before` is the input model's interface.
    """
    interface = read_interface(load_model(edited).model)
    # What names a part that is gone is dropped. What never named one is refused later.
    dims = {
        name: size
        for name, size in options.dims.items()
        if has_dimension(interface, name) or not has_dimension(before, name)
    }
    ranges = {
        names.get(name, name): ends
        for name, ends in options.ranges.items()
        if names.get(name, name) in interface.inputs or name not in before.inputs
    }
    rtol, atol = renamed_keys(options.rtol, names), renamed_keys(options.atol, names)
    options = replace(options, output_kinds=renamed_keys(options.output_kinds, names))
    if whole is None:
        return ConfirmedEdits(replace(options, dims=dims, ranges=ranges, rtol=rtol, atol=atol))
    first = read_interface(load_model(whole).model)
    ports = {**first.outputs, **first.inputs}
    retyped = {
        name: (port.dtype, new.dtype)
        for name, port in ports.items()
        if (new := {**interface.outputs, **interface.inputs}.get(names.get(name, name)))
        and port.dtype is not None
        and new.dtype is not None
        and port.dtype != new.dtype
    }
    # Where one side holds bytes, invented values must be bytes on both.
    pixels = {
        name: _BYTES
        for name, (old, new) in retyped.items()
        if name in first.inputs and (old == np.uint8 or (new == np.uint8 and is_float(old)))
    }
    ranges = {**renamed_keys(pixels, names), **ranges}
    result = replace(options, dims=dims, ranges=ranges, rtol=rtol, atol=atol)
    options.progress("Comparing the edited model with the whole one")
    own = for_inputs_of(first, replace(options, ranges={**pixels, **options.ranges}))
    own = replace(own, inputs=with_inputs_of_expected(own).inputs)
    with Runner(options) as runner, ExitStack() as stack:
        try:
            original = Original(whole, own, runner, stack, {}, home)
        except InputError as refusal:
            own = replace(own, inputs=(), expect=())
            _require_fitting(edited, result, runner, home, refusal)
            original = Original(whole, own, runner, stack, {}, home)
        feeds = WholeModelComparison(original, edited, interface, names, runner).run()
        starts = [n for n in original.interface.outputs if names.get(n, n) in interface.inputs]
        is_cut = any(name not in original.interface.inputs for name in starts)
        if not feeds:
            if own.inputs:
                raise InputError("--inputs: none of them leads to inputs that the result accepts")
            note = "The edits were not compared with the whole model, for lack of inputs."
            return ConfirmedEdits(result, [note])
        expected = None
        if own.expect:
            known = _expected(own, list(feeds), original, before, names)
            kept = [
                {k: v for k, v in each.items() if names.get(k, k) in interface.outputs}
                for each in known
            ]
            if not all(kept):
                raise InputError("--expect holds none of the outputs that are kept")
            result = replace(result, expect=[renamed_keys(each, names) for each in kept])
            if retyped:
                # They come from inputs that were not rounded, and are not rounded themselves.
                exact = replace(own, inputs=[case.feed for case in feeds], expect=kept)
                expected, result = held_to_expected(whole, exact, home), replace(result, expect=())
        if own.inputs or own.expect or (is_cut and not result.inputs):
            cases: list[Any] = [replace(case, feed=feed, cache={}) for case, feed in feeds.items()]
            result = replace(result, inputs=cases)
    return ConfirmedEdits(result, expected=expected)


def _require_fitting(
    edited: Path, options: RunOptions, runner: Runner, home: Path | None, refusal: InputError
) -> None:
    """The user's inputs may be meant for the edited model."""
    try:
        with ExitStack() as stack:
            Original(edited, with_inputs_of_expected(options), runner, stack, {}, home)
    except InputError as other:
        raise InputError(f"{refusal}; nor does it fit the edited model: {other}") from other


def held_to_expected(path: Path, options: RunOptions, home: Path | None) -> Parity:
    with Reference(path, options, home=home) as reference:
        return reference.check_expected()


def _expected(
    options: RunOptions,
    cases: list[Case],
    original: Original,
    before: Interface,
    names: Mapping[str, str],
) -> list[Outputs]:
    """By their old names. They may be the outputs of the cut, of the input or of the result."""
    own, refusals = original.interface, []
    renamed = {names.get(name, name): port for name, port in own.outputs.items()}
    old_names = {new: old for old, new in names.items()}
    for outputs, back in ((own.outputs, {}), (before.outputs, {}), (renamed, old_names)):
        interface = replace(own, outputs=outputs)
        try:
            if callable(options.expect):
                found = from_function(options.expect, cases, interface)
            else:
                found = from_files(options.expect, original.given, interface)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        results = [renamed_keys(found.results.get(case, {}), back) for case in cases]
        # The type that they came in tells how many digits they have.
        return [
            {
                k: v.astype(found.narrow_types[k])
                if k in found.narrow_types and isinstance(v, np.ndarray)
                else v
                for k, v in each.items()
            }
            for each in results
        ]
    raise refusals[0]
