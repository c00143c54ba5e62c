"""Lowers attention over packed tokens to an If: a Loop over the rows, or one call on the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph import links
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands, subgraphs
from onnxfuse.ops import unhandled_part
from onnxfuse.targets.attention import MULTI_HEAD

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


@dataclass(frozen=True)
class Tokens:
    """The queries, the keys or the values, with their heads merged."""

    table: ir.Value  # [tokens, width]
    index: ir.Value  # [batch, length], the row of the table at each position
    # [batch, length, width], where the model computes that anyway.
    whole: ir.Value | None = None

    def in_batch(self, build: Builder) -> ir.Value:
        return self.whole or build.op("Gather", self.table, self.index, axis=0)


@dataclass(frozen=True)
class Rows:
    """What all layers under one mask share. Each sequence has an element for each row."""

    is_by_row: ir.Value
    # Into the tables of the queries, the keys and the values.
    indices: tuple[ir.Value, ...]
    # None where the mask only hides keys.
    masks: ir.Value | None
    # Unless it goes by row: the mask as the kernel takes it, and the queries that are wanted.
    batch_mask: ir.Value
    kept: ir.Value


def sequence_of(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Facts are about tensors, so a sequence that leaves a subgraph is declared by hand."""
    value.type = ir.SequenceType(ir.TensorType(dtype))
    return value


def either(
    condition: ir.Value,
    then: Callable[[Builder], Sequence[ir.Value]],
    otherwise: Callable[[Builder], Sequence[ir.Value]],
    build: Builder,
) -> Sequence[ir.Value]:
    graphs = {"then_branch": build.subgraph(then), "else_branch": build.subgraph(otherwise)}
    attributes = ir.convenience.convert_attributes(graphs)
    return build.node("If", [condition], attributes, len(graphs["then_branch"].outputs)).outputs


def collected(
    count: ir.Value, start: ir.Value, make: Callable[[ir.Value, Builder], ir.Value], build: Builder
) -> ir.Value:
    """The sequence `start`, followed by the floats that `make` builds for each row's number."""
    names = map(build.workspace.fresh_name, ("row", "going", "rows"))
    row, going = (ir.val(next(names), dtype, []) for dtype in (INT64, BOOL))
    earlier = sequence_of(ir.val(next(names)), FLOAT)
    build.facts[row], build.facts[going] = Fact(INT64, ()), Fact(BOOL)

    def turn(inner: Builder) -> list[ir.Value]:
        longer = inner.op("SequenceInsert", earlier, make(row, inner))
        return [inner.op("Identity", going), sequence_of(longer, FLOAT)]

    body = build.subgraph(turn, [row, going, earlier])
    return sequence_of(build.op("Loop", count, None, start, body=body), FLOAT)


def attend(qkv: Sequence[Tokens], rows: Rows, heads: int, scale: float, build: Builder) -> ir.Value:
    """[kept queries, width]. Without a mask, the kernel takes its tiled path."""
    width = build.shape(qkv[2].table)[1]
    assert isinstance(width, int)

    def kernel(inputs: Sequence[ir.Value], mask: ir.Value | None, inner: Builder) -> ir.Value:
        return inner.op(MULTI_HEAD, *inputs, None, None, mask, num_heads=heads, scale=scale)

    def one_row(row: ir.Value, inner: Builder) -> ir.Value:
        def own(sequence: ir.Value, shape: list[int]) -> ir.Value:
            # The Reshape copies nothing, and tells the rank to whatever reads the file.
            return inner.op("Reshape", inner.op("SequenceAt", sequence, row), inner.const(shape))

        inputs = [
            inner.op("Gather", each.table, own(index, [1, -1]), axis=0)
            for each, index in zip(qkv, rows.indices, strict=True)
        ]
        return kernel(inputs, rows.masks and own(rows.masks, [0] * 4), inner)

    def by_row(inner: Builder) -> list[ir.Value]:
        # An empty batch has no rows, and there must be something to join.
        nothing = inner.op("SequenceConstruct", inner.const(np.zeros((1, 0, width)), FLOAT))
        results = collected(inner.op("SequenceLength", rows.indices[0]), nothing, one_row, inner)
        return [inner.op("ConcatFromSequence", results, axis=1)]

    def at_once(inner: Builder) -> list[ir.Value]:
        result = kernel([each.in_batch(inner) for each in qkv], rows.batch_mask, inner)
        tokens = inner.op("Reshape", result, inner.const([1, -1, width]))
        return [inner.op("Gather", tokens, rows.kept, axis=1)]

    (result,) = either(rows.is_by_row, by_row, at_once, build)
    return build.op("Reshape", result, build.const([-1, width]))


def is_plain_kernel(node: ir.Node, facts: Facts) -> bool:
    """Whether each channel of its result is only an average of that channel of its values."""
    has_more = any(operand(node, index) for index in (3, 6, 7)) or len(node.outputs) > 1
    return not (has_more or unhandled_part(node)) and facts.rank(operand(node, 2)) == 3


def value_table(last: ir.Node, facts: Facts) -> ir.Value | None:
    """For the last node that `attend` builds, the table of values, if nothing else reads that."""
    choice = made_by(last.inputs[0], "If") if kind(last) == "Reshape" else None
    if choice is None or len(choice.outputs) > 1 or links.use_count(choice.outputs[0]) > 1:
        return None
    lookups = [_lookup_behind(each.outputs[0], facts) for each in subgraphs(choice)]
    table = lookups[0].inputs[0] if lookups[0] else None
    if table is None or {*links.readers(table)} != {*lookups} or facts.rank(table) != 2:
        return None
    is_whole = (facts.shape(table) or ())[1:] == (facts.shape(last.outputs[0]) or ())[1:]
    return table if is_whole else None


def _lookup_behind(value: ir.Value, facts: Facts) -> ir.Node | None:
    """The Gather of the values whose averages make up the result of a branch, token by token."""

    def only_from(x: ir.Value | None, op: str, axis: int | None = None) -> ir.Node | None:
        node = made_by(x, op)
        is_private = x is not None and links.use_count(x) + x.is_graph_output() == 1
        return node if node and is_private and axis in (None, attribute(node, "axis", 0)) else None

    result: ir.Value | None = None
    if joined := only_from(value, "ConcatFromSequence", 1):
        loop = only_from(joined.inputs[0], "Loop")
        start = loop and made_by(operand(loop, 2), "SequenceConstruct")
        if loop and start and all(0 in (facts.shape(each) or ()) for each in start.inputs):
            (body,) = subgraphs(loop)
            added = only_from(body.outputs[1], "SequenceInsert")
            is_list = added and [*links.readers(body.inputs[2])] == [added]
            result = operands(added)[1] if added and is_list else None
    elif (packed := only_from(value, "Gather", 1)) and (
        tokens := only_from(packed.inputs[0], "Reshape")
    ):
        widths = {(facts.shape(x) or ())[2:] for x in (tokens.inputs[0], tokens.outputs[0])}
        result = tokens.inputs[0] if len(widths) == 1 else None
    kernel = only_from(result, MULTI_HEAD)
    return (
        only_from(kernel.inputs[2], "Gather", 0)
        if kernel and is_plain_kernel(kernel, facts)
        else None
    )
