"""Finds what reads which tokens."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.dims import product
from onnxfuse.graph.facts import FLOATS, Facts
from onnxfuse.graph.nodes import kind, operands
from onnxfuse.ops import unhandled_part
from onnxfuse.rules.attention.scores import HIDING
from onnxfuse.rules.skip.masks import PaddingMask, mask_work, masked_keys
from onnxfuse.rules.skip.reads import TOKENS, Read
from onnxfuse.rules.skip.rows import selection, take
from onnxfuse.rules.skip.score_bound import largest_score
from onnxfuse.rules.skip.stretch import unstretched

# exp() of less than this is 0, in float64 too.
_UNDERFLOW = -750.0

FLOAT = ir.DataType.FLOAT
_FIRST_TOKEN = Read((1,), "Slice", (0, 1, 1))


def visible_keys(mask: ir.Value, hiding: float, build: Builder) -> ir.Value:
    """1 for each key that some query weights. In a row that is all padding, that is every key."""
    mask = build.with_rank(unstretched(mask, -2, build), 4)
    if build.facts.dtype(mask) == ir.DataType.BOOL:
        mask = build.op("Where", mask, build.const(0, FLOAT), build.const(2 * HIDING, FLOAT))
    behind = build.op("Sub", mask, build.largest(mask, 3, floor=-math.inf))
    hidden = build.op("Less", behind, build.like(hiding, mask))
    return build.largest(build.cast(build.op("Not", hidden), FLOAT), 1, 2, floor=0, keep=False)


class TokenReaders:
    """The nodes that read only some tokens, and how to tell at run time which."""

    def __init__(self, mask: PaddingMask, facts: Facts, *, trusting: bool) -> None:
        self.mask, self.facts, self.trusting = mask, facts, trusting
        # The nodes that decide which tokens are kept, so they cannot run on the kept ones.
        self.nodes: dict[ir.Node, None] = {}
        # One reader of each kind, with the inputs that it reads by token.
        self.examples: dict[ir.Node, tuple[int, ...]] = {}
        # Those whose scores cannot make up for the mask.
        self.attentions: list[ir.Node] = []
        self._wanted: dict[object, Callable[[Builder], ir.Value]] = {}
        self._from_mask: dict[ir.Value, bool] = {}

    def _comes_from_mask(self, value: ir.Value) -> bool:
        if value not in self._from_mask:
            nodes, inputs = mask_work(value) or ({}, [])
            self._from_mask[value] = self.mask.input in inputs
            self.nodes |= nodes if self._from_mask[value] else {}
        return self._from_mask[value]

    def seeds(self, node: ir.Node) -> dict[int, Read]:
        if unhandled_part(node):
            return {}
        facts, tokens, inputs = self.facts, self.mask.tokens, operands(node)
        by_token = [
            i
            for i, v in enumerate(inputs)
            if facts.rank(v) == 3 and (facts.shape(v) or ())[:2] == tokens
        ]
        if masked_keys(node, facts) == tokens and self._comes_from_mask(inputs[3]):
            if not self._is_hidden_by(node):
                return {}
            self.attentions.append(node)
            self._want(inputs[3], partial(visible_keys, inputs[3], self.mask.hiding), node, 1, 2)
            return dict.fromkeys((1, 2), Read((0, 2), TOKENS))
        read = selection(node, facts).get(0) if 0 in by_token else None
        if read is not None and read.axes == (1,):
            first = read == Read((1,), "Gather", (0,))
            self._want(read, partial(self._selected, _FIRST_TOKEN if first else read), node, 0)
            return {0: Read((0, 1), TOKENS)}
        for index in by_token:
            gate = self._gate(node, index)
            if gate is not None and gate is not inputs[index] and self._comes_from_mask(gate):
                self._want(node, partial(self._gated, node, index, gate), node, index)
                return {index: Read((0, 1), TOKENS)}
        return {}

    def _want(
        self, key: object, tokens: Callable[[Builder], ir.Value], node: ir.Node, *indices: int
    ) -> None:
        if key not in self._wanted:
            self._wanted[key], self.examples[node] = tokens, indices

    def _is_hidden_by(self, attention: ir.Node) -> bool:
        """Whether no score can make up for the mask."""
        if self.trusting or self.mask.hiding <= HIDING:
            return True
        return 2 * largest_score(attention, self.facts) < _UNDERFLOW - self.mask.hiding

    def _gate(self, node: ir.Node, index: int) -> ir.Value | None:
        """The operand that switches off tokens of input `index`: a factor or a condition."""
        op, inputs = kind(node), operands(node)
        if self.facts.rank(node.outputs[0]) != 3 or self.facts.dtype(inputs[index]) not in FLOATS:
            return None
        gate = (
            inputs[1 - index]
            if op == "Mul"
            else inputs[0]
            if op in ("Where", "MatMul") and index
            else None
        )
        shape = self.facts.nominal(gate)
        if shape is None or len(shape) != 3:
            return None
        tokens = tuple(map(self.facts.symbols.nominal, self.mask.tokens))
        return gate if (shape[::2] if op == "MatMul" else shape[:2]) == tokens else None

    def _gated(self, node: ir.Node, index: int, gate: ir.Value, build: Builder) -> ir.Value:
        gate = gate if kind(node) == "MatMul" else unstretched(gate, -1, build)
        on = build.cast(gate, ir.DataType.BOOL)
        on = build.cast(build.op("Not", on) if index == 2 else on, FLOAT)
        return build.largest(on, 1 if kind(node) == "MatMul" else 2, floor=0, keep=False)

    def _selected(self, read: Read, build: Builder) -> ir.Value:
        positions = build.arange(0, self.mask.tokens[1], self.mask.input)
        if read == _FIRST_TOKEN:
            return build.unsqueeze(
                build.cast(build.op("Equal", positions, build.const(0)), FLOAT), 0
            )
        taken = build.unsqueeze(take(positions, replace(read, axes=(0,)), build), 1)
        return build.largest(build.cast(build.op("Equal", taken, positions), FLOAT), 0, floor=0)

    def kept(self, build: Builder, *, real_too: bool) -> ir.Value:
        """[batch, length], true for each token that is read. Each row's first token is."""
        wanted = [each(build) for each in self._wanted.values()]
        wanted.append(self._selected(_FIRST_TOKEN, build))
        if real_too:
            wanted.append(build.cast(self.mask.is_real(build), FLOAT))
        union = build.op("Sum", *dict.fromkeys(wanted))
        tokens, zero = self.mask.tokens, build.const(0, FLOAT)
        union = build.expand(union, tokens, self.mask.input)
        if build.shape(union) == tokens:
            return build.op("Greater", union, zero)
        # A reader may stretch one sequence over several masks, or none. Then all of it is kept.
        count, ends = (build.dims(each, self.mask.input) for each in ([product(tokens)], tokens))
        is_stretched = build.op("Not", build.op("Equal", build.op("Size", union), count))
        own = build.op("Slice", build.lengthened(union, (0, 1), 0), build.const([0, 0]), ends)
        return build.op("Or", build.op("Greater", own, zero), is_stretched)
