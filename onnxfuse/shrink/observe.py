"""Runs a model to learn how large its inner values get."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import stage_model
from onnxfuse.graph.facts import Array
from onnxfuse.targets.finish import finished
from onnxfuse.verify import Case, Failure, Runner

# Builds a small float32 summary of a value.
Summary = Callable[[Builder, ir.Value], ir.Value]


def feed_for(model: ir.Model, case: Case) -> dict[str, Any]:
    """The original may have inputs that the optimized model no longer reads."""
    names = {value.name for value in model.graph.inputs}
    return {name: value for name, value in case.feed.items() if name in names}


@dataclass(frozen=True)
class Observer:
    runner: Runner
    cases: Sequence[Case]

    def largest(
        self, wide: Workspace, names: Collection[str], summary: Summary
    ) -> dict[str, Array]:
        """For each named value of the main graph, the maximum of its summary over the cases."""
        workspace, _ = wide.fork()
        graph = workspace.graph
        build, values = Builder(workspace, graph), [v for node in graph for v in node.outputs]
        taps = {v.name: summary(build, v) for v in (*graph.inputs, *values) if v.name in names}
        if not taps:
            return {}
        for tap in taps.values():
            tap.dtype = ir.DataType.FLOAT
        graph.extend(build.nodes)
        graph.outputs.extend(tap for tap in taps.values() if not tap.is_graph_output())
        model = finished(workspace)
        with stage_model(model, None) as staged:
            results = self.runner.run(staged.path, [feed_for(model, case) for case in self.cases])
        ran = [result for result in results if not isinstance(result, Failure)]
        return {
            name or "": np.fmax.reduce([result[tap.name or ""] for result in ran])
            for name, tap in taps.items()
            if ran
        }
