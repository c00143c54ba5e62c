"""Runs a model to learn what its inner values look like."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import Array, Fact
from onnxfuse.graph.nodes import kind, subgraphs
from onnxfuse.options import Progress
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.signature.signature import Signature
from onnxfuse.targets.finish import finished

# Builds small float32 summaries of a value.
Summary = Callable[[Builder, ir.Value], Sequence[ir.Value]]


@dataclass(frozen=True)
class Observer:
    runner: Runner
    cases: Sequence[Case]
    signature: Signature
    progress: Progress
    generates: bool = False  # Most of its runs are then steps of one token.

    @property
    def examples_per_case(self) -> float:
        return len(Examples.of(self.cases, self.signature.batch)) / len(self.cases)

    def on_at_most(self, count: float) -> Observer:
        """With about that many of its examples, evenly spread."""
        cases = min(math.ceil(count / self.examples_per_case), len(self.cases))
        spread = np.linspace(0, len(self.cases) - 1, cases).round().astype(int)
        return replace(self, cases=[self.cases[each] for each in spread])

    def real_rows(self, case: Case, count: int) -> Array:
        """Which of a value's rows are no padding. All, unless it has one for each token."""
        masks = (real.ravel() for _, real in self.signature.real_tokens(case.feed))
        fitting = [mask for mask in masks if len(mask) == count and mask.any()]
        return np.asarray(np.any(fitting, axis=0)) if fitting else np.ones(count, bool)

    def summaries(
        self, wide: Workspace, names: Collection[str], summary: Summary
    ) -> Iterator[tuple[Case, dict[str, list[Array]]]]:
        """For each case that runs, the summaries of those named values that it reaches.

        Values in a branch are seen, and those in a loop are not.
        """
        workspace, _ = wide.fork(is_only_run_here=True)
        if not (taps := _taps(workspace.graph, workspace, names, summary)):
            return
        workspace.graph.outputs[:] = dict.fromkeys(tap for own in taps.values() for tap in own)
        workspace.remove_dead(workspace.graph)  # What follows the last of them need not run.
        session = Session(self.runner, finished(workspace))
        for number, case in enumerate(() if session.load() else self.cases, 1):
            self.progress(f"Watching the layers' inputs: {number} of {len(self.cases)}")
            if not isinstance(result := session.run(case.feed), Failure):
                found = {k: [result[t.name or ""] for t in own] for k, own in taps.items()}
                yield case, {k: own for k, own in found.items() if any(map(np.size, own))}


def _taps(
    graph: ir.Graph, workspace: Workspace, names: Collection[str], summary: Summary
) -> dict[str, Sequence[ir.Value]]:
    build, values = Builder(workspace, graph), [v for node in graph for v in node.outputs]
    taps = {v.name or "": summary(build, v) for v in (*graph.inputs, *values) if v.name in names}
    for node in [node for node in graph if kind(node) == "If"]:
        for body in subgraphs(node):
            for name, own in _taps(body, workspace, names, summary).items():
                taps[name] = [_passed_out(tap, body, node, workspace) for tap in own]
    graph.extend(build.nodes)
    for tap in (tap for own in taps.values() for tap in own):
        tap.dtype = ir.DataType.FLOAT
    return taps


def _passed_out(tap: ir.Value, body: ir.Graph, node: ir.Node, workspace: Workspace) -> ir.Value:
    """As a further output of the If, for which its other branch gives an empty tensor."""
    for each in subgraphs(node):
        build = Builder(workspace, each)
        result = build.op("Identity", tap if each is body else build.const([], ir.DataType.FLOAT))
        each.extend(build.nodes)
        each.outputs.append(result)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = workspace.fresh_name("tap")
    workspace.facts[node.outputs[-1]] = Fact(ir.DataType.FLOAT)
    return node.outputs[-1]
