"""Rotary position embeddings."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.formula import call, variable
from onnxfuse.engine.matching import Match, formula_rule
from onnxfuse.graph.facts import Facts, array_of, fixed
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.positions import operand_axes

X, COS, SIN = variable("x"), variable("cos"), variable("sin")
HALVES, PAIRS = call("rotate_halves", X), call("rotate_pairs", X)

_MAX_DEPTH = 12


def _repeats(
    value: ir.Value, axis: int, facts: Facts, *, pairs: bool, depth: int = 0
) -> list[ir.Node] | None:
    """The nodes that prove that both members of each rotated pair get the same number."""
    shape, node, table = facts.shape(value), value.producer(), array_of(value)
    width = fixed(shape and [shape[axis]])
    if not width or width[0] % 2 or depth > _MAX_DEPTH:
        return None
    if table is not None:
        rows = np.moveaxis(table, axis, 0)
        first, second = (rows[::2], rows[1::2]) if pairs else np.split(rows, 2)
        return [] if np.array_equal(first, second) else None
    if node is None or shape is None:
        return None
    if proof := _doubled(node, axis % len(shape), facts, pairs=pairs):
        return proof
    mapping = operand_axes(node, axis % len(shape), facts)
    if not mapping:
        return None
    proof = [node]
    for index, inner_axis in mapping.items():
        inner = _repeats(node.inputs[index], inner_axis, facts, pairs=pairs, depth=depth + 1)  # type: ignore[arg-type]
        if inner is None:
            return None
        proof += inner
    return proof


def _doubled(node: ir.Node, axis: int, facts: Facts, *, pairs: bool) -> list[ir.Node] | None:
    shape, source = facts.shape(node.outputs[0]) or (), facts.shape(node.inputs[0])
    if kind(node) == "Concat" and not pairs:
        twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        return [node] if twice and attribute(node, "axis") % len(shape) == axis else None
    if kind(node) == "Gather" and attribute(node, "axis", 0) % len(shape) == axis:
        picked = facts.rank(node.inputs[1]) == 1 and _repeats(
            operands(node)[1], 0, facts, pairs=pairs
        )
        return [node, *picked] if isinstance(picked, list) else None
    # A new axis of size 2, filled by repetition and then merged into the last.
    spread = (
        made_by(node.inputs[0], "Expand", "Tile", "Concat") if kind(node) == "Reshape" else None
    )
    if spread is None or not source or axis != len(shape) - 1 or len(source) < 2:
        return None
    inner, copies = facts.shape(spread.inputs[0]), -1 if pairs else -2
    if kind(spread) == "Concat" and len(set(spread.inputs)) > 1:
        return None
    merged = source[copies] == 2 and source[-2] * source[-1] == shape[-1]
    return (
        [node, spread]
        if merged and inner and len(inner) >= -copies and inner[copies] == 1
        else None
    )


@formula_rule("rotary", (HALVES, [X * COS + HALVES * SIN]), (PAIRS, [X * COS + PAIRS * SIN]))
def rotary(match: Match, build: Builder) -> ir.Value:
    """x·cos + rotate(x)·sin → RotaryEmbedding."""
    x, pairs = match[X], match.get(PAIRS) is not None
    build.target.choose(build.facts.dtype(x), "ms.RotaryEmbedding", "RotaryEmbedding")
    shape = build.shape(x)
    if len(shape) != 4:
        raise DeclinedError("it does not act on a tensor of batch, heads, positions and features")
    tables = []
    for table in (match[COS], match[SIN]):
        proof = _repeats(table, -1, build.facts, pairs=pairs)
        if proof is None or build.shape(table)[-1:] != shape[-1:] or len(build.shape(table)) > 4:
            raise DeclinedError(f"'{table.name}' may differ within a rotated pair")
        build.rely_on(*proof)
        (width,) = fixed(shape[-1:]) or (0,)
        half = (
            build.slice(table, -1, 0, width, 2) if pairs else build.slice(table, -1, 0, width // 2)
        )
        tables.append(build.with_rank(half, 4))
    shared = [
        axis
        for axis in (1, 2)
        if isinstance(shape[axis], int) and all(build.shape(table)[axis] == 1 for table in tables)
    ]
    if not shared:
        raise DeclinedError("its angles differ from head to head")
    for table in tables:
        x = build.expand(x, (*build.shape(table)[:-1], 1), table)
    return build.op("private.Rotary", x, *tables, heads_axis=shared[0], interleaved=int(pairs))


RULES = (rotary,)
