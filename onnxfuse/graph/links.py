"""Constant-time access to use-def links.

onnx-ir's public methods copy all readers of a value, or all inputs of a node, on each call, which
is quadratic on wide graphs. This is the only module that reaches past them.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir


def use_count(value: ir.Value) -> int:
    return len(value._uses)


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """Each reader once for every input that it fills. Do not edit the graph while iterating."""
    return (use.node for use in value._uses)


def is_used(value: ir.Value) -> bool:
    return bool(value._uses) or value.is_graph_output()


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs this value, if nothing else does."""
    if value.is_graph_output():
        return None
    found = readers(value)
    first = next(found, None)
    return first if all(other is first for other in found) else None


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    if not isinstance(node._inputs, list):
        node._inputs = list(node._inputs)  # type: ignore[assignment]
    old = node._inputs[index]
    node._inputs[index] = value  # type: ignore[index]
    if old is not None:
        old._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)


def redirect(old: ir.Value, new: ir.Value, sparing: Container[ir.Node] = ()) -> list[ir.Node]:
    """Make the readers of `old` read `new`, and return them."""
    uses = [use for use in old.uses() if use.node not in sparing]
    for node, index in uses:
        set_input(node, index, new)
    return [node for node, _ in uses]


def detach(node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None:
            set_input(node, index, None)


def rewire(node: ir.Node, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]) -> None:
    """Give a node other inputs, and keep only these of its outputs."""
    detach(node)
    node._inputs = [None] * len(inputs)  # type: ignore[assignment]
    for index, value in enumerate(inputs):
        set_input(node, index, value)
    node._outputs = tuple(outputs)
    for index, value in enumerate(outputs):
        value._index = index


def swap_producers(a: ir.Value, b: ir.Value) -> None:
    """Exchange two outputs between their nodes. Each keeps its name and its readers."""
    places = [(value._producer, value._index) for value in (b, a)]
    for value, (node, index) in zip((a, b), places, strict=True):
        assert node is not None and index is not None
        node._outputs = (*node._outputs[:index], value, *node._outputs[index + 1 :])
        value._producer, value._index = node, index
