"""Keeps from the attention kernels the batches that they refuse: empty ones, and shared keys."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.upstream import Lengths, resized_early
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, Shape, divide, nonnegative, product
from onnxfuse.graph.movement import before_layout
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.runtimes.features import Feature
from onnxfuse.targets.attention_operands import (
    HEADS_FIRST,
    Attend,
    Operands,
    is_fed,
    is_swapped,
    near,
)

# Pad takes computed amounts from 11 on, and Max takes integers from 12 on.
_COMPUTED_PADS_SINCE = 12


def _regrouped(x: ir.Value, batch: Dim, rows: Dim, build: Builder, *beside: ir.Value) -> ir.Value:
    """The same tokens in a batch of another size. Each Transpose cancels against another."""
    _, heads, _, size = build.shape(x)
    tokens = build.reshape(build.transpose(x, HEADS_FIRST), (batch, rows, heads, size), *beside)
    return build.transpose(tokens, HEADS_FIRST)


def _reshaped(x: ir.Value, batch: Dim, rows: Dim, build: Builder, *beside: ir.Value) -> ir.Value:
    """The same for a tensor that either keeps its shape or is empty."""
    _, heads, _, size = build.shape(x)
    return build.reshape(x, (batch, heads, rows, size), *beside)


def _rebatched(
    pair: Iterable[ir.Value], mask: ir.Value | None, sizes: Shape, build: Builder, *beside: ir.Value
) -> list[ir.Value]:
    """Keys and values. Unmasked, the kernel takes them transposed, as a cache is returned too."""
    return [
        (_regrouped if is_swapped(x) and (mask or not _is_shared(x)) else _reshaped)(
            x, sizes[0], sizes[1], build, *beside
        )
        for x in pair
    ]


def _is_shared(x: ir.Value) -> bool:
    return x.is_graph_output() or any(
        kind(each) not in ("private.Attention", "Shape", "Transpose") for each in x.consumers()
    )


def folded(parts: Operands, attend: Attend, build: Builder, *, may_be_empty: bool) -> ir.Value:
    """Attend in the batch of the keys, or in a batch of one if that is empty. Nothing is copied.

    The queries that share one row of keys become one long sequence, and no rows become one row of
    no tokens. The mask must have the batch of the queries.
    """
    symbols, beside = build.facts.symbols, near(parts)
    (batch, _, rows, _), (own, _, length, _) = build.shape(parts.query), build.shape(parts.key)
    kept = symbols.at_least_one(own)
    is_filled = 1 if kept == own else symbols.minimum(own, 1)
    sharing = is_filled if batch == own else symbols.floor_divide(batch, kept)
    key, value, mask = parts.key, parts.value, parts.mask
    if may_be_empty:
        length = length * is_filled
        key, value = _rebatched((key, value), mask, (kept, length), build, *beside)
    else:
        kept = own
    if mask is not None:
        heads = build.shape(mask)[1]
        if heads != 1 and batch != own:
            mask = build.reshape(mask, (kept, sharing, heads, rows, length), *beside)
            mask = build.swap(mask, 1, 2)
        mask = build.reshape(mask, (kept, heads, rows * sharing, length), *beside)
    # The kernel takes its queries by token, so Transposes before it have one to cancel against.
    is_as_fed = is_fed(parts.query) and not is_swapped(parts.query)
    regroup = _reshaped if batch == own and is_as_fed else _regrouped
    query = regroup(parts.query, kept, rows * sharing, build, *beside)
    result = attend(replace(parts, query=query, key=key, value=value, mask=mask), build)
    return regroup(result, batch, rows, build, *beside)


@rule("lower-attention", "Reshape", role="lowering")
def fold_before_swap(node: ir.Node, build: Builder) -> Replacement:
    """A Transpose that has since moved up to folded keys goes behind the fold."""
    x, shape = operands(node)[0], build.facts.shape(node.outputs[0]) or ()
    if len(shape) != 4 or not is_swapped(x) or links.only_reader(x) is not node:
        return None
    symbols, (batch, heads, rows, size) = build.facts.symbols, build.shape(x)
    if symbols.is_positive(batch):
        return None
    fold = symbols.at_least_one(batch), heads, rows * symbols.minimum(batch, 1), size
    return _regrouped(x, shape[0], shape[2], build, before_layout(x)[0]) if shape == fold else None


@rule(DECOMPOSE, "private.Attention", role="lowering")
def unfolded(node: ir.Node, build: Builder) -> Replacement:
    """An earlier output's attention gets its own batch back, so rules can follow its tokens."""
    (query, key, value), mask = operands(node)[:3], operand(node, 3)
    shape, symbols = build.shape(query), build.facts.symbols
    raised = symbols.recipe(str(shape[0])) if len(shape) == 4 else None
    if not attribute(node, "whole") or raised is None or raised[0] != "Max":
        return None
    batch = raised[1][0]
    rows, length = (divide(build.shape(x)[-2], symbols.minimum(batch, 1)) for x in (query, key))
    if rows is None or length is None or not all(map(build.can_read, (batch, rows, length))):
        return None
    if mask is not None:
        if build.shape(mask)[0] != shape[0] or len(build.shape(mask)) != 4:
            return None
        spread = made_by(mask, "Expand")
        if spread and build.shape(spread.inputs[0]) == (shape[0], 1, *build.shape(mask)[2:]):
            mask = operands(spread)[0]  # Lowering spreads it over the heads again if it must.
        mask = build.reshape(mask, (batch, build.shape(mask)[1], rows, length))
    regroup = _regrouped if is_swapped(query) else _reshaped
    inputs = [regroup(query, batch, rows, build)]
    inputs += _rebatched((key, value), mask, (batch, length), build)
    return regroup(build.copy(node, [*inputs, mask]).outputs[0], shape[0], shape[2], build)


def moves_folded_batch(node: ir.Node, build: Builder) -> bool:
    """Whether it is a Reshape into or out of the batch that `folded` gives a kernel."""
    if kind(node) != "Reshape":
        return False
    shapes = (build.facts.shape(x) for x in (node.inputs[0], node.outputs[0]))
    recipes = (build.facts.symbols.recipe(str(shape[0])) for shape in shapes if shape)
    return any(recipe and recipe[0] == "Max" for recipe in recipes)


def zeros_without_keys(result: ir.Value, parts: Operands, build: Builder) -> ir.Value:
    """Given queries and no keys, older kernels return whatever their memory held."""
    rows, length = (build.shape(x)[-2] for x in (parts.query, parts.key))
    symbols = build.facts.symbols
    if symbols.is_positive(length) or nonnegative(length - rows):
        return result
    has_keys = build.cast(build.dims([length], *near(parts)), ir.DataType.BOOL)
    return build.op("Where", has_keys, result, build.like(0, result))


def never_empty(node: ir.Node, attend: Attend, parts: Operands, build: Builder) -> ir.Value:
    """For a kernel that takes no empty axis at all. `parts` are those of `node`."""
    sizes = (*_tokens(parts.query, build), *_tokens(parts.key, build))
    if all(map(build.facts.symbols.is_positive, sizes)) or _is_in_its_if(parts, build):
        return attend(parts, build)
    # A copy of a cache would cost more than the attention.
    is_cached = is_fed(parts.key) and not is_fed(parts.query)
    may_branch = not build.target.lacks(Feature.BRANCHED_ATTENTION)
    if (is_cached and may_branch) or build.facts.opset < _COMPUTED_PADS_SINCE:
        return _unless_empty(parts, attend, build)
    return _padded(node, parts, attend, build)


def _tokens(x: ir.Value, build: Builder) -> tuple[Dim, ...]:
    return build.shape(x)[::2]


def _scores(parts: Operands, build: Builder) -> Dim:
    """How many each head has."""
    return product((*_tokens(parts.query, build), build.shape(parts.key)[2]))


def _is_in_its_if(parts: Operands, build: Builder) -> bool:
    """Whether an earlier run has put it there."""
    owner = build.workspace.owners.get(build.graph)
    if owner is None or attribute(owner, "then_branch") is not build.graph:
        return False
    test = made_by(owner.inputs[0], "Cast")
    return test is not None and build.facts.dims(test.inputs[0]) == [_scores(parts, build)]


def _unless_empty(parts: Operands, attend: Attend, build: Builder) -> ir.Value:
    """With no keys, the result is zeros."""
    shape = (*build.shape(parts.query)[:-1], build.shape(parts.value)[-1])
    zero, sizes = build.like(0, parts.query), build.dims(shape, *near(parts))
    return build.op(
        "If",
        build.cast(build.dims([_scores(parts, build)], *near(parts)), ir.DataType.BOOL),
        then_branch=build.subgraph(lambda inner: [attend(parts, inner)]),
        else_branch=build.subgraph(lambda inner: [inner.op("Expand", zero, sizes)]),
    )


def _padded(node: ir.Node, parts: Operands, attend: Attend, build: Builder) -> ir.Value:
    """An empty axis gets one position, which is cut off the result again."""
    symbols, padded_values = build.facts.symbols, []

    def raised(x: ir.Value, *axes: int) -> Lengths:
        sizes = {axis: build.shape(x)[axis] for axis in axes}
        return {a: symbols.at_least_one(n) for a, n in sizes.items() if not symbols.is_positive(n)}

    def pad(x: ir.Value, lengths: Lengths) -> ir.Value:
        padded_values.append(x)
        if not lengths:
            return x
        rank, sizes = len(build.shape(x)), build.op("Shape", x)
        least = build.const([int(axis in lengths) for axis in range(rank)])
        added = build.op("Sub", build.op("Max", sizes, least), sizes)
        return build.op("Pad", x, build.op("Concat", build.const([0] * rank), added, axis=0))

    given = parts.query, parts.key, parts.value
    wanted = [raised(x, 0, 2) for x in given]
    # Values of zeros must make up for keys that are missing, so only self-attention pads earlier.
    is_own = all(x is y for x, y in zip(given, node.inputs, strict=False))
    if is_own and (2 not in wanted[1] or wanted[0] == wanted[1]):
        query, key, value = resized_early(
            {(node, index): each for index, each in enumerate(wanted)}, pad, build
        )
    else:
        query, key, value = (
            build.transpose(pad(build.transpose(x, HEADS_FIRST), _swapped(each)), HEADS_FIRST)
            if is_swapped(x)
            else pad(x, each)
            for x, each in zip(given, wanted, strict=True)
        )
    mask = parts.mask and pad(parts.mask, raised(parts.mask, 0, 2, 3))
    result = attend(replace(parts, query=query, key=key, value=value, mask=mask), build)
    if not (cut := _swapped(wanted[0])):
        return result
    ends = build.dims([_tokens(parts.query, build)[axis] for axis in cut], *padded_values)
    bounds = build.const([0] * len(cut)), ends, build.const([*cut])
    tokens = build.op("Slice", build.transpose(result, HEADS_FIRST), *bounds)
    return build.transpose(tokens, HEADS_FIRST)


def _swapped(lengths: Lengths) -> Lengths:
    return {HEADS_FIRST[axis]: length for axis, length in lengths.items()}
