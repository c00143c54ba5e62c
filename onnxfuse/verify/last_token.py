"""`--last-token`: which outputs it means, and the original as a candidate must then match it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import NoScoresError
from onnxfuse.files import load_model, stage_model
from onnxfuse.verify.generation import is_named_as_cache
from onnxfuse.verify.graphs import append_node, inline_functions
from onnxfuse.verify.inputs.roles import find_role
from onnxfuse.verify.interface import Interface, read_interface
from onnxfuse.verify.outputs.survey import survey_outputs
from onnxfuse.verify.runner import Outputs


def scores_by_position(model: ir.Model) -> list[ir.Value]:
    """The outputs that hold [batch, positions, scores], unless they have but one position."""
    return _not_yet_cut(_scores(model))


def _not_yet_cut(scores: Iterable[ir.Value]) -> list[ir.Value]:
    return [value for value in scores if list(value.shape or ())[1] != 1]


def _scores(model: ir.Model) -> list[ir.Value]:
    """Many outputs end in a product. Logits are named so, or are as wide as a vocabulary."""
    inlined = model.clone() if model.functions else model
    inline_functions(inlined)
    ports, traits = read_interface(model).inputs, survey_outputs(inlined, [])
    fed = (value for value in inlined.graph.inputs if value.name in ports)
    vocabularies = {find_role(value, ports[value.name or ""]).limit for value in fed} - {None}

    def are_logits(name: str, shape: list[int | ir.SymbolicDim]) -> bool:
        if len(shape) != 3 or "batch" in str(shape[1]).lower() or is_named_as_cache(name):
            return False
        is_wide = traits[name].kind == "scores" and isinstance(shape[2], int)
        return "logit" in name.lower() or (is_wide and shape[2] in vocabularies)

    outputs = (value for value in model.graph.outputs if value.producer())
    return [v for v in outputs if are_logits(v.name or "", list(v.shape or ()))]


def require_scores(model: ir.Model) -> list[ir.Value]:
    if not (scores := _scores(model)):
        raise NoScoresError(
            "--last-token: no output holds logits that are declared as [batch, positions, scores]"
        )
    return _not_yet_cut(scores)


@contextmanager
def at_last_token(path: Path) -> Iterator[Path]:
    """A Gather picks the position after all the work, where the rewrite slices before it."""
    model = load_model(path).model
    graph = model.graph
    for whole in require_scores(model):
        name, (batch, _, width) = whole.name or "", list(whole.shape or ())
        whole.name = f"{name}.every_position"
        # Gather takes no negative index before opset 11.
        shape = append_node(graph, f"{name}.shape", "Shape", whole)
        length = append_node(graph, f"{name}.length", "Gather", shape, np.array([1]))
        index = append_node(graph, f"{name}.index", "Sub", length, np.array([1]))
        last = append_node(graph, name, "Gather", whole, index, axis=1)
        last.type, last.shape = whole.type, ir.Shape([batch, 1, width])
        graph.outputs[graph.outputs.index(whole)] = last
    with stage_model(model, None) as staged:
        yield staged.path


def keep_last_token(expected: Iterable[Outputs], cut: Interface) -> None:
    """The source framework gave every position."""
    for outputs in expected:
        for name in outputs.keys() & cut.outputs.keys():
            if np.ndim(outputs[name]) == 3 and (cut.outputs[name].shape or ())[1:2] == (1,):
                outputs[name] = outputs[name][:, -1:]
