"""Changes the length of an axis as early as the position-wise work before a node allows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import FLOATS
from onnxfuse.graph.movement import LAYOUT, RESHAPES
from onnxfuse.graph.nodes import kind
from onnxfuse.ops import OPS, Trait
from onnxfuse.ops.positions import operand_axes

# The new length of some axes.
Lengths = Mapping[int, Dim]
Use = tuple[ir.Node, int]

_MAX_NODES = 64


def rebuilt(
    node: ir.Node, inputs: Sequence[ir.Value | None], lengths: Lengths, build: Builder
) -> list[ir.Value]:
    """A position-wise node on inputs that give its outputs these lengths."""
    if kind(node) not in (*RESHAPES, "Expand"):
        return list(build.copy(node, inputs).outputs)
    assert inputs[0] is not None
    shape = [lengths.get(axis, size) for axis, size in enumerate(build.shape(node.outputs[0]))]
    return [(build.expand if kind(node) == "Expand" else build.reshape)(inputs[0], shape)]


def resized_early(
    wanted: Mapping[Use, Lengths],
    resize: Callable[[ir.Value, Lengths], ir.Value],
    build: Builder,
) -> list[ir.Value]:
    """What these inputs of nodes hold, with new lengths.

    `resize` is applied before the nodes that serve nothing else. So the queries, keys and values
    of one attention cost one copy, and their Transposes still meet the kernel's.
    """
    inner, uses = _region(wanted, build, only_layout=False)
    if not any(Trait.PRODUCT in OPS[kind(node)].traits for node in inner):
        # Short of a product, it would only part the steps that a runtime joins behind one.
        inner, uses = _region(wanted, build, only_layout=True)
    made: dict[ir.Value, ir.Value] = {}

    def at(node: ir.Node, index: int) -> ir.Value:
        value = node.inputs[index]
        assert value is not None
        return made.get(value) or resize(value, uses[node, index])

    for node, lengths in reversed(inner.items()):
        inputs = [at(node, i) if (node, i) in uses else x for i, x in enumerate(node.inputs)]
        made |= zip(node.outputs, rebuilt(node, inputs, lengths, build), strict=True)
    return [at(*use) for use in wanted]


def _region(
    wanted: Mapping[Use, Lengths], build: Builder, *, only_layout: bool
) -> tuple[dict[ir.Node, Lengths], dict[Use, Lengths]]:
    """The nodes to build again, last first, and the lengths that each of their inputs needs."""
    uses, inner = dict(wanted), dict[ir.Node, Lengths]()
    pending = [reader.inputs[index] for reader, index in wanted]
    for value in pending:
        node = value.producer() if value else None
        if node is None or node in inner or len(inner) == _MAX_NODES:
            continue
        lengths = None if only_layout and kind(node) not in LAYOUT else _agreed(node, uses)
        if lengths and (passed := _passed_on(node, lengths, build)):
            inner[node] = lengths
            uses |= {(node, index): each for index, each in passed.items()}
            pending += [node.inputs[index] for index in passed]
    return inner, uses


def _agreed(node: ir.Node, uses: Mapping[Use, Lengths]) -> Lengths | None:
    """What every reader of the node wants, if they all want the same."""
    if any(x.is_graph_output() or links.use_count(x) > _MAX_NODES for x in node.outputs):
        return None
    first, *others = (uses.get(use) for value in node.outputs for use in value.uses())
    return first if all(each == first for each in others) else None


def _passed_on(node: ir.Node, lengths: Lengths, build: Builder) -> dict[int, dict[int, Dim]]:
    if node.graph is not build.graph or in_quantized_group(node):
        return {}
    passed: dict[int, dict[int, Dim]] = {}
    for axis, length in lengths.items():
        mapping, size = operand_axes(node, axis, build.facts), build.shape(node.outputs[0])[axis]
        if not mapping or any(build.shape(node.inputs[i])[mapping[i]] != size for i in mapping):
            return {}
        for index, own in mapping.items():
            passed.setdefault(index, {})[own] = length
    # New positions may hold anything, which only floats can be computed on without a failure.
    return passed if all(build.facts.dtype(node.inputs[i]) in FLOATS for i in passed) else {}
