"""Refuses input shapes that the graph cannot follow, and names the node."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.files import stage_model
from onnxfuse.graph.dims import Dim, Shape, divide, product
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.ops.inference import infer_model
from onnxfuse.options import Options
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions
from onnxfuse.verify import Failure, first_failures

_CLASH = re.compile(r"\[ShapeInferenceError\] Can't merge.*=(\d+) Declared=(\d+) Dimension=(\d+)")
_CLASH_IN_WORDS, _LENGTH = r"gets the sizes \1 and \2 along axis \3", 300

Sizes = list[int | str]
# A size for each of some axes, by the input's name and the axis.
Axes = Mapping[tuple[str, int], int]


def require_following(
    model: ir.Model, unchanged: ir.Model, old: Axes, options: Options, home: Path | None
) -> None:
    """`model` has the new shapes. `old` has the fixed sizes that they replace in `unchanged`.

    An axis that was fixed and is now dynamic must work at twice its size, or else at half.
    """
    declared = {value.name: list(value.shape or ()) for value in model.graph.inputs}
    opened = {(n, a): str(declared[n][a]) for n, a in old if not isinstance(declared[n][a], int)}
    usual = {axis: old[axis] for axis in opened}
    trial = _Trial(model, unchanged, old, options, home)
    trial.require([usual], "")
    for name in dict.fromkeys(opened.values()):
        own = [axis for axis in opened if opened[axis] == name]
        sizes = [size for size in (max(2 * old[own[0]], 1), old[own[0]] // 2) if size]
        trial.require(
            [usual | dict.fromkeys(own, size) for size in sizes], f" at {name}={sizes[0]}"
        )


class _Trial:
    def __init__(
        self, model: ir.Model, unchanged: ir.Model, old: Axes, options: Options, home: Path | None
    ) -> None:
        self._model, self._unchanged, self._old = model, unchanged, old
        self._options, self._home = options, home
        self._old_reshapes = dict(_reshapes(self._sized(old))) if old else {}

    def require(self, choices: list[Axes], where: str) -> None:
        reasons = []
        for sizes in choices:
            if (reason := self._regrouping(sizes) or self._refusal(sizes)) is None:
                return
            reasons.append(reason)
        raise InputError(f"--input-shape: the graph cannot follow{where}: {reasons[0]}")

    def _sized(self, sizes: Axes) -> ir.Model:
        model = self._model.clone()
        for value in (each for each in model.graph.inputs if each.shape is not None):
            dims = enumerate(value.shape or ())
            value.shape = ir.Shape(sizes.get((value.name or "", axis), dim) for axis, dim in dims)
        for value in (each for each in model.graph.outputs if not each.is_graph_input()):
            value.shape = None
        for node in walk(model.graph):
            node.name = label(node)
        return model

    def _regrouping(self, sizes: Axes) -> str | None:
        """A Reshape with a -1, or a Resize, takes any size, and mixes up axes without a word."""
        for key, (source, result) in _reshapes(self._sized(sizes)) if self._old else ():
            before = self._old_reshapes.get(key)
            if before and not _KEEPING[key[0]](*before, source, result):
                return (
                    f"{key[0]} '{key[1]}' was written for {_text(before[0])} → {_text(before[1])}, "
                    f"and would make {_text(result)} of {_text(source)}"
                )
        return None

    def _refusal(self, sizes: Axes) -> str | None:
        failures = self._failures(self._sized(sizes))
        # What did not run before either is for the parity check to report.
        earlier = self._failures(self._unchanged) if any(failures) else ()
        new = (now for now, then in zip(failures, earlier, strict=False) if now and not then)
        return next((_CLASH.sub(_CLASH_IN_WORDS, each.text)[:_LENGTH] for each in new), None)

    def _failures(self, model: ir.Model) -> list[Failure | None]:
        with stage_model(model, None) as staged:
            return first_failures(staged.path, self._options, self._home)


def _text(shape: Shape) -> str:
    return f"[{', '.join('?' if '#' in str(dim) else str(dim) for dim in shape)}]"


def _reshapes(model: ir.Model) -> Iterator[tuple[tuple[str, ...], tuple[Shape, Shape]]]:
    inline_functions(model)
    facts = Workspace(model, Target()).facts
    infer_model(model.graph, facts)
    for node in (each for each in walk(model.graph) if kind(each) in _KEEPING):
        source, result = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])
        if source is not None and result is not None:
            yield (kind(node), label(node), node.outputs[0].name or ""), (source, result)


def _differ(a: Dim, b: Dim) -> bool:
    ratios = (divide(a, b), divide(b, a))
    return a != b and (isinstance(a - b, int) or any(isinstance(each, int) for each in ratios))


def _keeps_its_axes(old_source: Shape, old_result: Shape, source: Shape, result: Shape) -> bool:
    """Where an axis of the source ended with one of the result, it must still do so."""

    def ends(old: Shape, new: Shape) -> dict[Dim, list[Dim]]:
        found: dict[Dim, list[Dim]] = {}
        for axis in range(1, len(old)):
            found.setdefault(product(old[:axis]), []).append(product(new[:axis]))
        return found

    is_comparable = (len(old_source), len(old_result)) == (len(source), len(result))
    if not is_comparable or _differ(product(old_source), product(old_result)):
        return True
    # What follows would take the swapped axes for the old ones.
    if fixed(result) and result == old_result and any(map(_differ, source, old_source)):
        return False
    before, after = ends(old_source, source), ends(old_result, result)
    return not _differ(product(source), product(result)) and not any(
        all(_differ(a, b) for a in before[end] for b in after[end])
        for end in before.keys() & after.keys()
    )


def _keeps_the_batch(old_source: Shape, old_result: Shape, source: Shape, result: Shape) -> bool:
    return old_source[:1] != old_result[:1] or not any(map(_differ, source[:1], result[:1]))


_KEEPING = {"Reshape": _keeps_its_axes, "Resize": _keeps_the_batch}
