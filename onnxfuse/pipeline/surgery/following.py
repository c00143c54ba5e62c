"""Refuses input shapes that the graph cannot follow, and names the node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.files import stage_model
from onnxfuse.graph.dims import Dim, Shape, divide, product
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.ops.inference import infer_model
from onnxfuse.options import Options
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions
from onnxfuse.verify import Failure, first_failure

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
        """A Reshape with a -1 takes any size, and would then mix up the axes without a word."""
        for key, (source, result) in _reshapes(self._sized(sizes)) if self._old else ():
            before = self._old_reshapes.get(key)
            if before and not _keeps_its_axes(*before, source, result):
                return (
                    f"Reshape '{key[0]}' was written for {_text(before[0])} → {_text(before[1])}, "
                    f"and would make {_text(result)} of {_text(source)}"
                )
        return None

    def _refusal(self, sizes: Axes) -> str | None:
        failure = self._failure(self._sized(sizes))
        # A model that does not run as it was is for the parity check to report.
        return failure.message if failure and not self._failure(self._unchanged) else None

    def _failure(self, model: ir.Model) -> Failure | None:
        with stage_model(model, None) as staged:
            return first_failure(staged.path, self._options, self._home)


def _text(shape: Shape) -> str:
    return f"[{', '.join('?' if '#' in str(dim) else str(dim) for dim in shape)}]"


def _reshapes(model: ir.Model) -> Iterator[tuple[tuple[str, str | None], tuple[Shape, Shape]]]:
    inline_functions(model)
    facts = Workspace(model, Target()).facts
    infer_model(model.graph, facts)
    for node in (each for each in model.graph if kind(each) == "Reshape"):
        source, result = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])
        if source is not None and result is not None:
            yield (label(node), node.outputs[0].name), (source, result)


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

    if (len(old_source), len(old_result)) != (len(source), len(result)):
        return True
    before, after = ends(old_source, source), ends(old_result, result)
    return not _differ(product(source), product(result)) and not any(
        all(_differ(a, b) for a in before[end] for b in after[end])
        for end in before.keys() & after.keys()
    )
