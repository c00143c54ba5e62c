"""Refuses input shapes that the graph cannot follow, and names the node."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.dims import Dim, Shape, divide, product
from onnxfuse.graph.facts import fixed
from onnxfuse.graph.nodes import graphs_in, kind, label, walk
from onnxfuse.ops.inference import infer_model
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.run.failure import Failure
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions

_CLASH = re.compile(r"\[ShapeInferenceError\] Can't merge.*=(\d+) Declared=(\d+) Dimension=(\d+)")
_CLASH_IN_WORDS, _LENGTH = r"gets the sizes \1 and \2 along axis \3", 300

Sizes = list[int | str]
# A size for each of some axes, by the input's name and the axis.
Axes = Mapping[tuple[str, int], int]


def declare(model: ir.Model, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    for value in (each for each in model.graph.inputs if each.name in shapes):
        value.shape = ir.Shape(shapes[value.name or ""])


def forget_sizes(graph: ir.Graph) -> None:
    """Runtimes would hold the stored shapes against the new ones."""
    for each in graphs_in(graph):
        own = () if each is graph else each.inputs
        for value in (*own, *(value for node in each for value in node.outputs)):
            is_output = each is graph and value.is_graph_output()
            if value.shape is not None:
                keeps_names = (None if isinstance(dim, int) else dim for dim in value.shape)
                value.shape = ir.Shape(keeps_names if is_output else [None] * len(value.shape))


def require_following(
    model: ir.Model, unchanged: ir.Model, old: Axes, experimenter: Experimenter
) -> None:
    """`model` has the new shapes. `old` has the fixed sizes that they replace in `unchanged`.

    An axis that was fixed and is now dynamic must work at twice its size, or else at half.
    """
    declared = {value.name: list(value.shape or ()) for value in model.graph.inputs}
    opened = {(n, a): str(declared[n][a]) for n, a in old if not isinstance(declared[n][a], int)}
    usual = {axis: old[axis] for axis in opened}
    check = _SizeCheck(model, unchanged, old, experimenter)
    check.require([usual], "")
    for name in dict.fromkeys(opened.values()):
        own = [axis for axis in opened if opened[axis] == name]
        sizes = [size for size in (max(2 * old[own[0]], 1), old[own[0]] // 2) if size]
        check.require(
            [usual | dict.fromkeys(own, size) for size in sizes], f" at {name}={sizes[0]}"
        )


def regrouping(model: ir.Model, old: Axes, new: Axes) -> str | None:
    """A Reshape with a -1, or a Resize, takes any size, and mixes up axes without a word."""
    earlier = dict(_reshapes(_sized(model, old))) if old else {}
    for key, (source, result) in _reshapes(_sized(model, new)) if old else ():
        before = earlier.get(key)
        if before and not _KEEPING[key[0]](*before, source, result):
            return (
                f"{key[0]} '{key[1]}' was written for {_text(before[0])} → {_text(before[1])}, "
                f"and would make {_text(result)} of {_text(source)}"
            )
    return None


def in_words(failure: Failure) -> str:
    return _CLASH.sub(_CLASH_IN_WORDS, failure.text)[:_LENGTH]


def _sized(model: ir.Model, sizes: Axes) -> ir.Model:
    model = model.clone()
    for value in (each for each in model.graph.inputs if each.shape is not None):
        dims = enumerate(value.shape or ())
        value.shape = ir.Shape(sizes.get((value.name or "", axis), dim) for axis, dim in dims)
    for value in (each for each in model.graph.outputs if not each.is_graph_input()):
        value.shape = None
    for node in walk(model.graph):
        node.name = label(node)
    return model


@dataclass(frozen=True)
class _SizeCheck:
    model: ir.Model
    unchanged: ir.Model
    old: Axes
    experimenter: Experimenter

    def require(self, choices: list[Axes], where: str) -> None:
        reasons = []
        for sizes in choices:
            if (reason := regrouping(self.model, self.old, sizes) or self._refusal(sizes)) is None:
                return
            reasons.append(reason)
        raise InputError(f"--input-shape: the graph cannot follow{where}: {reasons[0]}")

    def _refusal(self, sizes: Axes) -> str | None:
        model = _sized(self.model, sizes)
        failures = self.experimenter.first_failures(model)
        # At sizes that the input model declares, a branch that fails does so there too.
        if not any(failures) or (not self.old and self.experimenter.runs(model)):
            return None
        # What did not run before either is for the parity check to report.
        earlier = replace(self.experimenter, given=()).first_failures(self.unchanged)
        new = (now for now, then in zip(failures, earlier, strict=False) if now and not then)
        return next(map(in_words, new), None)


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
