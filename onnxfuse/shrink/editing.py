"""Small edits to a finished model, which has no workspace and no facts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, tensor_of
from onnxfuse.graph.nodes import attribute, graphs_in, kind, split_kind, walk

# Below this, every weight must also be a graph input.
_IR_WITH_CONSTANTS = 4


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.opset = model.opset_imports.get("", 0)
        self._counts: Counter[str] = Counter()

    @cached_property
    def _names(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in graphs_in(self.graph):
            names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                names.update([node.name], (value.name for value in node.outputs))
        return names

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._names:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._names.add(name)
        return name

    def constant(self, data: ir.TensorProtocol | Array | np.generic, hint: str) -> ir.Value:
        """A new initializer of the main graph."""
        tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        value = ir.Value(name=self.fresh_name(hint), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self,
        op: str,
        inputs: Iterable[ir.Value | None],
        outputs: int = 1,
        attributes: Iterable[ir.Attr] = (),
    ) -> ir.Node:
        """A named node that is in no graph yet."""
        domain, op_type = split_kind(op)
        name = self.fresh_name(op_type)
        node = ir.Node(domain, op_type, inputs, attributes, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.fresh_name(op_type.lower())
        return node

    def before(self, node: ir.Node) -> Cursor:
        assert node.graph is not None
        graph = node.graph
        return Cursor(self, lambda new: graph.insert_before(node, new))

    def after(self, value: ir.Value) -> Cursor:
        """Where `value` is first known."""
        graph, last = value.graph, value.producer()
        assert isinstance(graph, ir.Graph)
        if last is None:
            first = next(iter(graph), None)
            return Cursor(self, graph.append) if first is None else self.before(first)

        def insert(new: ir.Node) -> None:
            nonlocal last
            assert last is not None
            graph.insert_after(last, new)
            last = new

        return Cursor(self, insert)

    def replace_weight(self, weight: ir.Value, computed: ir.Value) -> None:
        """Let `computed` take the name and the readers of an initializer, which is dropped."""
        assert isinstance(weight.graph, ir.Graph) and weight.name
        links.redirect(weight, computed)
        del weight.graph.initializers[weight.name]
        computed.name = weight.name

    def replace_node(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """The outputs keep their names and readers, and are now made where `results` were."""
        assert node.graph is not None
        for old, new in zip(node.outputs, results, strict=False):
            links.swap_producers(old, new)
            inner = new.uses()
            for reader, index in inner:
                links.set_input(reader, index, old)
        links.detach(node)
        node.graph.remove(node)

    def drop_unused_weights(self) -> None:
        """Also drops the Transpose through which a tied weight was read."""
        for node in list(walk(self.graph)):
            tied = kind(node) == "Transpose" and tensor_of(node.inputs[0]) is not None
            if tied and node.graph is not None and not links.is_used(node.outputs[0]):
                links.detach(node)
                node.graph.remove(node)
        for name, value in list(self.graph.initializers.items()):
            if not links.is_used(value) and not value.is_graph_input():
                del self.graph.initializers[name]


class Cursor:
    """Adds nodes at one place, in order."""

    def __init__(self, editor: Editor, insert: Callable[[ir.Node], None]) -> None:
        self.editor, self._insert = editor, insert

    def node(
        self,
        op: str,
        inputs: Iterable[ir.Value | None],
        outputs: int = 1,
        attributes: Iterable[ir.Attr] = (),
    ) -> ir.Node:
        node = self.editor.node(op, inputs, outputs, attributes)
        self._insert(node)
        return node

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, 1, ir.convenience.convert_attributes(attributes)).outputs[0]

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", x, to=int(dtype))


def lazy(compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.LazyTensor:
    """A tensor that is computed each time that it is written, and never kept."""
    dims = tuple(shape)

    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(compute(), dtype.numpy(), order="C").reshape(dims))

    return ir.LazyTensor(make, dtype, ir.Shape(dims))


def dims_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def with_weights_gathered(model: ir.Model) -> ir.Model:
    """A copy in which every constant tensor is an initializer of the main graph."""
    editor = Editor(model.clone())
    editor.model.ir_version = max(model.ir_version, _IR_WITH_CONSTANTS)
    for graph in list(graphs_in(editor.graph)):
        for value in list(graph.initializers.values()) if graph is not editor.graph else ():
            if (tensor := tensor_of(value)) is not None and not value.is_graph_output():
                links.redirect(value, editor.constant(tensor, value.name or "weight"))
                del graph.initializers[value.name or ""]
        for node in list(graph):
            tensor = attribute(node, "value") if kind(node) == "Constant" else None
            if tensor is not None and not node.outputs[0].is_graph_output():
                old = node.outputs[0]
                links.redirect(old, editor.constant(tensor, old.name or "weight"))
                graph.remove(node)
    return editor.model
