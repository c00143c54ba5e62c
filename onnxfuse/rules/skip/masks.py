"""Finds the input that hides keys from attention, and which of its values do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.bounds import COMPARISONS, bounds_given, lowest, uniform
from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import FLOATS, Facts
from onnxfuse.graph.nodes import kind, made_by, operand, operands, subgraphs
from onnxfuse.ops import NORMS
from onnxfuse.ops.positions import is_plain_attention
from onnxfuse.rules.attention.scores import FLOAT16_HIDING, HIDING
from onnxfuse.rules.skip.reads import is_costly

# Masks of -10000 are common. They hide a key unless the scores are in the thousands.
_WEAKLY_HIDING = -9000.0
_MAX_MASK_NODES = 400
_BOOL, _FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT


@dataclass(frozen=True)
class PaddingMask:
    """A graph input of shape [batch, ..., length] that hides a key wherever it holds `pad`."""

    input: ir.Value
    tokens: Shape
    pad: float
    real: float  # one of the values that do not hide
    hiding: float

    @property
    def additive(self) -> bool:
        """Whether all values below `pad` hide a key too."""
        return self.pad <= _WEAKLY_HIDING

    def is_real(self, build: Builder) -> ir.Value:
        """[batch, length], true for each token that is not hidden from every query."""
        floating = build.facts.dtype(self.input) in FLOATS
        values = build.cast(self.input, _FLOAT if floating else ir.DataType.INT64)
        pad = build.like(self.pad, values)
        if self.additive:
            real = build.op("Greater", values, pad)
        else:
            real = build.op("Not", build.op("Equal", values, pad))
        if queries := range(1, len(build.shape(real)) - 1):
            real = build.largest(build.cast(real, _FLOAT), *queries, floor=0, keep=False)
        if build.shape(real) != self.tokens and build.facts.opset >= 10:
            # A model that looks its mask up by position also takes one that is too large.
            zeros, ends = build.const([0, 0]), build.dims(self.tokens, self.input)
            real = build.op("Slice", real, zeros, ends)
        return build.cast(real, _BOOL)


def mask_work(value: ir.Value) -> tuple[dict[ir.Node, None], list[ir.Value]] | None:
    """The nodes and the graph inputs behind a value, unless it depends on hidden states."""
    nodes: dict[ir.Node, None] = {}
    inputs, pending = [], [value]
    while pending:
        current = pending.pop()
        node = current.producer()
        if current.is_graph_input() and current not in inputs:
            inputs.append(current)
        if node is None or node in nodes:
            continue
        if (
            is_costly(node)
            or kind(node) in NORMS
            or subgraphs(node)
            or len(nodes) > _MAX_MASK_NODES
        ):
            return None
        nodes[node] = None
        pending += [v for v in operands(node) if kind(node) != "Shape" or not v.is_graph_input()]
    return nodes, inputs


def masked_keys(node: ir.Node, facts: Facts) -> Shape | None:
    """The batch and the length of the keys of a masked attention."""
    key = facts.shape(operand(node, 1)) if is_plain_attention(node) else None
    mask = facts[operand(node, 3)]
    if key is None or len(key) != 4 or not mask.shape or mask.dtype not in (*FLOATS, _BOOL):
        return None
    # The standard op hides the keys that its mask is too short for.
    if mask.shape[-1] != key[2] and kind(node) == "Attention":
        return None
    batches = {(facts.nominal(each) or ())[:1] for each in (node.outputs[0], node.inputs[1])}
    is_paired = (facts.shape(node.inputs[2]) or ())[::2] == key[::2]
    return key[::2] if len(batches) == 1 and is_paired else None


def masking_inputs(graph: ir.Graph, facts: Facts) -> dict[tuple[ir.Value, Shape], list[ir.Node]]:
    """The attentions whose masks each graph input goes into, by the shape of their keys."""
    found: dict[tuple[ir.Value, Shape], list[ir.Node]] = {}
    behind: dict[ir.Value, list[ir.Value]] = {}
    for node in graph:
        if tokens := masked_keys(node, facts):
            if (mask := operands(node)[3]) not in behind:
                behind[mask] = (mask_work(mask) or ({}, []))[1]
            for source in behind[mask]:
                found.setdefault((source, tokens), []).append(node)
    return found


def padding_mask(
    source: ir.Value, tokens: Shape, attentions: list[ir.Node], facts: Facts
) -> PaddingMask | None:
    """The value of `source` that makes the mask of one of these attentions hide every key."""
    shape, dtype = facts.nominal(source) or (), facts.dtype(source)
    if dtype is None or not (dtype in (*FLOATS, _BOOL) or dtype.is_integer()):
        return None
    if len(shape) < 2 or (shape[0], shape[-1]) != tuple(map(facts.symbols.nominal, tokens)):
        return None
    for mask in dict.fromkeys(operands(node)[3] for node in attentions):
        nodes, _ = mask_work(mask) or ({}, [])
        # A position bias has no bounds, so the sum may show nothing where one of its terms does.
        terms = _terms(mask, source, facts)
        for values, hiding in product(([mask], terms), (HIDING, FLOAT16_HIDING, _WEAKLY_HIDING)):
            for pad, real in _alternatives(dtype, nodes, facts):
                found = PaddingMask(source, tokens, pad, real, hiding)
                if _switches(found, values, facts):
                    return found
    return None


def _terms(mask: ir.Value, source: ir.Value, facts: Facts) -> list[ir.Value]:
    """The floats that go into a mask, except those that another input could switch off."""

    def is_own(value: ir.Value) -> bool:
        return all(each is source for each in (mask_work(value) or ({}, []))[1])

    terms = [mask]
    for term in terms:
        node = term.producer()
        inputs = operands(node) if node else []
        for value in inputs:
            others = (each for each in inputs if each is not value and facts[each].data is None)
            kept = made_by(term, "Add", "Sum", "Min") or all(map(is_own, others))
            if kept and facts.dtype(value) in FLOATS and value not in terms:
                terms.append(value)
    return terms


def _alternatives(
    dtype: ir.DataType, nodes: dict[ir.Node, None], facts: Facts
) -> Iterator[tuple[float, float]]:
    """Pairs of a value that may mark padding, and one that would then mark a real token."""
    yield from ((0, 1), (1, 0))
    if dtype in FLOATS:
        yield _WEAKLY_HIDING, 0
    elif dtype != _BOOL:
        compared = (v for node in nodes if kind(node) in COMPARISONS for v in operands(node))
        for number in dict.fromkeys(uniform(value, facts) for value in compared):
            if number is not None and max(dtype.min, _WEAKLY_HIDING) < number <= dtype.max:
                yield number, abs(number - 1)


def _switches(mask: PaddingMask, values: list[ir.Value], facts: Facts) -> bool:
    """Whether one of the values hides for padding alone, unlike the fill of a causal mask."""
    pad = (lowest(facts.dtype(mask.input) or _FLOAT) if mask.additive else mask.pad, mask.pad)
    padded, real = (bounds_given(values, {mask.input: each}, facts) for each in (pad, mask.real))
    return any(
        low[1] <= (0 if facts.dtype(value) == _BOOL else mask.hiding) < high[1]
        for value, low, high in zip(values, padded, real, strict=True)
    )
