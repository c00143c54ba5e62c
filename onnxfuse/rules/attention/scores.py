"""Rewrites the steps between the product and the Softmax as one scale and one added mask."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.structure import anything, constant, exactly, first_match, matches, result_of
from onnxfuse.graph import links
from onnxfuse.graph.bounds import bounds, bounds_given
from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import scalar_of
from onnxfuse.graph.movement import LAYOUT, RESHAPES
from onnxfuse.graph.nodes import attribute, kind, label, leading_to, made_by, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.rules.attention.trace import Step, switch

# A score this far below the best of its row gets no weight. Real scores cannot make up the
# distance: float32 holds numbers of this size only to the nearest 16, and a Softmax of them
# would be rounding noise.
HIDING = -(2.0**27)
# Added to any real score, a number below this is left exactly as it is.
_ABSORBING = -1e30
_FLOAT16_HIDING = -6e4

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

    def __init__(self, product: ir.Node, dtype: ir.DataType, build: Builder) -> None:
        self.build, self.dtype = build, dtype
        (query, a), (key, b) = (without_factor(value, build) for value in operands(product))
        self.query, self.key = build.cast(query, dtype), build.swap(build.cast(key, dtype))
        self.scale = a * b
        self.mask: ir.Value | None = None
        # How much further the scores may be scaled down before a fill stops hiding them.
        self._slack = math.inf

    def apply(self, step: Step) -> None:
        op = kind(step.node)
        if op in RESHAPES:
            before, after = map(self.build.shape, (step.node.inputs[0], step.node.outputs[0]))
            self.regroup(before, after, *operands(step.node)[1:])
        elif op == "Mul" and (condition := switch(step.other, self.build.facts)):
            self._switch(condition, step)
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
            if self.mask is not None:
                self.mask = self.build.op(op, self.mask, term)
            else:
                self.mask = term if op == "Add" else self.build.op("Neg", term)

    def regroup(self, before: Shape, after: Shape, *near: ir.Value) -> None:
        """Follow a Reshape that changes only the leading axes of the scores."""
        self.query, self.key = (
            regrouped(value, before, after, self.build, *near) for value in (self.query, self.key)
        )
        if self.mask is not None and any(size != 1 for size in self.build.shape(self.mask)[:-2]):
            self.mask = regrouped(self.mask, before, after, self.build, *near)
        elif self.mask is not None:
            self.mask = self.build.reshape(self.mask, self.build.shape(self.mask)[-2:])

    def _rescale(self, op: str, factor: ir.Value) -> None:
        number, build = scalar_of(factor), self.build
        factor = build.cast(factor, self.dtype)
        if number is not None and 0 < number < math.inf:
            self.scale *= number if op == "Mul" else 1 / number
            self._slack *= number if op == "Mul" else 1 / number
            if self._slack < 1:
                raise DeclinedError(
                    "its fill is scaled down so far that real scores can fall below it"
                )
        elif self._slack < math.inf:
            raise DeclinedError("its masked scores are scaled by a factor that may not be positive")
        else:
            self.query = build.op(op, self.query, factor)
        if self.mask is not None:
            self.mask = build.op(op, self.mask, factor)

    def _switch(self, condition: ir.Value, step: Step) -> None:
        """keep·scores + (1 − keep)·fill is how some exporters write Where."""
        build, added = self.build, links.only_reader(step.node.outputs[0])
        filled = result_of("Add", exactly(step.node.outputs[0]), _OTHER)
        found = first_match(filled, added.outputs[0] if added else None)
        if found is None or (fill := found[_OTHER]) is step.node.outputs[0]:
            raise DeclinedError(f"'{label(step.node)}' zeroes scores, and adds no fill")
        build.rely_on(*filter(None, [step.other.producer()]), *leading_to(fill, condition))
        if self.mask is not None:
            self.mask = build.op("Mul", self.mask, build.cast(step.other, self.dtype))
        highest = bounds_given([fill], {condition: 0}, build.facts)[0][1]
        self._drop_scores(condition, highest, step)

    def _is_row_maximum(self, step: Step) -> bool:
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

    def _floor(self, step: Step) -> None:
        """Max(scores, lowest number) only lifts −inf, which only the mask can hold."""
        floor = scalar_of(step.other)
        if floor is None or floor > _ABSORBING:
            raise DeclinedError(f"'{label(step.node)}' clamps its scores")
        if self.mask is not None:
            self.mask = self.build.op("Max", self.mask, self.build.const(floor, self.dtype))

    def _fill(self, step: Step) -> None:
        """Where(keep, scores, fill) replaces a score, while a mask can only be added to it."""
        build, condition = self.build, operands(step.node)[0]
        highest = bounds(step.other, build.facts)[1]
        branches = [build.cast(step.other, self.dtype)] * 2
        branches[step.entry - 1] = self.mask or build.const(0, self.dtype)
        self.mask = build.op("Where", condition, *branches)
        self._drop_scores(
            condition if step.entry == 1 else build.op("Not", condition), highest, step
        )

    def _drop_scores(self, keep: ir.Value, highest: float, step: Step) -> None:
        """Make sure that no score shows through a fill of at most `highest`, outside `keep`."""
        if highest <= _ABSORBING:
            return
        build = self.build
        keep = build.with_rank(build.cast(keep, self.dtype), 2)
        narrow = build.facts.dtype(step.other) == ir.DataType.FLOAT16
        if build.shape(keep)[-2] == 1:
            # A key of zeros scores 0, so that the fill alone remains.
            self.key = build.op("Mul", self.key, build.swap(keep))
        elif highest <= (limit := _FLOAT16_HIDING if narrow else HIDING):
            # The fill counts only in a row that is all fill, and there the query can be zeros.
            self.query = build.op("Mul", self.query, build.reduce("ReduceMax", keep, -1))
            self._slack = min(self._slack, 64 * highest / limit)
        else:
            raise DeclinedError(
                f"'{label(step.node)}' replaces scores with a value that real scores can fall "
                f"below, which an added mask cannot do; a fill of {HIDING:.1e} or less would fuse"
            )


def regrouped(
    x: ir.Value, before: Shape, after: Shape, build: Builder, *near: ir.Value
) -> ir.Value:
    """An operand whose leading axes broadcast to those of `before`, with those of `after`."""
    full = build.expand(x, (*before[:-2], 1, 1), *near)
    return build.reshape(full, after[:-2] + build.shape(full)[-2:], *near)


def may_be_infinite(mask: ir.Value, build: Builder) -> bool:
    """Whether the mask can make the Softmax of a row NaN."""
    return any(map(math.isinf, bounds(mask, build.facts)))
