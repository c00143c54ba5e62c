"""Lowers attention over packed tokens to an If: a Loop over the rows, or one call on the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.facts import Fact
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
