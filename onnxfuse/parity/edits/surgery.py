"""Confirms that a model which was cut, renamed or retyped gives what the whole one gives there."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.expected import from_files, from_function, with_inputs_of_expected
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError, ParityError
from onnxfuse.files import load_model
from onnxfuse.graph.interface import Interface, Port, has_dimension, read_interface
from onnxfuse.options import Options
from onnxfuse.parity.edits.experiments import for_inputs_of
from onnxfuse.parity.reference import Reference
from onnxfuse.report.parity import Parity
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Feed, Outputs, compare, is_float

T = TypeVar("T")

# As a share of the largest value. Both run the same kernels, but not the same Casts.
_TOLERANCE, _HALF_TOLERANCE = 1e-5, 1e-2
_BYTES = (0, 255)


@dataclass(frozen=True)
class Confirmed:
    options: Options  # in terms of the edited model
    notes: list[str] = field(default_factory=list)
    # How the whole model compares with `expect`, where the edited one cannot be held to that.
    expected: Parity | None = None


def _renamed(table: T, names: Mapping[str, str]) -> T:
    if not isinstance(table, Mapping):
        return table
    return {names.get(key, key): value for key, value in table.items()}  # type: ignore[return-value]


def confirm_surgery(
    whole: Path | None,
    edited: Path,
    options: Options,
    names: Mapping[str, str],
    before: Interface,
    *,
    home: Path | None,
) -> Confirmed:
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
    tolerances: dict[str, Any] = {k: _renamed(getattr(options, k), names) for k in ("rtol", "atol")}
    if whole is None:
        return Confirmed(replace(options, dims=dims, ranges=ranges, **tolerances))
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
    ranges = {**_renamed(pixels, names), **ranges}
    result = replace(options, dims=dims, ranges=ranges, **tolerances)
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
        feeds = _Confirmation(original, edited, interface, names, runner).run()
        starts = [n for n in original.interface.outputs if names.get(n, n) in interface.inputs]
        is_cut = any(name not in original.interface.inputs for name in starts)
        if not feeds:
            if own.inputs:
                raise InputError("--inputs: none of them leads to inputs that the result accepts")
            note = "The edits were not compared with the whole model, for lack of inputs."
            return Confirmed(result, [note])
        expected = None
        if own.expect:
            known = _expected(own, list(feeds), original, before, names)
            kept = [
                {k: v for k, v in each.items() if names.get(k, k) in interface.outputs}
                for each in known
            ]
            if not all(kept):
                raise InputError("--expect holds none of the outputs that are kept")
            result = replace(result, expect=[_renamed(each, names) for each in kept])
            if retyped:
                # They come from inputs that were not rounded, and are not rounded themselves.
                exact = replace(own, inputs=[case.feed for case in feeds], expect=kept)
                expected, result = held_to_expected(whole, exact, home), replace(result, expect=())
        if own.inputs or own.expect or (is_cut and not result.inputs):
            result = replace(result, inputs=list(feeds.values()))
    return Confirmed(result, expected=expected)


def _require_fitting(
    edited: Path, options: Options, runner: Runner, home: Path | None, refusal: InputError
) -> None:
    """The user's inputs may be meant for the edited model."""
    try:
        with ExitStack() as stack:
            Original(edited, with_inputs_of_expected(options), runner, stack, {}, home)
    except InputError as other:
        raise InputError(f"{refusal}; nor does it fit the edited model: {other}") from other


def held_to_expected(path: Path, options: Options, home: Path | None) -> Parity:
    with Reference(path, options, home=home) as reference:
        return reference.check_expected()


def _expected(
    options: Options,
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
        results = [_renamed(found.results.get(case, {}), back) for case in cases]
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


class _Confirmation:
    def __init__(
        self,
        original: Original,
        edited: Path,
        interface: Interface,
        names: Mapping[str, str],
        runner: Runner,
    ) -> None:
        self._original, self._edited, self._interface = original, edited, interface
        self._names, self._runner = names, runner

    def run(self) -> dict[Case, Feed]:
        """For each case that the edited model can take, its feed."""
        original, ports = self._original, self._interface.inputs
        cases = [case for case in original.accepted.cases if not case.probe and not case.after]
        results = map(Session(self._runner, original.runnable_path).run, map(self._rounded, cases))
        feeds, wanted = dict[Case, Feed](), []
        for case, result in zip(cases, results, strict=True):
            if isinstance(result, Failure):
                continue
            values = _renamed({**self._rounded(case), **result}, self._names)
            feed = {n: _as_input(values[n], port) for n, port in ports.items() if n in values}
            if all(ports[n].containers or ports[n].fits(np.shape(v)) for n, v in feed.items()):
                feeds[case] = feed
                wanted.append(values)
        with original.seeded_alike(self._edited, load_model(self._edited).model) as path:
            actual = list(map(Session(self._runner, path).run, feeds.values()))
        for case, want, got in zip(feeds, wanted, actual, strict=True):
            if isinstance(got, Failure):
                raise ParityError(f"Parity failed: the edited model does not run: {got.message}")
            for name, port in self._interface.outputs.items():
                if problem := self._difference(want[name], got[name], port):
                    raise ParityError(f"Parity failed: on {case.label}, {name} {problem}")
        return feeds

    def _rounded(self, case: Case) -> Feed:
        """With only the digits that the new types hold, so that both models get the same."""
        feed = dict(case.feed)
        for name, value in feed.items():
            port = self._interface.inputs.get(self._names.get(name, name))
            if port and isinstance(value, np.ndarray):
                is_whole = port.dtype == np.uint8 and is_float(value.dtype)
                own = np.rint(value) if is_whole and not self._original.given else value
                feed[name] = _as_input(np.asarray(own), port).astype(value.dtype)
        return feed

    def _difference(self, want: Any, got: Any, port: Port) -> str | None:
        if lost := _lost(want, port):
            return lost
        share = largest = 0.0
        if isinstance(want, np.ndarray) and is_float(want.dtype):
            sides = (self._interface, self._original.interface)
            ports = (p for side in sides for p in (*side.inputs.values(), *side.outputs.values()))
            share = _HALF_TOLERANCE if any(p.dtype == np.float16 for p in ports) else _TOLERANCE
            largest = np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0)
        elif not isinstance(want, np.ndarray):
            share = _TOLERANCE
        found = compare(_in_type(want, port), got, rtol=share, atol=share * largest)
        if found.passed:
            return None
        return found.problem or f"differs from the whole model's by {found.max_abs_error:.2g}"


def _in_type(value: Any, port: Port) -> Any:
    if not isinstance(value, np.ndarray) or port.dtype is None or port.dtype == value.dtype:
        return value
    with np.errstate(over="ignore", invalid="ignore"):
        return value.astype(port.dtype)


def _lost(value: Any, port: Port) -> str | None:
    """Names a number that the port's type cannot hold."""
    narrow: Array = _in_type(value, port)
    if narrow is value:
        return None
    lost = np.isfinite(value) & ~np.isfinite(narrow) if is_float(narrow.dtype) else narrow != value
    return f"reaches {value[lost][0]:g}, which {port.type_name} cannot hold" if lost.any() else None


def _as_input(value: Any, port: Port) -> Any:
    if lost := _lost(value, port):
        raise ParityError(f"Parity failed: the input {port.name} {lost}")
    return _in_type(value, port)
