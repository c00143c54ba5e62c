"""Works out at run time whether attention goes row by row, and which tokens each row has.

Whatever a row alone could not give exactly, such as a row that is all padding, goes to the call on
the whole batch. So do short rows, whose calls are too small to share between threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.dims import Shape
from onnxfuse.rules.skip.tokens import visible_keys
from onnxfuse.targets.attention import needs_own_masks
from onnxfuse.targets.attention_rows import BOOL, FLOAT, INT64, Rows, collected, either, sequence_of

# A row's attention takes about this many nanoseconds: for each number of a token, for each score,
# and for each number that a score is summed from.
_PER_NUMBER, _PER_SCORE, _PER_TERM = 5.5, 0.5, 0.026
# From here on, a call is worth its overhead on several threads too.
_WORTH_A_CALL = 80_000
# However narrow they are, rows of this length go alone. The check has a longer probe.
_LONG_ENOUGH = 128
# Each turn copies the list of the results so far.
_MOST_ROWS = 4096
# A mask that must be cut for each row pays only where at most this share of the scores is left.
_SHARE_LEFT = 0.8


@dataclass(frozen=True)
class Layout:
    """All that the plan depends on, so that layers which agree in it share one."""

    mask: ir.Value  # [batch or 1, heads or 1, length or 1, length]
    hiding: float
    kept: ir.Value  # the queries that are wanted, as rising positions in [batch × length]
    indices: tuple[ir.Value, ...]  # of the queries, the keys and the values
    tokens: Shape
    heads: int
    width: int

    @property
    def shortest(self) -> int:
        """The padded length from which rows are faster alone."""
        per_pair = _PER_SCORE * self.heads + _PER_TERM * self.width
        costs = {n: n * (_PER_NUMBER * self.width + n * per_pair) for n in range(1, _LONG_ENOUGH)}
        return next((n for n, cost in costs.items() if cost >= _WORTH_A_CALL), _LONG_ENOUGH)


def plan_rows(layout: Layout, build: Builder) -> Rows:
    return _Planner(layout, build).rows(build)


class _Planner:
    """What the branches read is built outside them, where the model has most of it already."""

    def __init__(self, layout: Layout, build: Builder) -> None:
        self.layout, (batch, length), near = layout, layout.tokens, layout.indices
        self.grid = build.dims(layout.tokens, *near)
        self.batch, self.length = build.size(batch, *near), build.size(length, *near)
        # The keys and the values are mostly looked up alike.
        self.keyed = list(dict.fromkeys(layout.indices[1:]))
        # Which numbers a mask holds is tested at run time, if it has only one for each key.
        is_by_key = build.shape(layout.mask)[1:3] == (1, 1)
        self.visible = None if is_by_key else visible_keys(layout.mask, layout.hiding, build)
        whole = batch, layout.heads if needs_own_masks(build.target) else 1, length, length
        is_stretched = build.facts.symbols.may_stretch(build.shape(layout.mask), whole)
        self.whole = build.dims(whole, *near) if is_stretched else None

    def rows(self, build: Builder) -> Rows:
        layout, is_biased = self.layout, self.visible is not None
        is_short = build.op("Less", self.length, build.const(layout.shortest))
        limit = build.op("Where", is_short, build.const(0), build.const(_MOST_ROWS + 1))
        is_filled = build.cast(build.op("Mul", self.batch, self.length), BOOL)
        fits = build.op("And", build.op("Less", self.batch, limit), is_filled)
        types = [INT64] * (1 + len(self.keyed)) + [FLOAT] * is_biased

        def no_rows(inner: Builder) -> list[ir.Value]:
            # Each output needs a node of its own.
            empty = (inner.op("Identity", inner.op("SequenceEmpty", dtype=int(t))) for t in types)
            # Older kernels die on an empty batch, and a Loop of no turns calls none.
            results = [inner.op("Not", is_filled), *map(sequence_of, empty, types)]
            return results + (self._stretched(inner) if self.whole else [])

        is_by_row, queries, *rest = either(fits, self._cut, no_rows, build)
        whole = rest.pop() if self.whole else layout.mask
        indices = queries, *(rest[self.keyed.index(each)] for each in layout.indices[1:])
        return Rows(is_by_row, indices, rest[-1] if is_biased else None, whole, layout.kept)

    def _cut(self, build: Builder) -> list[ir.Value]:
        """Whether to go by row, the sequences, and the whole mask. The batch is not empty here."""
        layout, grid = self.layout, self.grid
        zeros = _flat(build.op("Expand", build.const(0), grid), build)
        ones = build.op("Expand", build.const(1), build.op("Shape", layout.kept))
        wanted = build.op("ScatterElements", zeros, layout.kept, ones)
        counts = _counts(build.op("Reshape", wanted, grid), build)
        if self.visible is None:
            numbers = build.op("Expand", build.squeeze(layout.mask, 1, 2), grid)
            keys = build.op("Equal", numbers, build.like(0, numbers))
            hidden = build.op("Less", numbers, build.like(layout.hiding, numbers))
            is_fit = _all(build.op("Or", keys, hidden), build)
        else:
            # One span of keys, since a Slice cuts the last axis of a mask faster than a Gather.
            seen = build.op("Expand", self.visible, grid)
            begun, unfinished = (
                build.cast(build.op("CumSum", seen, build.const(1), reverse=each), BOOL)
                for each in (0, 1)
            )
            keys = build.op("And", begun, unfinished)
            is_fit = self._saves_enough(build.op("Mul", counts, _counts(keys, build)), build)
        lengths = _counts(keys, build)
        is_by_row = build.op("And", is_fit, _all(build.op("Mul", counts, lengths), build))

        queries = build.op("Gather", _flat(layout.indices[0], build), layout.kept, axis=0)
        sequences = [_pieces(queries, counts, build)]
        for index in self.keyed:
            chosen = build.op("Compress", _flat(index, build), _flat(keys, build), axis=0)
            sequences.append(_pieces(chosen, lengths, build))
        if self.visible is not None:
            starts = _counts(build.op("Not", begun), build)
            span = starts, build.op("Add", starts, lengths)
            sequences.append(self._row_masks(span, counts, is_by_row, build))
        if self.whole is None:
            return [is_by_row, *sequences]
        # The whole mask is large, and rows do without it.
        whole = either(is_by_row, lambda b: [b.slice(layout.mask, 3, 0, 0)], self._stretched, build)
        return [is_by_row, *sequences, *whole]

    def _stretched(self, build: Builder) -> list[ir.Value]:
        return [build.op("Expand", self.layout.mask, self.whole)]

    def _saves_enough(self, scores: ir.Value, build: Builder) -> ir.Value:
        sizes = build.op("Gather", build.cast(self.grid, FLOAT), build.const([0, 1, 1]), axis=0)
        whole = build.reduce("ReduceProd", sizes, 0, keep=False)
        left = build.reduce("ReduceSum", build.cast(scores, FLOAT), 0, keep=False)
        return build.op("Less", left, build.op("Mul", whole, build.const(_SHARE_LEFT, FLOAT)))

    def _row_masks(
        self, span: Sequence[ir.Value], counts: ir.Value, is_by_row: ir.Value, build: Builder
    ) -> ir.Value:
        """Each row's part of the mask: its kept queries, and its span of keys."""
        layout, (batch, length) = self.layout, self.layout.tokens
        mask = build.expand(layout.mask, (batch, 1, length, length), *layout.indices)
        positions = _pieces(build.op("Mod", layout.kept, self.length), counts, build)
        numbers = build.op("Range", build.const(0), self.batch, build.const(1))
        rows = numbers, build.op("Add", numbers, build.const(1))
        corners = [
            build.op("Concat", build.unsqueeze(row, 1), build.unsqueeze(key, 1), axis=1)
            for row, key in zip(rows, span, strict=True)
        ]

        def part(row: ir.Value, inner: Builder) -> ir.Value:
            bounds = (inner.op("Gather", each, row, axis=0) for each in corners)
            own = inner.op("Slice", mask, *bounds, inner.const([0, 3]))
            queries = _flat(inner.op("SequenceAt", positions, row), inner)
            own = inner.op("Gather", own, queries, axis=2)
            return inner.expand(own, (layout.heads, 1, 1)) if needs_own_masks(inner.target) else own

        count = build.op("Mul", self.batch, build.cast(is_by_row, INT64))
        return collected(count, build.op("SequenceEmpty", dtype=int(FLOAT)), part, build)


def _flat(x: ir.Value, build: Builder) -> ir.Value:
    return build.op("Reshape", x, build.const([-1]))


def _counts(flags: ir.Value, build: Builder) -> ir.Value:
    return build.reduce("ReduceSum", build.cast(flags, INT64), 1, keep=False)


def _all(x: ir.Value, build: Builder) -> ir.Value:
    """Whether no element is 0. None is negative."""
    return build.cast(build.op("ReduceMin", build.cast(x, FLOAT), keepdims=0), BOOL)


def _pieces(x: ir.Value, counts: ir.Value, build: Builder) -> ir.Value:
    return sequence_of(build.op("SplitToSequence", x, counts, axis=0), INT64)
