"""Reading nodes and walking graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

MICROSOFT = "com.microsoft"
STANDARD_DOMAINS = ("", "ai.onnx.ml")
# Ops that say what a region computes. They never reach a file.
PRIVATE = "onnxfuse.private"
# Our functions that have no counterpart in another runtime.
ONNXFUSE = "onnxfuse"

COMMUTATIVE = frozenset({"Add", "Mul", "And", "Or", "Xor", "Equal"})

_MAX_SEARCH = 48
_PREFIXES = {"": "", MICROSOFT: "ms.", PRIVATE: "private.", ONNXFUSE: "onnxfuse."}
_DOMAINS = {prefix.rstrip("."): domain for domain, prefix in _PREFIXES.items()}


def kind(node: ir.Node) -> str:
    """The op with its domain in short: `Add`, `ms.Gelu`, `private.Attention`, `other::Op`."""
    return kind_of(node.domain, node.op_type)


def kind_of(domain: str, op_type: str) -> str:
    prefix = _PREFIXES.get(domain)
    return f"{domain}::{op_type}" if prefix is None else prefix + op_type


def split_kind(op: str) -> tuple[str, str]:
    """The domain and the op type that `kind` joined."""
    if "::" in op:
        domain, _, op_type = op.rpartition("::")
        return domain, op_type
    prefix, _, op_type = op.rpartition(".")
    return _DOMAINS[prefix], op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None or found.is_ref() else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The producer of a value, if it is one of these ops and this is its first output."""
    node = None if value is None else value.producer()
    return node if node is not None and kind(node) in kinds and value is node.outputs[0] else None


def leading_to(value: ir.Value, *sources: ir.Value) -> list[ir.Node]:
    """The nodes on short paths from any of `sources` to `value`."""
    goals = set(sources)
    found: list[ir.Node] = []
    trails: dict[ir.Value, tuple[ir.Node, ...]] = {value: ()}
    queue = [value]
    for current in queue:
        node = current.producer()
        if current in goals:
            found += trails[current]
        elif node is not None and len(queue) < _MAX_SEARCH:
            for source in operands(node)[:_MAX_SEARCH]:
                if source not in trails:
                    trails[source] = (*trails[current], node)
                    queue.append(source)
    return found


def label(node: ir.Node) -> str:
    """What a user can search the model for."""
    return node.name or node.outputs[0].name or node.op_type


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for found in node.attributes.data.values():
        if found.type is ir.AttributeType.GRAPH and not found.is_ref():
            graphs.append(found.value)
        elif found.type is ir.AttributeType.GRAPHS and not found.is_ref():
            graphs += found.value
    return graphs


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node, each after the nodes of its own subgraphs."""
    for node in graph:
        for subgraph in subgraphs(node):
            yield from walk(subgraph)
        yield node


def graphs_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and all that are nested in it, outermost first."""
    yield graph
    for node in graph:
        for subgraph in subgraphs(node):
            yield from graphs_in(subgraph)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and the body of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def captured(node: ir.Node) -> list[ir.Value]:
    """The values that a node's subgraphs read from outside."""
    inner = {graph for subgraph in subgraphs(node) for graph in graphs_in(subgraph)}
    return [
        value
        for subgraph in subgraphs(node)
        for reader in walk(subgraph)
        for value in operands(reader)
        if value.graph not in inner
    ]
