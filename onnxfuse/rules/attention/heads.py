"""Recovers the heads of a recognised attention, so that its kernel does no needless copying."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.upstream import Lengths, resized_early
from onnxfuse.graph.dims import divide, padded
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.rules.attention.scores import regrouped
from onnxfuse.targets.attention_operands import is_fed


def _repeated(value: ir.Value, facts: Facts) -> tuple[ir.Value, int] | None:
    """The tensor whose heads `value` holds several times each, side by side, and how many times."""
    merge = made_by(value, "Reshape")
    spread = made_by(merge.inputs[0] if merge else value, "Expand", "Tile")
    shape = facts.shape(value)
    if spread is None or shape is None or len(shape) != 4:
        return None
    source, wide = facts.shape(spread.inputs[0]), facts.shape(spread.outputs[0])
    if source is None or wide is None or len(wide) < 4:
        return None
    copies, lead = wide[-3], wide[:-3]
    if padded(source, len(wide)) != (*lead, 1, *wide[-2:]) or not isinstance(copies, int):
        return None
    in_place = (wide[0], *wide[-2:]) == (shape[0], *shape[2:]) and len(lead) <= 2
    return (operands(spread)[0], copies) if in_place and copies > 1 else None


@rule("grouped-heads", "private.Attention")
def grouped_heads(node: ir.Node, build: Builder) -> Replacement:
    """Keys and values that several heads share are not repeated."""
    query, key, value = operands(node)[:3]
    found = [_repeated(each, build.facts) for each in (key, value)]
    if found[0] is None or found[1] is None or found[0][1] != found[1][1]:
        return None
    groups, heads = found[0][1], build.shape(key)[1]
    if attribute(node, "groups") or not isinstance(heads, int) or build.shape(value)[1] != heads:
        return None
    if len(build.shape(node.outputs[0])) != 4 or build.shape(query)[-3:-2] != (heads,):
        return None
    shared = [
        build.reshape(source, (build.shape(full)[0], heads // groups, *build.shape(full)[2:]))
        for (source, _), full in ((found[0], key), (found[1], value))
    ]
    return build.copy(node, [query, *shared, operand(node, 3)], groups=groups).outputs[0]


@rule("heads-in-batch", "private.Attention")
def heads_in_batch(node: ir.Node, build: Builder) -> Replacement:
    """Heads that were folded into the batch get their own axis back."""
    query, mask = operands(node)[0], operand(node, 3)
    shape, fold = build.shape(node.outputs[0]), query.producer()
    # A mask may stretch the query, and a scale may be one that the kernel cannot take.
    while fold is not None and kind(fold) in ("Expand", "Mul"):
        fold = fold.inputs[0].producer() if fold.inputs[0] else None
    if len(shape) != 3 or fold is None or kind(fold) not in ("Reshape", "Transpose"):
        return None
    if kind(fold) == "Transpose":
        fold = made_by(fold.inputs[0], "Reshape")
    source = fold and build.facts.shape(fold.inputs[0])
    if not source or not isinstance(size := build.shape(query)[-1], int):
        return None
    heads = source[1] if len(source) == 4 else divide(source[-1], size)
    batch = divide(shape[0], heads) if isinstance(heads, int) and heads > 1 else None
    if batch is None or heads is None:
        return None
    unfolded = (batch, heads, *shape[1:])
    inputs = [regrouped(value, shape, unfolded, build, query) for value in operands(node)[:3]]
    if mask is not None and padded(build.shape(mask), 3)[0] != 1:
        mask = regrouped(mask, shape, unfolded, build, query)
    return build.reshape(build.copy(node, [*inputs, mask]).outputs[0], shape)


@rule("stretched-tokens", "private.Attention")
def stretched_tokens(node: ir.Node, build: Builder) -> Replacement:
    """Tokens that a mask may stretch, as one sentence under several masks, are repeated once."""
    facts, mask, result = build.facts, operand(node, 3), build.shape(node.outputs[0])
    widened = made_by(node.inputs[0], "Expand")
    uses = [(widened or node, 0), (node, 1), (node, 2)]
    parts = [operands(reader)[index] for reader, index in uses]
    shapes = [build.shape(x) for x in parts]
    (tokens, *others) = {(len(shape), shape[0], shape[-2]) for shape in shapes}
    if mask is None or others or not 2 < tokens[0] == len(result) or any(map(is_fed, parts)):
        return None
    # Equal keys under one column of the mask weigh as much as one of them.
    wanted = {axis: result[axis] for axis in (0, tokens[0] - 2) if shapes[0][axis] != result[axis]}
    own = padded(build.shape(mask), len(result))
    usual = {(facts.nominal(x) or ())[:-1] for x in (parts[0], node.outputs[0])}
    by_mask = facts.symbols.broadcast_shapes(shapes[0], (*own[:-1], 1))
    is_masks_doing = by_mask == (*result[:-1], build.shape(node.inputs[0])[-1])
    if not wanted or len(usual) > 1 or not is_masks_doing:
        return None
    # By the mask's own sizes, so that the result is there to read the common ones from.
    of_mask = {size: own[axis] for axis, size in wanted.items()}

    def stretched(x: ir.Value, lengths: Lengths) -> ir.Value:
        sizes = [of_mask.get(lengths.get(axis, 1), 1) for axis in range(len(build.shape(x)))]
        return build.expand(x, sizes, x, mask)

    inputs = resized_early(dict.fromkeys(uses, wanted), stretched, build)
    return build.copy(node, [*inputs, mask]).outputs[0]
