"""Brings the operands of attention to the shapes that the kernels take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph.dims import Dim, Shape, padded, product
from onnxfuse.graph.movement import before_layout
from onnxfuse.graph.nodes import attribute, made_by, operands
from onnxfuse.ops.axis_names import is_token_ids
from onnxfuse.ops.spelling import ALLOWZERO_SINCE

HEADS_FIRST = (0, 2, 1, 3)


@dataclass(frozen=True)
class Operands:
    query: ir.Value
    key: ir.Value
    value: ir.Value
    mask: ir.Value | None
    scale: float
    groups: int = 1
    is_mask_spread: bool = False  # over the batch and the heads, wherever the kernels need that


Attend = Callable[[Operands, Builder], ir.Value]


def is_fed(x: ir.Value) -> bool:
    """Whether the caller hands these keys or values in, whole or but for the new tokens."""
    source = before_layout(x)[0]
    while stretched := made_by(source, "Expand"):
        source = before_layout(operands(stretched)[0])[0]
    joined = made_by(source, "Concat")
    return any(each.is_graph_input() for each in (operands(joined) if joined else [source]))


def is_one_cache(parts: Operands, axis: int, build: Builder) -> bool:
    """Whether fed keys and values name this axis alike, and so are taken to agree in it."""
    pair = parts.key, parts.value
    if len({(build.facts.nominal(each) or ())[axis:][:1] for each in pair}) > 1:
        return False
    if any(made_by(before_layout(each)[0], "Concat") for each in pair):
        return axis == -2 and all(map(is_fed, pair))  # Its batch is that of the new tokens.
    return all(map(is_fed, pair)) and any(map(is_token_ids, build.workspace.graph.inputs))


def has_shared_keys(parts: Operands, result: Shape, build: Builder) -> bool:
    """Whether one row of keys and values may turn out to serve the whole batch, as for beams."""
    query, key, value = (build.shape(x) for x in (parts.query, parts.key, parts.value))
    if any(len(each) != 4 or not isinstance(each[1], int) for each in (query, key, value, result)):
        return False
    agree = key[0] == value[0] or is_one_cache(parts, 0, build)
    is_open = not isinstance(key[0], int) and key[0] != result[0]
    return agree and is_open and build.target.ceiling >= ALLOWZERO_SINCE


def spread(parts: Operands, build: Builder, *, whole: bool, shared_keys: bool) -> Operands:
    """The kernels broadcast nothing but the mask's first two axes, so the rest is written out.

    The operands of a `whole` attention were a kernel's already, though the proof may be gone.
    """

    def leading(x: ir.Value, *, heads: bool) -> Shape:
        lead = build.shape(x)[:-2]
        return (*lead, 1, 1) if heads else (*lead[:-1], 1, 1, 1)

    query, ungrouped, symbols = parts.query, parts.groups == 1, build.facts.symbols
    for other in filter(None, () if whole else (parts.key, parts.value, parts.mask)):
        wanted = leading(other, heads=ungrouped or other is parts.mask)
        query = _expanded(query, wanted, build, other)
    key, length = parts.key, build.shape(parts.value)[-2]
    if parts.mask and not (whole or is_one_cache(parts, -2, build)):
        key = _expanded(key, (length, 1), build, parts.value)  # A mask can stretch a single key.
    wanted = leading(query, heads=ungrouped)
    wanted = (1, *wanted[1:]) if shared_keys else wanted
    named = tuple(map(symbols.nominal, wanted))
    key, value = (
        x
        if whole and not symbols.may_stretch(build.facts.nominal(x) or (), named)
        else _expanded(x, wanted, build, query)
        for x in (key, parts.value)
    )
    mask = parts.mask and build.with_rank(parts.mask, len(build.shape(query)))
    return replace(parts, query=query, key=key, value=value, mask=mask)


def with_full_mask(parts: Operands, build: Builder, *, whole: bool, batch: Dim = 1) -> Operands:
    """The mask with a number for each query and key, and with this batch."""
    if parts.mask is None:
        return parts
    own = build.shape(parts.mask)
    sizes = (batch, 1, build.shape(parts.query)[-2], build.shape(parts.key)[-2])[2 * (batch == 1) :]
    if whole and batch == 1 and all(a != 1 or b == 1 for a, b in zip(own[-2:], sizes, strict=True)):
        return parts
    return replace(parts, mask=build.expand(parts.mask, sizes, *near(parts)))


def near(parts: Operands) -> list[ir.Value]:
    """Where to read sizes. Reading a transposed value would keep its Transpose alive."""
    values = [parts.query, parts.key, parts.value]
    return [*(before_layout(each)[0] for each in values), *values]


def is_swapped(x: ir.Value) -> bool:
    """Whether a Transpose has just put its heads before its tokens."""
    swap = made_by(x, "Transpose")
    return swap is not None and tuple(attribute(swap, "perm", ())) == HEADS_FIRST


def _expanded(x: ir.Value, wanted: Shape, build: Builder, other: ir.Value) -> ir.Value:
    sources = before_layout(other)[0], other
    if not is_swapped(x) or len(wanted) > 4:
        return build.expand(x, wanted, *sources)
    # The Transpose stays next to the kernel's own, against which it cancels.
    (swap,) = filter(None, [x.producer()])
    sizes = [padded(wanted, 4)[axis] for axis in HEADS_FIRST]
    rows = build.expand(operands(swap)[0], sizes, *sources)
    return x if rows is swap.inputs[0] else build.transpose(rows, HEADS_FIRST)


def on_four_axes(parts: Operands, attend: Attend, build: Builder) -> ir.Value:
    """Attend on batch, heads, rows and features, where the number of heads is fixed."""
    shape = (*build.shape(parts.query)[:-1], build.shape(parts.value)[-1])
    lead = shape[:-2]
    has_heads = len(lead) > 1 and isinstance(lead[-1], int)
    if len(lead) == 2 and has_heads:
        return attend(parts, build)
    batch = lead[:-1] if has_heads else lead

    def regroup(x: ir.Value) -> ir.Value:
        if any(size != 1 for size in build.shape(x)[: len(batch)]):
            x = build.expand(x, (*batch, *[1] * (len(lead) - len(batch) + 2)), parts.query)
        shape = build.shape(x)
        if len(shape) < 4:
            return build.unsqueeze(x, *range(len(shape) - 2, 2))
        heads = shape[-3] if has_heads else 1
        return build.reshape(x, (product(shape[: len(batch)]), heads, *shape[-2:]))

    query, key, value = map(regroup, (parts.query, parts.key, parts.value))
    mask = parts.mask and regroup(parts.mask)
    result = attend(replace(parts, query=query, key=key, value=value, mask=mask), build)
    if len(shape) < 4:
        return build.squeeze(result, *range(len(shape) - 2, 2))
    return build.reshape(result, shape, parts.query)
