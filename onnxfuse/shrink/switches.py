"""A model that holds every item both wide and narrow, with an input that picks the form.

One session can then measure any choice of items, where a file for each would cost a load.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.nodes import attribute, kind, operands, subgraphs, walk
from onnxfuse.shrink.editing import Cursor, Editor
from onnxfuse.shrink.mode import Item

Maker = Callable[[Cursor], ir.Value]


class Switchboard:
    def __init__(self, model: ir.Model, items: Sequence[Item]) -> None:
        self.editor = editor = Editor(model.clone())
        self.copies = dict(zip(walk(model.graph), walk(editor.graph), strict=True))
        self.input_name = editor.fresh_name("narrowed")
        flags = ir.val(self.input_name, ir.DataType.BOOL, [len(items)])
        editor.graph.inputs.append(flags)
        at = editor.after(flags)
        self._flags = {
            item: at.op("Gather", flags, editor.constant(np.int64(index), "item"))
            for index, item in enumerate(items)
        }
        for node in self.copies.values():
            _mute_randomness(node, editor)

    def switch(self, node: ir.Node, item: Item, narrow: Callable[[ir.Node], None]) -> None:
        """Put a node of the copy into both branches of an If, and let `narrow` rewrite one."""
        narrowed, wide = self._branch(node), self._branch(node)
        narrow(narrowed[0])
        branches = [ir.AttrGraph("then_branch", narrowed), ir.AttrGraph("else_branch", wide)]
        choice = self.editor.before(node).node(
            "If", [self._flags[item]], len(wide.outputs), branches
        )
        for old, new in zip([v for v in node.outputs if v.name], choice.outputs, strict=True):
            links.swap_producers(old, new)
        assert node.graph is not None
        links.detach(node)
        node.graph.remove(node)

    def switch_weights(
        self, makers: Mapping[ir.Value, tuple[Item, Maker]], skipped: Container[ir.Node] = ()
    ) -> None:
        """A node is switched for its largest weight, which is then never copied at run time."""
        for node in self.copies.values():
            if node in skipped:
                continue
            weights = [value for value in dict.fromkeys(operands(node)) if value in makers]
            weights.sort(key=lambda value: makers[value][0].forms[-1].gain)
            for weight in weights:
                reader = node
                if weight is not weights[-1] or subgraphs(node):
                    reader = self.editor.before(node).node("Identity", [weight])
                    _replace_operand(node, weight, reader.outputs[0])
                self._switch_operand(reader, weight, *makers[weight])

    def _switch_operand(self, node: ir.Node, weight: ir.Value, item: Item, make: Maker) -> None:
        self.switch(
            node, item, lambda copy: _replace_operand(copy, weight, make(self.editor.before(copy)))
        )

    def _branch(self, node: ir.Node) -> ir.Graph:
        copy = self.editor.node(
            kind(node), node.inputs, len(node.outputs), node.attributes.values()
        )
        copy.overload = node.overload
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name and new.name
        outputs = [value for value in copy.outputs if value.name]
        return ir.Graph([], outputs, nodes=[copy], name=self.editor.fresh_name("branch"))


def _replace_operand(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    for index, value in enumerate(node.inputs):
        if value is old:
            links.set_input(node, index, new)


def _mute_randomness(node: ir.Node, editor: Editor) -> None:
    """Two runs must differ by their switches alone, so each draw gives a fixed number."""
    if kind(node) in ("RandomNormal", "RandomNormalLike"):
        # A scale of 0 would abort onnxruntime.
        drawn = node.outputs[0]
        nothing = editor.after(drawn).node("Sub", [None, None])
        spare = nothing.outputs[0]
        links.swap_producers(drawn, spare)
        for index in (0, 1):
            links.set_input(nothing, index, spare)
    elif kind(node) in ("RandomUniform", "RandomUniformLike"):
        middle = (attribute(node, "low", 0.0) + attribute(node, "high", 1.0)) / 2
        node.attributes.update({name: ir.AttrFloat32(name, middle) for name in ("low", "high")})
