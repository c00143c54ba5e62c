"""Mends the constants that were stored for each row of the old batch."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.pipeline.surgery.rebatching.editor import Editor, sizes_tensor
from onnxfuse.pipeline.surgery.rebatching.tracker import BATCH, Place, Tracker

_RANGE_SINCE = 11


class OperandMender:
    def __init__(self, tracker: Tracker, editor: Editor) -> None:
        self._tracker, self._editor = tracker, editor
        self._facts, self._old = tracker.facts, tracker.old

    def mend_partners(self, node: ir.Node) -> None:
        """A constant that was stored for each row of the old batch, such as a class token."""
        led = ((each, place) for each in operands(node) if (place := self._tracker.place(each)))
        if (found := next(led, None)) is None:
            return
        leader, place = found
        rank = self._facts.rank(leader) or 0
        axis, op = place.axis - rank, kind(node)
        if (op == "Concat" and attribute(node, "axis") in (axis, place.axis)) or (
            op == "MatMul" and axis >= -2
        ):
            return
        for slot in range(len(node.inputs)):
            self.repeat(node, slot, axis, place, broadcasts=op != "Concat")

    def mend_states(self, node: ir.Node, body: ir.Graph) -> None:
        """A constant first state, where each turn gives one for every row."""
        if kind(node) in ("Loop", "Scan"):
            first = 2 if kind(node) == "Loop" else 0
            count = len(node.inputs) - first - attribute(node, "num_scan_inputs", 0)
            for slot, result in enumerate(body.outputs[first // 2 :][:count], first):
                if place := self._tracker.place(result):
                    self.repeat(node, slot, place.axis, place, broadcasts=False)

    def repeat(
        self, node: ir.Node, slot: int, axis: int, place: Place, *, broadcasts: bool
    ) -> None:
        """Give each row what the first row had of an operand that does not follow the batch."""
        value = operand(node, slot)
        shape, outer, inner = self._facts.shape(value), place.outer, place.inner
        if value is None or shape is None or not -len(shape) <= axis < len(shape):
            return
        axis %= len(shape)
        if shape[axis] != outer * self._old * inner or (broadcasts and shape[axis] == 1):
            return
        if self._tracker.place(value) or not isinstance(outer, int) or not isinstance(inner, int):
            return
        with self._editor.changing(node) as build:
            if outer * inner > 1:
                first = np.arange(outer * self._old * inner).reshape(outer, self._old, inner)[:, :1]
                grid = build.op("Tile", build.const(first), build.dims([1, BATCH, 1]))
                indices = build.op("Reshape", grid, build.const([-1]))
                value = build.op("Gather", value, indices, axis=axis)
            elif self._old > 1:
                value = build.op("Gather", value, build.const([0]), axis=axis)
            if outer * inner == 1 and not broadcasts:
                times = build.dims([BATCH if n == axis else 1 for n in range(len(shape))])
                value = build.op("Expand" if self._facts.opset > 7 else "Tile", value, times)
            links.set_input(node, slot, value)
        self._tracker.record(value, outer)

    def mend_indices(self, node: ir.Node, place: Place) -> None:
        """Indices that count the old batch's rows, as those by which a mask is looked up."""
        facts, indices, is_plain = self._facts, operands(node)[1], kind(node) == "Gather"
        shape, rank = facts.shape(indices) or (), facts.rank(node.inputs[0]) or 1
        axis = attribute(node, "axis", 0) % rank
        if axis != place.axis or place.outer != 1 or attribute(node, "batch_dims"):
            return
        if shape[:1] != (self._old,) or self._tracker.place(indices) or facts.opset < _RANGE_SINCE:
            return
        step: list[Dim] = [place.inner]
        if not is_plain:
            if len(shape) < 2 or not isinstance(shape[-1], int):
                return
            step += [0] * (shape[-1] - 1)
        with self._editor.changing(node) as build:
            column = build.const([-1] + [1] * (len(shape) - 1))
            rows = build.op("Reshape", build.arange(0, BATCH), column)
            first = build.op("Gather", indices, build.const([0]), axis=0)
            offsets = build.op("Mul", rows, sizes_tensor(build, step))
            links.set_input(node, 1, build.op("Add", build.cast(first, ir.DataType.INT64), offsets))
