"""Rewrites the steps between the product and the Softmax as one scale and one added mask."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.structure import (
    anything,
    constant,
    either,
    exactly,
    first_match,
    matches,
    result_of,
)
from onnxfuse.graph import links
from onnxfuse.graph.bounds import ABSORBING, ANYTHING, Interval, bounds, bounds_given
from onnxfuse.graph.dims import Shape, padded
from onnxfuse.graph.facts import Facts, array_of, scalar_of
from onnxfuse.graph.movement import LAYOUT, RESHAPES
from onnxfuse.graph.nodes import attribute, kind, label, leading_to, made_by, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.rules.attention.missing_values import MissingValues
from onnxfuse.rules.attention.trace import ScoreStep, is_by_row_or_key, is_switch

# A score this far below the best of its row gets no weight. Real scores cannot make up the
# distance: float32 holds numbers of this size only to the nearest 16, and a Softmax of them
# would be rounding noise.
HIDING = -(2.0**27)
FLOAT16_HIDING = -6e4
_WEAKEST_FILL = -1000

_OTHER, _FACTOR = anything(), constant()
_SCALED = result_of("Mul Div", _OTHER, _FACTOR)


def without_factor(value: ir.Value, build: Builder, depth: int = 0) -> tuple[ir.Value, float]:
    """A query or key without the constant factor that it was given, and that factor."""
    node = value.producer()
    if (
        node is None
        or links.only_reader(value) is None
        or depth > 6
        or node.graph is not build.graph
    ):
        return value, 1.0
    inputs, op = operands(node), kind(node)
    if op in LAYOUT:
        inner, factor = without_factor(inputs[0], build, depth + 1)
        return (value if factor == 1 else build.copy(node, [inner, *inputs[1:]]).outputs[0]), factor
    for found in matches(_SCALED, value):
        number, kept = scalar_of(found[_FACTOR]), found[_OTHER]
        if number and 0 < number < math.inf and build.facts.rank(kept) == build.facts.rank(value):
            inner, factor = without_factor(kept, build, depth + 1)
            return inner, factor * (number if op == "Mul" else 1 / number)
    return value, 1.0


class Scores:
    """`scale · query · keyᵀ + mask`, kept equal to the scores while each step is applied."""

    def __init__(
        self, product: ir.Node, dtype: ir.DataType, missing: MissingValues, build: Builder
    ) -> None:
        self.build, self.dtype, self._missing = build, dtype, missing
        (query, a), (key, b) = (without_factor(value, build) for value in operands(product))
        self.query, self.key = build.cast(query, dtype), build.swap(build.cast(key, dtype))
        self.scale, self._has_cache = a * b, _is_cached(key)
        self.mask: ir.Value | None = None
        # Ones and zeros that the product is still to be multiplied by, where the fill is weak.
        self.weak_keep: ir.Value | None = None
        # How much further the scores may be scaled down before a fill stops hiding them.
        self._slack = math.inf
        # The highest fill that real scores show through, and the last condition that brought one.
        self._highest_fill: float | None = None
        self._keep: ir.Value | None = None
        self._is_narrow = False
        self._fills: list[ir.Value] = []
        # The lowest number of each added term, as scaled so far.
        self._added: list[float] = []

    def apply(self, step: ScoreStep) -> None:
        op = kind(step.node).replace("Sum", "Add")
        if op in RESHAPES:
            before, after = map(self.build.shape, (step.node.inputs[0], step.node.outputs[0]))
            self.regroup(before, after, *operands(step.node)[1:])
        elif op == "Mul" and self._is_switch(step.other):
            self._switch(step)
        elif op in ("Mul", "Div"):
            self._rescale(op, step.other)
        elif op == "Where":
            self._fill(step)
        elif op == "Max":
            self._floor(step)
        elif op == "Sub" and self._is_row_maximum(step):
            self.build.claim(*filter(None, [step.other.producer()]))
        elif op != "Cast":
            term = self.build.cast(step.other, self.dtype)
            if step.other not in self._fills:
                low, high = bounds(step.other, self.build.facts)
                unknown = (low, high) == ANYTHING
                self._added.append(math.nan if unknown else low if op == "Add" else -high)
            if self.mask is not None:
                self.mask = self.build.op(op, self.mask, term)
            else:
                self.mask = term if op == "Add" else self.build.op("Neg", term)

    def regroup(self, before: Shape, after: Shape, *near: ir.Value) -> None:
        """Follow a Reshape that changes only the leading axes of the scores."""
        self.query, self.key = (
            regrouped(value, before, after, self.build, *near) for value in (self.query, self.key)
        )
        self.mask, self._keep, self.weak_keep = (
            x and _regrouped_mask(x, before, after, self.build, *near)
            for x in (self.mask, self._keep, self.weak_keep)
        )

    def _rescale(self, op: str, factor: ir.Value) -> None:
        number, build = scalar_of(factor), self.build
        factor = build.cast(factor, self.dtype)
        if number is not None and 0 < number < math.inf:
            number = number if op == "Mul" else 1 / number
            self.scale, self._slack = self.scale * number, self._slack * number
            self._highest_fill = self._highest_fill and self._highest_fill * number
            self._added = [low * number for low in self._added]
            if self._slack < 1:
                raise DeclinedError(
                    "its fill is scaled down so far that real scores can fall below it"
                )
        elif self._slack < math.inf:
            raise DeclinedError("its masked scores are scaled by a factor that may not be positive")
        else:
            if build.shape(factor)[-1:] in ((), (1,)):
                self.query = build.op(op, self.query, factor)
            else:
                self.key = build.op(op, self.key, build.swap(build.with_rank(factor, 2)))
            self._added = [math.nan for _ in self._added]
        if self.mask is not None:
            self.mask = build.op(op, self.mask, factor)

    def _is_switch(self, factor: ir.Value) -> bool:
        """A factor that can go into the queries or the keys does so, unless a fill came before."""
        facts = self.build.facts
        is_filled = self._slack < math.inf and scalar_of(factor) is None
        return not is_by_row_or_key(factor, facts) or (is_filled and is_switch(factor, facts))

    def _switch(self, step: ScoreStep) -> None:
        """keep·scores + (1 − keep)·fill is how some exporters write Where."""
        build, keep, added = self.build, step.other, links.only_reader(step.node.outputs[0])
        scores = exactly(step.node.outputs[0])
        filled = either(result_of("Add Sub Sum", scores, _OTHER), result_of("Sum", _OTHER, scores))
        found = first_match(filled, added.outputs[0] if added else None)
        if found is None or (fill := found[_OTHER]) is step.node.outputs[0]:
            raise DeclinedError(f"'{label(step.node)}' zeroes scores, and adds no fill")
        cast = made_by(keep, "Cast")
        condition = operands(cast)[0] if cast else keep
        build.rely_on(*filter(None, [keep.producer()]), *leading_to(fill, condition))
        if self.mask is not None:
            self.mask = build.op("Mul", self.mask, build.cast(keep, self.dtype))
        low, high = _where_hidden(fill, condition, build.facts)
        highest = -low if added and kind(added) == "Sub" else high
        self._fills.append(fill)
        # On a cache, looking at every key's length would cost more than the kernel gains.
        is_pattern = self.weak_keep is None and not self._has_cache
        is_pattern &= not is_by_row_or_key(keep, build.facts)
        if HIDING < highest <= _WEAKEST_FILL and is_pattern:
            self.weak_keep = build.with_rank(keep, 2)
        else:
            self._drop_scores(condition, highest, step)

    def _is_row_maximum(self, step: ScoreStep) -> bool:
        """Subtracting each row's maximum changes nothing, where the Softmax comes next."""
        maximum = made_by(step.other, "ReduceMax")
        reader = links.only_reader(step.node.outputs[0])
        return (
            maximum is not None
            and maximum.inputs[0] is step.node.inputs[0]
            and self.build.facts.reduced_axes(maximum) == (-1,)
            and bool(attribute(maximum, "keepdims", 1))
            and reader is not None
            and kind(reader) == "Softmax"
        )

    def _floor(self, step: ScoreStep) -> None:
        """Max(scores, lowest number) only lifts −inf, which only the mask can hold."""
        floor = scalar_of(step.other)
        if floor is None or floor > ABSORBING:
            raise DeclinedError(f"'{label(step.node)}' clamps its scores")
        if self.mask is not None:
            self.mask = self.build.op("Max", self.mask, self.build.const(floor, self.dtype))

    def _fill(self, step: ScoreStep) -> None:
        """Where(keep, scores, fill) replaces a score, while a mask can only be added to it."""
        build, condition = self.build, operands(step.node)[0]
        highest = bounds(step.other, build.facts)[1]
        self._fills.append(step.other)
        branches = [build.cast(step.other, self.dtype)] * 2
        branches[step.entry - 1] = self.mask or build.const(0, self.dtype)
        self.mask = build.op("Where", condition, *branches)
        keep = condition if step.entry == 1 else build.op("Not", condition)
        self.query, self.key = (
            self._unless_hidden(self.query, keep, -1),
            self._unless_hidden(self.key, keep, -2),
        )
        self._drop_scores(keep, highest, step)

    def _unless_hidden(self, x: ir.Value, keep: ir.Value, along: int) -> ir.Value:
        """Zeros for the queries or keys that are hidden whole, since a Where clears their NaN."""
        build, own = self.build, -1 if along == -2 else -2
        if self._missing.reach_values(x) or padded(build.shape(keep), 2)[own] == 1:
            return x
        if (numbers := array_of(keep)) is not None and np.atleast_2d(numbers).any(along).all():
            return x
        keep = build.with_rank(keep, 2)
        if build.shape(keep)[along] != 1:
            is_read = build.largest(build.cast(keep, ir.DataType.FLOAT), along, floor=0)
            keep = build.op("Greater", is_read, build.like(0, is_read))
        return build.op("Where", build.swap(keep) if along == -2 else keep, x, build.like(0, x))

    def _drop_scores(self, keep: ir.Value, highest: float, step: ScoreStep) -> None:
        """Make sure that no score shows through a fill of at most `highest`, outside `keep`."""
        if highest <= ABSORBING:
            return
        build = self.build
        keep = build.with_rank(build.cast(keep, self.dtype), 2)
        narrow = build.facts.dtype(step.other) == ir.DataType.FLOAT16
        if build.shape(keep)[-2] == 1:
            # A key of zeros scores 0, so that the fill alone remains.
            self.key = build.op("Mul", self.key, build.swap(keep))
        elif highest <= (limit := FLOAT16_HIDING if narrow else HIDING):
            self._highest_fill, self._keep = max(highest, self._highest_fill or highest), keep
            self._is_narrow |= narrow
            self._slack = min(self._slack, 64 * highest / limit)
        else:
            raise DeclinedError(
                f"'{label(step.node)}' replaces scores with a value that real scores can fall "
                f"below, which an added mask cannot do; a fill of {HIDING:.1e} or less would fuse"
            )

    def finish(self) -> None:
        """A fill counts only in a row that is hidden whole, and there the query can be zeros.

        The masks can hide a row together that each of them leaves open.
        """
        if self._highest_fill is None or self._keep is None or self.mask is None:
            return
        build, level = self.build, self._highest_fill / 2
        for low in self._added:
            # In float32 a score beside such a term is rounding noise, unless the term is known.
            if ABSORBING < low < level / 2 or (math.isnan(low) and self._is_narrow):
                raise DeclinedError(
                    "an added mask may push scores down to its fill, so both would count; "
                    "a fill or a mask of -inf would fuse"
                )
        if len(self._fills) == 1 and all(low > level for low in self._added):
            open_rows = build.largest(self._keep, -1, floor=0)
        else:
            best = build.largest(build.with_rank(self.mask, 2), -1, floor=-math.inf)
            open_rows = build.cast(build.op("Greater", best, build.like(level, best)), self.dtype)
        self.query = build.op("Mul", self.query, open_rows)


def _is_cached(key: ir.Value) -> bool:
    while step := made_by(key, *LAYOUT, "Expand"):
        key = operands(step)[0]
    return made_by(key, "Concat") is not None


def _where_hidden(fill: ir.Value, keep: ir.Value, facts: Facts) -> Interval:
    """The bounds of `fill` at the positions where `keep` is 0."""
    numbers, kept = array_of(fill), array_of(keep)
    if numbers is None or kept is None or kept.all():
        return bounds_given([fill], {keep: 0}, facts)[0]
    numbers, kept = np.broadcast_arrays(numbers, kept)
    return float(numbers[kept == 0].min()), float(numbers[kept == 0].max())


def _regrouped_mask(
    mask: ir.Value, before: Shape, after: Shape, build: Builder, *near: ir.Value
) -> ir.Value:
    if any(size != 1 for size in build.shape(mask)[:-2]):
        return regrouped(mask, before, after, build, *near)
    return build.reshape(mask, build.shape(mask)[-2:])


def regrouped(
    x: ir.Value, before: Shape, after: Shape, build: Builder, *near: ir.Value
) -> ir.Value:
    """An operand whose leading axes broadcast to those of `before`, with those of `after`."""
    full = build.expand(x, (*before[:-2], 1, 1), *near)
    return build.reshape(full, after[:-2] + build.shape(full)[-2:], *near)


def may_be_infinite(mask: ir.Value, build: Builder) -> bool:
    """Whether the mask can make the Softmax of a row NaN."""
    return any(map(math.isinf, bounds(mask, build.facts)))
