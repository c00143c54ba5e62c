"""`--last-token`: which outputs it means, and the original as a candidate must then match it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import NoScoresError
from onnxfuse.files import load_model
from onnxfuse.graph.dataflow import append_node, inline_functions
from onnxfuse.graph.interface import Interface, matching, read_interface
from onnxfuse.options import RunOptions
from onnxfuse.parity.positions import declared_axis, find_moves, position_axis
from onnxfuse.parity.variants.variant import Variant
from onnxfuse.run.values import Outputs
from onnxfuse.signature.cache import is_named_as_cache
from onnxfuse.signature.outputs import survey_outputs
from onnxfuse.signature.roles import find_role


def scores_by_position(model: ir.Model) -> list[ir.Value]:
    """The outputs that are declared like logits of several positions."""
    shapes = {value: list(value.shape or ()) for value in _scores(model)}
    return [v for v, shape in shapes.items() if shape[declared_axis(shape) != 0] != 1]


def _scores(model: ir.Model) -> list[ir.Value]:
    """Many outputs end in a product. Logits are named so, or are as wide as a vocabulary."""
    inlined = model.clone() if model.functions else model
    inline_functions(inlined)
    ports, traits = read_interface(model).inputs, survey_outputs(inlined, [])
    fed = (value for value in inlined.graph.inputs if value.name in ports)
    vocabularies = {find_role(value, ports[value.name or ""]).limit for value in fed} - {None}

    def are_logits(name: str, shape: list[int | ir.SymbolicDim]) -> bool:
        if len(shape) != 3 or is_named_as_cache(name):
            return False
        is_wide = traits[name].may_be_scores and isinstance(shape[2], int)
        return "logit" in name.lower() or (is_wide and shape[2] in vocabularies)

    outputs = (value for value in model.graph.outputs if value.producer())
    return [v for v in outputs if are_logits(v.name or "", list(v.shape or ()))]


def position_axes(
    path: Path, options: RunOptions, home: Path | None, kept: Sequence[str] = ()
) -> dict[str, int]:
    """For each output that holds logits of several positions, the axis of those."""
    model = load_model(path).model
    scores = [v for v in _scores(model) if not kept or any(matching(k, [v.name]) for k in kept)]
    if not scores:
        raise NoScoresError(
            "--last-token: no output holds logits that are declared with three axes, for the "
            "batch, the positions and the scores"
        )
    shapes = {value.name or "": list(value.shape or ()) for value in scores}
    shapes = {name: shape for name, shape in shapes.items() if shape[:2] != [1, 1]}
    options.progress("Finding the axis of the positions")
    moves = find_moves(model, path, options, home) if shapes else {}
    axes = {name: position_axis(name, shape, moves.get(name)) for name, shape in shapes.items()}
    return {name: axis for name, axis in axes.items() if shapes[name][axis] != 1}


@contextmanager
def at_last_token(path: Path, axes: Mapping[str, int]) -> Iterator[Path]:
    variant = Variant("Keeping the last position", partial(_gather_last, axes=axes))
    with variant.staged_original(path) as staged:
        yield staged or path


def _gather_last(model: ir.Model, axes: Mapping[str, int]) -> bool:
    """A Gather picks the position after all the work, where the rewrite slices before it."""
    graph = model.graph
    for whole in [value for value in graph.outputs if value.name in axes]:
        name, sizes = whole.name or "", list(whole.shape or ())
        axis, whole.name = axes[name], f"{name}.every_position"
        # Gather takes no negative index before opset 11.
        shape = append_node(graph, f"{name}.shape", "Shape", whole)
        length = append_node(graph, f"{name}.length", "Gather", shape, np.array([axis]))
        index = append_node(graph, f"{name}.index", "Sub", length, np.array([1]))
        last = append_node(graph, name, "Gather", whole, index, axis=axis)
        sizes[axis] = 1
        last.type, last.shape = whole.type, ir.Shape(sizes)
        graph.outputs[graph.outputs.index(whole)] = last
    return True


def keep_last_token(expected: Iterable[Outputs], cut: Interface) -> None:
    """The source framework gave every position."""
    for outputs in expected:
        for name in outputs.keys() & cut.outputs.keys():
            declared = cut.outputs[name].shape or ()
            for axis in (0, 1) if np.ndim(outputs[name]) == len(declared) == 3 else ():
                if declared[axis] == 1:
                    outputs[name] = outputs[name].take([-1], axis)
