"""mixed-fp16 as the search sees it: each node that rounds is an item."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import load_model, stage_model
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, label, operands, walk
from onnxfuse.ops import MASK_INPUTS
from onnxfuse.ops.definition import Results
from onnxfuse.shrink import keeping
from onnxfuse.shrink.float16 import rounding
from onnxfuse.shrink.float16.audit import disagreements
from onnxfuse.shrink.float16.convert import clamped, convert, narrow_nodes
from onnxfuse.shrink.float16.policy import ARITHMETIC, Policy, Role
from onnxfuse.shrink.items import Copies, Form, Item, Selection
from onnxfuse.shrink.mode import Mode
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.targets import expand

_FLOAT32_ONLY = ("ms.FusedConv", "ms.FusedGemm", "onnxfuse.ConvHardSwish")


class MixedHalf(Mode):
    unit = "node"
    why_nothing = "the model has no float32 product or convolution within float16's range"

    def __init__(self, wide: Workspace, observer: Observer | None) -> None:
        # onnxruntime fuses again at load those that stay float32.
        driver.run(wide, [expand.expanding(*_FLOAT32_ONLY)])
        wide.target = replace(wide.target, widening=True)
        super().__init__(wide)
        model, facts = wide.model, wide.facts
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        names = {v.name for v in values if v.name and facts.dtype(v) == ir.DataType.FLOAT}
        peaks: dict[str, float] = {}
        for _case, seen in observer.summaries(wide, names, _peak) if observer else ():
            peaks = {name: float(np.fmax(x, peaks.get(name, x))) for name, (x,) in seen.items()}
        self._policy = policy = Policy(model, facts, peaks)
        self.excluded = {label(n): "float32: outside float16's range" for n in policy.overflowing}
        kept = filter(keeping.is_kept, walk(model.graph))
        self.excluded |= {label(node): f"float32: {keeping.REASON}" for node in kept}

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

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        convert(self._policy, self._narrow(selection), workspace, copies)

    def wire(self, board: Switchboard) -> None:
        for item in self.items:
            board.switch(item.readers[0], item, partial(self._rounded_around, item.readers[0]))

    def _rounded_around(self, node: ir.Node, copy: ir.Node, build: Builder) -> Results:
        inputs = list(copy.inputs)
        for index, _ in self._policy.operands(node):
            x = copy.inputs[index]
            assert x is not None
            x = clamped(x, build) if index == MASK_INPUTS.get(kind(node)) else x
            inputs[index] = rounding.rounded(x, build)
        return [
            rounding.rounded(new, build) if self._policy.is_float32(old) else new
            for old, new in zip(node.outputs, build.copy(copy, inputs).outputs, strict=True)
        ]

    @contextmanager
    def as_measured(self, path: Path) -> Iterator[Path]:
        model = load_model(path).model
        rounding.force_rounding(model)
        with stage_model(model, None) as staged:
            yield staged.path

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        before, after = (
            sum(kind(n) == "Cast" for n in walk(m.graph)) for m in (self.model, result)
        )
        count = len(self._narrow(selection))
        notes = [
            f"{count} nodes compute in float16, with {after - before} new Casts.",
            "This model is for a GPU. On the CPU it is slower, and its error there is taken "
            "with each float16 result rounded by force.",
        ]
        found = disagreements(result, self.wide.target)
        return notes + [
            f"Node '{name}' disagrees with the policy: {how}." for name, how in found.items()
        ]


def _peak(build: Builder, x: ir.Value) -> list[ir.Value]:
    return [build.op("ReduceMax", build.op("Abs", x), keepdims=0)]


def _weight_bytes(node: ir.Node) -> int:
    return sum(
        tensor.nbytes for value in operands(node) if (tensor := tensor_of(value)) is not None
    )
