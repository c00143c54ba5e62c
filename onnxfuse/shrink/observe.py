"""Runs a model to learn how large its inner values get."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.files import stage_model
from onnxfuse.graph.facts import Array
from onnxfuse.shrink.editing import Cursor, Editor
from onnxfuse.verify import Case, Failure, Runner

# Builds a small float32 summary of a value.
Summary = Callable[[Cursor, ir.Value], ir.Value]


def feed_for(model: ir.Model, case: Case) -> dict[str, Any]:
    """The original may have inputs that the optimized model no longer reads."""
    names = {value.name for value in model.graph.inputs}
    return {name: value for name, value in case.feed.items() if name in names}


@dataclass(frozen=True)
class Observer:
    runner: Runner
    cases: Sequence[Case]

    def largest(
        self, model: ir.Model, names: Collection[str], summary: Summary
    ) -> dict[str, Array]:
        """For each named value of the main graph, the maximum of its summary over the cases."""
        editor = Editor(model.clone())
        graph = editor.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        taps = {v.name: summary(editor.after(v), v) for v in values if v.name in names}
        if not taps:
            return {}
        for tap in taps.values():
            tap.dtype = ir.DataType.FLOAT
        graph.outputs.extend(taps.values())
        with stage_model(editor.model, None) as staged:
            results = self.runner.run(staged.path, [feed_for(model, case) for case in self.cases])
        ran = [result for result in results if not isinstance(result, Failure)]
        return {
            name or "": np.fmax.reduce([result[tap.name or ""] for result in ran])
            for name, tap in taps.items()
            if ran
        }
