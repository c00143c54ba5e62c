"""Which axis of each input an axis of a node's output comes from.

This is what lets a reader of some positions along an axis be served by computing only those.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.dims import Shape, product
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.movement import RESHAPES, permutation, slices
from onnxfuse.graph.nodes import attribute, kind, operand
from onnxfuse.ops import ELEMENTWISE, NORMS, REDUCTIONS, WEIGHT_PRODUCTS, unhandled_part
from onnxfuse.ops.products import LINEAR_FUNCTIONS

# For each input that varies along the axis, its own axis. The other inputs are needed whole.
Axes = dict[int, int]


def is_plain_attention(node: ir.Node) -> bool:
    """Attention over (query, key, value, mask?), with rows on the second axis from the end."""
    if kind(node) == "Attention":
        alone = len(node.inputs) <= 4 and len(node.outputs) == 1
        return alone and not attribute(node, "is_causal") and not unhandled_part(node)
    return kind(node) == "private.Attention"


def operand_axes(node: ir.Node, axis: int, facts: Facts, *, by_token: bool = False) -> Axes | None:
    """How position i along `axis` of the outputs depends on position i of the inputs alone.

    None if it depends on other positions too, or if that cannot be told. With `by_token` the
    positions are tokens, which an attention keeps apart by sequence, and needs only its queries of.
    """
    op, shape = kind(node), facts.shape(node.outputs[0])
    source = facts.shape(operand(node, 0))
    if shape is None or source is None or unhandled_part(node):
        return None
    rank, everything = len(shape), range(len(node.inputs))
    if op in ELEMENTWISE or (op == "private.Rotary" and axis != rank - 1):
        return _aligned(node, everything, axis - rank, shape, facts, by_token=by_token)
    if op in NORMS:
        first = attribute(node, "axis", -1) % rank - rank
        mixed = axis - rank in attribute(node, "axes", range(first, 0))
        return None if mixed else _aligned(node, everything, axis - rank, shape, facts)
    if op in ("Softmax", "LogSoftmax"):
        first = attribute(node, "axis", -1 if facts.opset >= 13 else 1) % rank
        return {0: axis} if axis < first or (axis > first and facts.opset >= 13) else None
    if op in REDUCTIONS:
        reduced = facts.reduced_axes(node)
        if reduced is None:
            return None
        kept = [each for each in range(len(source)) if each - len(source) not in reduced]
        if len(source) != rank:
            return {0: kept[axis]}
        return {0: axis} if axis in kept else None
    if op in WEIGHT_PRODUCTS or op in LINEAR_FUNCTIONS:
        return _product_axes(node, axis, shape, facts)
    if is_plain_attention(node):
        # Grouped heads, on the third axis from the end, do not line up with their keys.
        ungrouped = op == "private.Attention" and attribute(node, "groups", 1) == 1
        if by_token and axis == 0 and (rank > 3 or (rank == 3 and ungrouped)):
            return _aligned(node, (0,), -rank, shape, facts)
        by_row = (0,) if by_token else (0, 3)
        return _aligned(node, by_row, -2, shape, facts) if axis == rank - 2 else None
    if op == "Expand":
        return _aligned(node, (0,), axis - rank, shape, facts, by_token=by_token)
    if op == "Transpose":
        return {0: permutation(node, rank)[axis]}
    if op in RESHAPES:
        return _reshaped(source, shape, axis)
    return _selection_axes(node, axis, source, shape, facts)


def _aligned(
    node: ir.Node,
    indices: range | tuple[int, ...],
    axis: int,
    shape: Shape,
    facts: Facts,
    *,
    by_token: bool = False,
) -> Axes | None:
    """The inputs that broadcasting lines up with `axis`, which counts from the end.

    Tokens are broadcast before they are packed, so there a namesake may also have a length of 1.
    """
    axes = {}
    for index in indices:
        if operand(node, index) is None:
            continue
        own = facts.shape(node.inputs[index])
        if own is None:
            return None
        if len(own) >= -axis and own[axis] != 1:
            symbols = facts.symbols
            is_namesake = by_token and symbols.nominal(own[axis]) == symbols.nominal(shape[axis])
            if not (is_namesake or symbols.same_when_broadcast(own[axis], shape[axis])):
                return None
            axes[index] = axis + len(own)
    return axes


def _product_axes(node: ir.Node, axis: int, shape: Shape, facts: Facts) -> Axes | None:
    rank = len(shape)
    if axis == rank - 1 or attribute(node, "transA"):
        return None
    if kind(node) == "ms.MatMulNBits":
        return {0: axis}
    if min(facts.rank(node.inputs[0]) or 0, facts.rank(node.inputs[1]) or 0) < 2:
        return None
    return _aligned(node, (0, 2) if axis == rank - 2 else (0, 1, 2), axis - rank, shape, facts)


def _reshaped(source: Shape, shape: Shape, axis: int) -> Axes | None:
    # The elements are as many, so it is enough that those on one side of the axis are.
    before, after = product(shape[:axis]), product(shape[axis + 1 :])
    for inner, size in enumerate(source):
        sides = product(source[:inner]) == before or product(source[inner + 1 :]) == after
        if size == shape[axis] and sides:
            return {0: inner}
    return None


def _selection_axes(
    node: ir.Node, axis: int, source: Shape, shape: Shape, facts: Facts
) -> Axes | None:
    op, rank = kind(node), len(shape)
    along = attribute(node, "axis", 0) % max(len(source), 1)
    if op == "Concat":
        return None if axis == along else dict.fromkeys(range(len(node.inputs)), axis)
    if op == "Split":
        return None if axis == along else {0: axis}
    if op == "Slice":
        cuts = slices(node, facts)
        return None if cuts is None or axis in cuts else {0: axis}
    if op == "Gather":
        added = rank - len(source) + 1
        if along <= axis < along + added:
            return {1: axis - along}
        return {0: axis if axis < along else axis - added + 1}
    return None
