"""mixed-fp16 as the search sees it: each node that rounds is an item."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files import load_model, stage_model
from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, label, operands, walk
from onnxfuse.shrink.editing import Cursor
from onnxfuse.shrink.mixed import rounding
from onnxfuse.shrink.mixed.audit import disagreements
from onnxfuse.shrink.mixed.convert import clamped, convert, narrow_nodes
from onnxfuse.shrink.mixed.policy import ARITHMETIC, MASK_OPERANDS, Policy, Role, element_types
from onnxfuse.shrink.mixed.unfuse import unfuse_float32_kernels
from onnxfuse.shrink.mode import Form, Item, Mode, Selection
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.switches import Switchboard


class MixedHalf(Mode):
    unit = "node"
    why_nothing = "the model has no float32 product or convolution within float16's range"

    def __init__(self, model: ir.Model, observer: Observer | None, *, force_rounding: bool) -> None:
        model = model.clone()
        unfuse_float32_kernels(model)
        super().__init__(model)
        self._force_rounding = force_rounding
        facts = element_types(model)
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        names = {v.name for v in values if v.name and facts.dtype(v) == ir.DataType.FLOAT}
        seen = observer.largest(model, names, _peak) if observer else {}
        self._policy = policy = Policy(model, facts, {name: float(x) for name, x in seen.items()})
        self.excluded = {label(n): "float32: outside float16's range" for n in policy.overflowing}

        narrow = narrow_nodes(policy, ())
        sizes = {node: _weight_bytes(node) for node in narrow if policy.roles[node] is Role.NARROW}
        # A node without weights is worth as much as a usual one, since a wide one costs two Casts.
        usual = statistics.median([size for size in sizes.values() if size] or [1])
        self.items = [
            Item(label(node), (Form("float16", max(sizes.get(node, 0), usual)),), (node,))
            for node in (narrow if sizes else ())
            if node in sizes or kind(node) in ARITHMETIC
        ]

    def _narrow(self, selection: Selection) -> list[ir.Node]:
        return narrow_nodes(self._policy, {i.readers[0] for i in self.items if i not in selection})

    def build(self, selection: Selection) -> ir.Model:
        return convert(self.model, self._policy, self._narrow(selection))

    def wire(self, board: Switchboard) -> None:
        rounder = rounding.Rounder(board.editor)
        for item in self.items:
            node = item.readers[0]

            def round_around(copy: ir.Node, node: ir.Node = node) -> None:
                at = board.editor.before(copy)
                for index, _ in self._policy.operands(node):
                    x = copy.inputs[index]
                    assert x is not None
                    x = clamped(x, at) if index == MASK_OPERANDS.get(kind(node)) else x
                    if (tensor := tensor_of(x)) is not None:
                        x = rounding.rounded_weight(tensor, at)
                    else:
                        x = rounder.rounded(x, at)
                    links.set_input(copy, index, x)
                results = [copy.outputs[v.index() or 0] for v in self._policy.results(node)]
                for value in results:
                    rounder.round_result(value, ir.DataType.FLOAT)

            board.switch(board.copies[node], item, round_around)

    @contextmanager
    def as_measured(self, path: Path) -> Iterator[Path]:
        if not self._force_rounding:
            yield path
            return
        model = load_model(path).model
        rounding.force_rounding(model)
        with stage_model(model, None) as staged:
            yield staged.path

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        before, after = (
            sum(kind(n) == "Cast" for n in walk(m.graph)) for m in (self.model, result)
        )
        count = len(self._narrow(selection))
        notes = [f"{count} nodes compute in float16, with {after - before} new Casts."]
        if self._force_rounding:
            notes.append(
                "This model is for a GPU. On the CPU it is slower, and its error there is taken "
                "with each float16 result rounded by force."
            )
        found = disagreements(result)
        return notes + [
            f"Node '{name}' disagrees with the policy: {how}." for name, how in found.items()
        ]


def _peak(at: Cursor, x: ir.Value) -> ir.Value:
    return at.op("ReduceMax", at.op("Abs", x), keepdims=0)


def _weight_bytes(node: ir.Node) -> int:
    return sum(
        tensor.nbytes for value in operands(node) if (tensor := tensor_of(value)) is not None
    )
