"""Follows where the batch lies in each value, also where heads are folded into it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, divide, names_in, product, symbol, terms_of
from onnxfuse.graph.evaluate import evaluate
from onnxfuse.graph.facts import MAX_DATA, Fact, Facts, fixed, tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import kind, operands, subgraphs
from onnxfuse.ops import control
from onnxfuse.ops.inference import forget, infer
from onnxfuse.parity.edits.new_batch import NewBatch
from onnxfuse.rules.simplify.constants import may_be_folded

_NAME = "#batch"
BATCH = symbol(_NAME)


@dataclass(frozen=True)
class Place:
    """The axis is [outer, batch, inner] in one, as where heads are folded into the batch."""

    axis: int
    outer: Dim
    inner: Dim


class Tracker:
    """It makes the batch a size of its own in the facts, which can be read from an input."""

    def __init__(self, graph: ir.Graph, facts: Facts, batch: NewBatch) -> None:
        self.facts, self.old = facts, batch.old
        self._outer: dict[ir.Value, Dim] = {}
        for value in graph.inputs:
            if (axis := batch.axes.get(value.name or "")) is not None:
                facts.sources[_NAME] = value, axis
                shape = list(facts.shape(value) or ())
                shape[axis] = BATCH
                facts[value] = replace(facts[value], shape=tuple(shape))

    def place(self, value: ir.Value | None) -> Place | None:
        for axis, dim in enumerate(self.facts.shape(value) or ()):
            if has_batch(dim) and (rest := divide(dim, BATCH)) is not None:
                outer = self._outer.get(value, 1)  # type: ignore[arg-type]
                inner = divide(rest, outer)
                return Place(axis, 1, rest) if inner is None else Place(axis, outer, inner)
        return None

    def as_it_was(self, dim: Dim) -> Dim:
        terms = (
            factor * product(self.old if name == _NAME else symbol(name) for name in names)
            for names, factor in terms_of(dim)
        )
        return sum(terms, 0)

    def enter(self, body: ir.Graph, owner: ir.Node) -> None:
        """What a Loop carries is taken to keep its shape."""
        forget(body, self.facts)
        control.declare_body_inputs(body, owner, self.facts)
        carried = zip(body.inputs[2:], owner.inputs[2:], strict=False)
        for inner, initial in carried if kind(owner) == "Loop" else ():
            self.facts[inner] = Fact(self.facts.dtype(inner), self.facts.shape(initial))

    def step(self, node: ir.Node) -> None:
        """Follow the batch into the results of a node that has been mended."""
        infer(node, self.facts)
        self._compute_sizes(node)
        for value in node.outputs:
            self._locate(value, node)

    def record(self, value: ir.Value, outer: Dim) -> None:
        self._outer[value] = outer

    def _compute_sizes(self, node: ir.Node) -> None:
        """Nothing is folded yet, and torch leaves a Mod of constants in each `unflatten`."""
        facts, result = self.facts, node.outputs[0]
        fact, shape = facts[result], fixed(facts.shape(result))
        is_small = shape is not None and len(shape) < 2 and sum(shape) <= MAX_DATA
        if fact.data is not None or fact.dtype != ir.DataType.INT64 or not is_small:
            return
        is_constant = all(tensor_of(each) is not None for each in operands(node))
        if is_constant and may_be_folded(node, facts) and (found := evaluate(node, facts)):
            facts[result] = replace(fact, data=found[0].numpy().astype(object))

    def _locate(self, value: ir.Value, node: ir.Node) -> None:
        """Record where in its axis the batch lies, also where inference loses it."""
        sources = [(each, place) for each in operands(node) if (place := self.place(each))]
        sources += [
            (each, place)
            for body in subgraphs(node)
            for each in body.outputs
            if (place := self.place(each))
        ]
        if not sources or kind(node) in ("Shape", "Size") or value in self._outer:
            return
        (first, at), fact = sources[0], self.facts[value]
        source = self.facts.shape(first) or ()
        if not (place := self.place(value)):
            shape = list(fact.shape or control.declared(value, self.facts).shape or ())
            if len(shape) > at.axis and (len(shape) == len(source) or not at.axis):
                shape[at.axis] = source[at.axis] if is_unknown(shape[at.axis]) else shape[at.axis]
                self.facts[value] = replace(fact, shape=tuple(shape))
        elif kind(node) in RESHAPES:
            before = product(source[: at.axis]) * at.outer
            self._outer[value] = divide(before, product((fact.shape or ())[: place.axis])) or 1
        elif kind(node) == "Concat" and place.inner != at.outer * at.inner:
            self._outer[value] = divide(place.inner, at.inner) or 1
        else:
            same = (each for _, each in sources if each.outer * each.inner == place.inner)
            self._outer[value] = next(same, place).outer


def has_batch(dim: Dim) -> bool:
    return _NAME in names_in(dim)


def is_unknown(dim: Dim) -> bool:
    return any(name.startswith("#") and name != _NAME for name in names_in(dim))
