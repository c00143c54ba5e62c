"""`--last-token`: which outputs it means, and the original as a candidate must then match it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.errors import NoScoresError
from onnxfuse.files import load_model, stage_model
from onnxfuse.verify.graphs import append_node, inline_functions
from onnxfuse.verify.outputs.survey import survey_outputs


def scores_by_position(model: ir.Model) -> list[ir.Value]:
    """The outputs that hold [batch, positions, scores], unless they have but one position."""
    return [value for value in _scores(model) if list(value.shape or ())[1] != 1]


def _scores(model: ir.Model) -> list[ir.Value]:
    inlined = model.clone() if model.functions else model
    inline_functions(inlined)
    traits = survey_outputs(inlined, [])
    return [
        value
        for value in model.graph.outputs
        if traits[value.name or ""].kind == "scores" and len(value.shape or ()) == 3
        if value.producer()
    ]


def require_scores(model: ir.Model) -> list[ir.Value]:
    if not _scores(model):
        raise NoScoresError("--last-token: no output holds logits as [batch, positions, scores]")
    return scores_by_position(model)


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
