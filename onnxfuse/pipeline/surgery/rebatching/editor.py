"""Gives a node other operands. The results change their shapes, so no commit could pass it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim


class Editor:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.changed: set[ir.Node] = set()

    @contextmanager
    def changing(self, node: ir.Node) -> Iterator[Builder]:
        """What is built goes before the node."""
        graph = node.graph
        assert isinstance(graph, ir.Graph)
        yield (build := Builder(self._workspace, graph))
        graph.insert_before(node, build.nodes)
        self.changed.add(node)

    def set_sizes(self, node: ir.Node, slot: int, old: list[Dim], new: dict[int, Dim]) -> None:
        """The node gets sizes of its own, since others may read the old ones."""
        if all(old[index] == dim for index, dim in new.items()):
            return
        given = node.inputs[slot]
        with self.changing(node) as build:
            parts = [
                new.get(index, dim)
                if index in new or isinstance(dim, int)
                else build.op("Gather", given, build.const([index]), axis=0)
                for index, dim in enumerate(old)
            ]
            dtype = build.facts.dtype(given) or ir.DataType.INT64
            links.set_input(node, slot, build.cast(sizes_tensor(build, parts), dtype))

    def replace_by_reshape(self, node: ir.Node, sizes: list[int]) -> ir.Node:
        """The Reshape is no node of the builder's, which would share one that is mended later."""
        with self.changing(node) as build:
            reshape = ir.node("Reshape", [node.inputs[0], build.const(sizes)], name=node.name)
            build.nodes.append(reshape)
        links.swap_producers(node.outputs[0], reshape.outputs[0])
        links.detach(node)
        build.graph.remove(node)
        self.changed ^= {node, reshape}
        return reshape


def sizes_tensor(build: Builder, parts: Sequence[Dim | ir.Value]) -> ir.Value:
    """A size that cannot be read from the inputs is left to the Reshape."""
    if all(isinstance(part, int) for part in parts):
        return build.const(parts)
    pieces = (
        part if isinstance(part, ir.Value) else build.dims([part if build.can_read(part) else -1])
        for part in parts
    )
    return build.op("Concat", *pieces, axis=0)
