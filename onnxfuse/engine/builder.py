"""Builds the nodes of one replacement. Nothing reaches the graph until it is committed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.workspace import SHARED_BYTES, Workspace
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Array, fixed, lazy
from onnxfuse.graph.nodes import kind, split_kind
from onnxfuse.ops.inference import infer
from onnxfuse.ops.spelling import DeclinedError, Speller


class Builder(Speller):
    """It reuses equal nodes, and declines to build what the target cannot run."""

    def __init__(self, workspace: Workspace, graph: ir.Graph) -> None:
        self.workspace = workspace
        self.graph = graph
        self.facts = workspace.facts
        self.target = workspace.target
        self.nodes: list[ir.Node] = []
        self.claimed: dict[ir.Node, None] = {}
        self.evidence: list[ir.Node] = []
        self.copied: list[ir.Node] = []
        # Why the replacement cannot be compared with the old nodes alone, if it cannot.
        self.incomparable: str | None = None
        # Pairs of values to compare instead, if it changes elements that nothing reads.
        self.observed: dict[ir.Value, ir.Value] = {}
        # The numbers to try an input with in that comparison, where random ones would show nothing.
        self.samples: dict[ir.Value, tuple[float, ...]] = {}
        # A subgraph whose nodes move out into this graph on commit.
        self.inlined: ir.Graph | None = None
        self._inner: list[Builder] = []

    def claim(self, *nodes: ir.Node) -> None:
        """The replacement takes these nodes' place, so nothing else may need them."""
        self.claimed.update(dict.fromkeys(nodes))

    def rely_on(self, *nodes: ir.Node) -> None:
        """These nodes stay, but the replacement is right only for what they compute."""
        self.evidence += nodes

    def can_use_opset(self, opset: int, cause: str) -> bool:
        target = self.target
        is_known = self.workspace.is_ceiling_settled or self.facts.opset >= opset
        if is_known and target.ceiling < opset:
            held = f"{target.ceiling_cause} holds it at {target.ceiling}"
            raise DeclinedError(f"{cause} needs opset {opset}, and {held}")
        return is_known

    def abandon(self) -> None:
        while self._inner:
            self._inner.pop().abandon()
        for node in self.nodes:
            self.workspace.discard(node)
        self.nodes, self.claimed, self.evidence, self.copied = [], {}, [], []

    def node(
        self,
        op: str,
        inputs: Iterable[ir.Value | None],
        attributes: Iterable[ir.Attr] = (),
        outputs: int = 1,
    ) -> ir.Node:
        known = len(self.nodes)
        node = self._make(op, inputs, attributes, outputs)
        if len(self.nodes) > known and (reason := self.target.refusal(node, self.facts)):
            raise DeclinedError(reason)
        return node

    def _make(
        self,
        op: str,
        inputs: Iterable[ir.Value | None],
        attributes: Iterable[ir.Attr],
        outputs: int,
    ) -> ir.Node:
        domain, op_type = split_kind(op)
        values = list(inputs)
        while values and values[-1] is None:
            values.pop()
        node = ir.Node(domain, op_type, values, attributes, num_outputs=outputs)
        twin = self.workspace.twin(node, self.graph)
        if twin is not node:
            self.workspace.discard(node)
            self.workspace.ensure_facts(twin)
            self.rely_on(twin)
            return twin
        stem = op_type.partition("#")[0]  # A user's chain is numbered while it is private.
        node.name = self.workspace.fresh_name(stem)
        for value in node.outputs:
            value.name = self.workspace.fresh_name(stem.lower())
        infer(node, self.facts)
        self.nodes.append(node)
        return node

    def copy(self, node: ir.Node, inputs: Iterable[ir.Value | None], **changes: Any) -> ir.Node:
        """The same op on other inputs. An attribute that is changed to None is dropped.

        It runs wherever the node did, so the target is not asked.
        """
        kept = [found for name, found in node.attributes.items() if name not in changes]
        attributes = [*kept, *ir.convenience.convert_attributes(changes)]
        copy = self._make(kind(node), inputs, attributes, len(node.outputs))
        if copy.graph is None:
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                new.name = old.name and new.name
            copy.name, copy.doc_string = node.name or copy.name, node.doc_string
            copy.overload = node.overload
            copy.metadata_props.update(node.metadata_props)
            self.copied.append(node)
            origins = self.workspace.journal.origins
            origins.update({copy: origins[node]} if node in origins else {})
        return copy

    def subgraph(
        self, fill: Callable[[Builder], Iterable[ir.Value]], inputs: Sequence[ir.Value] = ()
    ) -> ir.Graph:
        """A branch or a loop's body, whose outputs are what `fill` builds in it."""
        graph = ir.Graph(inputs, [], nodes=[], name=self.workspace.fresh_name("branch"))
        self._inner.append(inner := Builder(self.workspace, graph))
        graph.outputs.extend(fill(inner))
        graph.extend(inner.nodes)
        return graph

    def const(self, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        if dtype is None:
            raise DeclinedError("the element type is not known")
        return self.workspace.small_constant(np.array(value).astype(dtype.numpy()), dtype)

    def weight(
        self, compute: Callable[[], Array], like: ir.Value, shape: Sequence[int] | None = None
    ) -> ir.Value:
        """A constant in place of `like`. A large one is computed only when it is written."""
        dtype, dims = self.facts.dtype(like), fixed(self.shape(like)) if shape is None else shape
        assert dtype is not None and dims is not None
        tensor = lazy(compute, dtype, dims)
        small = tensor.nbytes <= SHARED_BYTES
        return self.workspace.derived_constant(ir.Tensor(tensor.numpy()) if small else tensor, like)

    def stored(self, data: ir.TensorProtocol | Array, name: str) -> ir.Value:
        """A constant with a name that starts as given."""
        tensor = ir.Tensor(data) if isinstance(data, np.ndarray) else data
        return self.workspace.constant(tensor, name)

    def dims(self, dims: Sequence[Dim], *near: ir.Value) -> ir.Value:
        """Every layer asks for the sizes of the inputs again, so they are kept."""
        key, sizes = (self.graph, tuple(dims)), self.workspace.sizes
        producer = sizes[key].producer() if key in sizes else None
        if producer and producer.graph is self.graph and self.workspace.is_alive(producer):
            return sizes[key]
        read = super().dims(dims, *near)
        if all(map(self.can_read, dims)):
            sizes[key] = read
        return read
