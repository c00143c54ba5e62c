"""A model under optimization, with the indexes that keep each rewrite cheap."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir

from onnxfuse.engine.journal import Journal
from onnxfuse.engine.regions import Recorder
from onnxfuse.files import reads_names
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, Facts, constant_tensor, tensor_of
from onnxfuse.graph.nodes import COMMUTATIVE, PRIVATE, graphs_in, kind, operands, subgraphs, walk
from onnxfuse.graph.schemas import first_opset
from onnxfuse.ops import OPS, RANDOM, REDUCTIONS
from onnxfuse.ops.inference import declare_inputs, enter, forget, infer, infer_model
from onnxfuse.runtimes.features import Feature
from onnxfuse.runtimes.target import Target

# Equal constants up to this size are one value, so that equal nodes are seen to be equal.
SHARED_BYTES = 512


class Workspace:
    def __init__(self, model: ir.Model, target: Target, disabled: Collection[str] = ()) -> None:
        self.model = model
        self.graph = model.graph
        self.target = target
        self.disabled = frozenset(disabled)
        self.facts = Facts(model.opset_imports.get("", target.ceiling))
        self.first_opset = self.facts.opset
        self.is_ceiling_settled = False
        self.journal = Journal()
        self.recorder: Recorder | None = None
        # For bisecting: how many optional rewrites to apply.
        self.budget: int | None = None
        # The rule and the node of each rewrite that failed a check.
        self.left_out: Container[tuple[str, str]] = ()
        # While the opset changes, the one that the old nodes are spelled in.
        self.respelling_from: int | None = None
        # The private ops that stand for the user's chains, each with the function it will call.
        self.chains: dict[str, ir.Function] = {}
        # The tensors that hold sizes of the inputs, which every layer asks for again.
        self.sizes: dict[Hashable, ir.Value] = {}
        self.owners: dict[ir.Graph, ir.Node] = {}
        self._dead: dict[ir.Node, None] = {}
        self._twins: dict[Hashable, ir.Node] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._counts: Counter[str] = Counter()
        self._names: set[str | None] = set()
        self._adopt()

    def fork(self, *, is_only_run_here: bool = False) -> tuple[Workspace, dict[ir.Node, ir.Node]]:
        """A workspace on a copy of the model, and the copy of each node."""
        model = self.model.clone()
        copies = dict(zip(walk(self.graph), walk(model.graph), strict=True))
        fork = Workspace(model, self.target.only_here() if is_only_run_here else self.target)
        fork.chains, fork.facts.custom_ops = self.chains, self.facts.custom_ops
        infer_model(model.graph, fork.facts)
        return fork, copies

    def _adopt(self) -> None:
        """Give each value a name of its own, and gather the constants in the main graph."""
        graphs = list(graphs_in(self.graph))
        values = [
            value
            for graph in graphs
            for value in dict.fromkeys(
                [
                    *graph.inputs,
                    *graph.initializers.values(),
                    *(v for n in graph for v in n.outputs),
                ]
            )
        ]
        self._names = {value.name for value in values} | {n.name for g in graphs for n in g}
        holders = {value.name: value for value in (*self.graph.outputs, *self.graph.inputs)}
        self.owners = {body: node for g in graphs for node in g for body in subgraphs(node)}
        named = {
            value
            for body, node in self.owners.items()
            if reads_names(node)
            for value in (*body.inputs, *body.outputs)
        }
        holders = {value.name: value for value in named} | holders
        for value in (each for each in values if each not in named):
            if value.name and holders.setdefault(value.name, value) is not value:
                value.name = self.fresh_name(value.name)
        for graph in graphs:
            for index, value in enumerate(graph.outputs if graph is not self.graph else ()):
                if value.is_initializer():
                    graph.append(ir.node("Identity", [value]))
                    graph.outputs[index] = result = graph[-1].outputs[0]
                    result.name, result.type = self.fresh_name("result"), value.type
            for value in list(graph.initializers.values()):
                if tensor_of(value) is not None:
                    self._share(value, movable=graph is not self.graph)
            for node in graph:
                if (tensor := constant_tensor(node)) is not None:
                    node.outputs[0].const_value = tensor
                    self._share(node.outputs[0], movable=True)
        self.remove_dead(node for graph in graphs for node in graph if kind(node) == "Constant")
        self.tidy(reorder=False)
        declare_inputs(self.graph, self.facts)
        # Inside such a subgraph an input's name means another value, so no size is read from it.
        hidden = {value.name for value in named}
        sources = self.facts.sources.items()
        self.facts.sources = {dim: at for dim, at in sources if at[0].name not in hidden}

    def _share(self, value: ir.Value, *, movable: bool) -> None:
        tensor = value.const_value
        assert tensor is not None
        if value.is_graph_output():
            return
        key = _content(tensor)
        if movable:
            # A copy of the model shares the tensor, which would be renamed with its value.
            name, value.const_value = value.name or "", None
            value.name = self.fresh_name("moved")
            links.redirect(value, self.constant(tensor, name, exact_name=True))
        elif key is not None and self._constants.setdefault(key, value) is not value:
            links.redirect(value, self._constants[key])

    def fresh_name(self, hint: str) -> str:
        while True:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
            if name not in self._names:
                self._names.add(name)
                return name

    def constant(
        self, tensor: ir.TensorProtocol, name: str, *, exact_name: bool = False
    ) -> ir.Value:
        key = _content(tensor)
        value = self._constants.get(key)
        if value is None:
            value = ir.Value(name=name if exact_name else self.fresh_name(name), const_value=tensor)
            if key is not None:
                self._constants[key] = value
        if not value.is_initializer():
            self.graph.register_initializer(value)
        return value

    def derived_constant(self, tensor: ir.TensorProtocol, source: ir.Value) -> ir.Value:
        """A constant that is named after the one that it was computed from."""
        return self.constant(tensor, re.sub(r"/folded_\d+$", "", source.name or "") + "/folded")

    def small_constant(self, array: Array, dtype: ir.DataType) -> ir.Value:
        known = self._constants.get((dtype, array.shape, array.tobytes()))
        if known is not None and known.is_initializer():
            return known
        return self.constant(ir.Tensor(array, dtype), "const")

    @contextmanager
    def respelling(self, opset: int) -> Iterator[None]:
        """Nodes that are built in this block are of the new opset, and equal no old node."""
        self.respelling_from, self._twins = self.facts.opset, {}
        self.model.opset_imports[""] = self.facts.opset = opset
        yield
        self.respelling_from = None
        self.tidy(reorder=True)

    def ensure_facts(self, node: ir.Node) -> None:
        if node.outputs and node.outputs[0] in self.facts:
            return
        self._enter(node.graph)
        infer(node, self.facts)

    def _enter(self, graph: Any) -> None:
        """Outermost first, since a body's inputs may come from those of the body around it."""
        if (owner := self.owners.get(graph)) is not None:
            self._enter(owner.graph)
            enter(graph, owner, self.facts)

    def forget(self) -> None:
        """Infer all facts anew, which says more once constants are folded."""
        forget(self.graph, self.facts)
        self.sizes.clear()

    def refresh(self) -> bool:
        """Infer all facts anew, and tell whether other sizes are known or equal than before."""
        before = self._sizes_up_to_names()
        self.forget()
        infer_model(self.graph, self.facts)
        return self._sizes_up_to_names() != before

    def _sizes_up_to_names(self) -> list[list[int] | None]:
        numbers: dict[object, int] = {}
        shapes = (self.facts.shape(value) for node in walk(self.graph) for value in node.outputs)
        return [
            None
            if shape is None
            else [d if isinstance(d, int) else ~numbers.setdefault(d, len(numbers)) for d in shape]
            for shape in shapes
        ]

    def is_alive(self, node: ir.Node) -> bool:
        return node.graph is not None and node not in self._dead

    def is_understood(self, node: ir.Node) -> bool:
        """Whether the op is known to do nothing but compute its outputs."""
        if node.domain == "":
            return first_opset(node.op_type, 1) is not None
        return node.domain in (PRIVATE, "ai.onnx.ml") or kind(node) in OPS

    def twin(self, node: ir.Node, graph: ir.Graph) -> ir.Node:
        """A node of `graph` that is sure to compute the same; `node` itself if it is the first."""
        key = self._identity(node, graph)
        if key is None:
            return node
        found = self._twins.get(key)
        # An entry goes stale when its node dies or gets other inputs.
        if (
            found is None
            or found in self._dead
            or self._identity(found, found.graph or graph) != key
        ):
            found = self._twins[key] = node
        is_output = any(value.is_graph_output() for value in (*found.outputs, *node.outputs))
        return node if is_output and not self.target.allows(Feature.READ_OUTPUTS) else found

    def _identity(self, node: ir.Node, graph: object) -> Hashable:
        op = kind(node)
        if op in RANDOM or op in ("Constant", "Identity") or not self.is_understood(node):
            return None
        present = tuple(value.name != "" for value in node.outputs)
        if op in REDUCTIONS and (axes := self.facts.reduced_axes(node)) is not None:
            keep = node.attributes.get_int("keepdims", 1)
            return graph, op, node.inputs[0], axes, keep
        settings = []
        for name, found in sorted(node.attributes.items()):
            value = _content(found.value) if found.type is ir.AttributeType.TENSOR else found.value
            if value is None or found.type in _INCOMPARABLE:
                return None
            settings.append((name, repr(value)))
        inputs = frozenset(node.inputs) if op in COMMUTATIVE else tuple(node.inputs)
        return graph, op, node.overload, inputs, tuple(settings), present

    def remove_dead(
        self,
        nodes: Iterable[ir.Node],
        on_removal: Callable[[ir.Node], None] = lambda _node: None,
        even_opaque: Container[ir.Node] = (),
    ) -> list[ir.Node]:
        """Remove those of `nodes` that nothing reads, and then all that only they read."""
        pending, removed = list(nodes), []
        while pending:
            node = pending.pop()
            if node in self._dead or any(map(links.is_used, node.outputs)):
                continue
            if not (node in even_opaque or self.is_understood(node)):
                continue
            on_removal(node)
            removed.append(node)
            for each in (*(n for body in subgraphs(node) for n in walk(body)), node):
                pending += filter(None, (value.producer() for value in operands(each)))
                self.discard(each)
        return removed

    def discard(self, node: ir.Node) -> None:
        links.detach(node)
        self._dead[node] = None

    def tidy(self, *, reorder: bool) -> None:
        """Take dead nodes and unused weights out of their graphs, which is cheap only in bulk."""
        by_graph: dict[Any, list[ir.Node]] = {}
        for node in self._dead:
            by_graph.setdefault(node.graph, []).append(node)
        for graph, nodes in by_graph.items():
            if graph is not None:
                graph.remove(nodes)
        self._twins = {key: node for key, node in self._twins.items() if node not in self._dead}
        self._dead.clear()
        for graph in graphs_in(self.graph) if self.owners else [self.graph]:
            for name, value in list(graph.initializers.items()):
                if not links.is_used(value) and not value.is_graph_input():
                    del graph.initializers[name]
        if reorder:
            self.graph.sort()


_INCOMPARABLE: Sequence[ir.AttributeType] = (
    ir.AttributeType.GRAPH,
    ir.AttributeType.GRAPHS,
    ir.AttributeType.TENSORS,
    ir.AttributeType.TYPE_PROTO,
    ir.AttributeType.TYPE_PROTOS,
)


def _content(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > SHARED_BYTES:
        return None
    return tensor.dtype, tensor.shape.numpy(), bytes(tensor.tobytes())
