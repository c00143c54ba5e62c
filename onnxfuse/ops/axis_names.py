"""What follows from two input axes having one name. No runtime checks that their lengths agree."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, names_in
from onnxfuse.graph.facts import FLOATS, Facts, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, kind, walk
from onnxfuse.ops import MASK_INPUTS

_TAKING_SIZES = frozenset({"Reshape", "Expand", "Slice", "ConstantOfShape", "Range", "Split"})
_ON_PROBABILITIES = LAYOUT | {"Cast", "Where", "Dropout", "Identity", "Mul"}


def attention_blocks(graph: ir.Graph) -> int:
    def weighs(node: ir.Node, depth: int) -> bool:
        return any(
            kind(reader) in ("MatMul", "Einsum")
            or (depth and kind(reader) in _ON_PROBABILITIES and weighs(reader, depth - 1))
            for reader in node.outputs[0].consumers()
        )

    return sum(
        kind(n) in MASK_INPUTS or (kind(n) == "Softmax" and weighs(n, 3)) for n in walk(graph)
    )


def is_token_ids(value: ir.Value, depth: int = 2) -> bool:
    """Whether the value picks rows of a table."""
    return any(
        (slot == 1 and tensor_of(node.inputs[0]) is not None)
        if node.op_type in ("Gather", "GatherBlockQuantized")
        else slot == 0
        and depth > 0
        and kind(node) in LAYOUT | {"Cast"}
        and is_token_ids(node.outputs[0], depth - 1)
        for node, slot in value.uses()
    )


def forced_equal(graph: ir.Graph, facts: Facts) -> Iterator[tuple[Dim, Dim]]:
    """Sizes that a node which always runs refuses unless they are equal.

    Concat is not such a node: onnxruntime takes an empty operand in any shape.
    """
    for node in graph:
        shapes = [facts.shape(value) or () for value in node.inputs]
        if kind(node) == "MatMul" and all(shapes):
            yield shapes[0][-1], shapes[1][-2:][0]
        elif kind(node) == "Gemm" and len(shapes[0]) == len(shapes[1]) == 2:
            rows, columns = (bool(attribute(node, name)) for name in ("transA", "transB"))
            yield shapes[0][not rows], shapes[1][columns]


def counts_with_stretched_size(graph: ir.Graph, facts: Facts) -> bool:
    """Whether the length of two namesakes, once broadcast, is used as a number and not a shape."""
    for value in (value for node in walk(graph) for value in node.outputs):
        names = {name for dim in facts.dims(value) or () for name in names_in(dim)}
        if any(map(facts.symbols.joins_namesakes, names)) and (
            value.is_graph_output()
            or any(
                kind(reader) not in _TAKING_SIZES and facts.dims(reader.outputs[0]) is None
                for reader in value.consumers()
            )
        ):
            return True
    return False


def assume_leaders(graph: ir.Graph, facts: Facts) -> None:
    """Of the axes of one name, take that of the main input as never stretched by the others."""

    def is_state(value: ir.Value) -> bool:
        return (
            facts.dtype(value) in FLOATS
            and 1 not in (facts.shape(value) or ())[1:2]
            and (facts.rank(value) or 0) > 2
        )

    leaders: dict[str, str] = {}
    for value in sorted(graph.inputs, key=lambda v: (not is_token_ids(v), not is_state(v))):
        for name in (str(dim) for dim in facts.shape(value) or () if not isinstance(dim, int)):
            leader = leaders.setdefault(facts.symbols.declared.get(name, name), name)
            if leader != name:
                facts.symbols.leaders[name] = leader
            if is_state(value):
                facts.symbols.of_states.add(name)
