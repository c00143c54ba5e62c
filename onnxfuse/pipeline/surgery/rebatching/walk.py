"""Goes through the graph from the inputs on, and hands each node to its mender."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import attribute, kind, operand, subgraphs
from onnxfuse.ops import BROADCASTING
from onnxfuse.parity.edits.new_batch import NewBatch
from onnxfuse.pipeline.surgery.rebatching.editor import Editor
from onnxfuse.pipeline.surgery.rebatching.operands import OperandMender
from onnxfuse.pipeline.surgery.rebatching.sizes import SizeMender
from onnxfuse.pipeline.surgery.rebatching.tracker import Tracker
from onnxfuse.runtimes.target import Target

_RECURRENT = ("LSTM", "GRU", "RNN")


def rebatch(model: ir.Model, batch: NewBatch, *, contrary: bool) -> int:
    """Returns how many nodes it changed. The inputs keep their declared shapes.

    Where the batch could be on either of two axes, `contrary` takes the less likely one.
    """
    workspace = Workspace(model, Target())
    tracker, editor = Tracker(model.graph, workspace.facts, batch), Editor(workspace)
    sizes, operands = SizeMender(tracker, editor, contrary=contrary), OperandMender(tracker, editor)
    _Walk(tracker, sizes, operands).follow(model.graph)
    workspace.tidy(reorder=False)
    return len(editor.changed)


@dataclass(frozen=True)
class _Walk:
    tracker: Tracker
    sizes: SizeMender
    operands: OperandMender

    def follow(self, graph: ir.Graph) -> None:
        for given in list(graph):
            self._mend(node := self.sizes.as_reshape(given))
            for body in subgraphs(node):
                self.tracker.enter(body, node)
                self.follow(body)
                self.operands.mend_states(node, body)
            self.tracker.step(node)

    def _mend(self, node: ir.Node) -> None:
        op, place = kind(node), self.tracker.place(operand(node, 0))
        if op in BROADCASTING or op in ("MatMul", "Concat"):
            self.operands.mend_partners(node)
        elif place is None:
            return
        elif op == "Reshape":
            self.sizes.mend_reshape(node, place)
        elif op in ("Resize", "Expand", "Slice"):
            self.sizes.mend_sizes(node, place)
        elif op in _RECURRENT:
            states = 0 if attribute(node, "layout") else 1
            for slot, axis in ((4, 0), (5, states), (6, states)):
                self.operands.repeat(node, slot, axis, place, broadcasts=False)
        elif op in ("Gather", "GatherND", "ScatterND"):
            self.operands.mend_indices(node, place)
        elif op == "GridSample":
            self.operands.repeat(node, 1, 0, place, broadcasts=False)
