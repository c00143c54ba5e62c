"""Removes work that changes nothing, or that is done twice."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import ANY_OP, Replacement, rule
from onnxfuse.engine.structure import Found, anything, result_of, structure_rule
from onnxfuse.graph import links
from onnxfuse.graph.bounds import uniform
from onnxfuse.graph.facts import FLOATS, Facts, scalar_of, tensor_of
from onnxfuse.graph.movement import slices
from onnxfuse.graph.nodes import kind, made_by, operand, operands
from onnxfuse.ops import DEQUANTIZE, QUANTIZE

# The second operand that leaves the first as it is.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}
_KEPT, _OTHER = anything(), anything()
_BINARY = result_of(_NEUTRAL, _KEPT, _OTHER)


def _does_nothing(node: ir.Node, facts: Facts) -> bool:
    before, after = facts[node.inputs[0]], facts[node.outputs[0]]
    same_shape = before.shape is not None and before.shape == after.shape
    match node.op_type:
        case "Identity":
            return True
        case "Cast":
            return before.dtype == after.dtype
        case "Dropout":
            inference = operand(node, 2) is None or scalar_of(node.inputs[2]) == 0
            return inference and facts.opset >= 7 and not any(map(links.is_used, node.outputs[1:]))
        case "Concat" | "Sum" | "Max" | "Min" | "Mean":
            return len(node.inputs) == 1
        case "Split":
            return len(node.outputs) == 1
        case "Pad":
            pads = facts.setting(node, "pads", 1)
            return bool(pads) and not any(pads or ())
        case "Slice":
            cuts = slices(node, facts)
            return same_shape and cuts is not None and all(cut[2] == 1 for cut in cuts.values())
    return same_shape


@rule("no-op", "Identity Cast Dropout Concat Sum Max Min Mean Split Pad Slice Expand Tile")
def no_op(node: ir.Node, build: Builder) -> Replacement:
    """An Identity, Cast, Dropout, Expand, Slice or Pad that changes nothing is removed."""
    return node.inputs[0] if _does_nothing(node, build.facts) else None


@rule("no-op", "CastLike")
def cast_like(node: ir.Node, build: Builder) -> Replacement:
    """CastLike becomes Cast, which does not keep its second operand alive."""
    x, other = operands(node)
    return None if node.attributes else build.cast(x, build.facts.dtype(other))


@structure_rule("neutral-operand", _BINARY)
def neutral_operand(found: Found, build: Builder) -> Replacement:
    """Adding 0, multiplying by 1 and the like are removed."""
    tensor = tensor_of(found[_OTHER])
    return None if tensor is not None and tensor.size > 1 else _without_neutral(found, build)


def _without_neutral(found: Found, build: Builder) -> Replacement:
    """A bias of zeros or a scale of ones goes only once the fusions have had their turn."""
    facts, kept, other = build.facts, found[_KEPT], found[_OTHER]
    if uniform(other, facts) != _NEUTRAL[found.node(_BINARY).op_type]:
        return None
    if facts.fits_into(other, facts.shape(kept)):
        return kept
    computed_mask = facts.dtype(found[_BINARY]) == ir.DataType.BOOL and tensor_of(other) is None
    return build.expand(kept, build.shape(other), other) if computed_mask else None


neutral_parameter = structure_rule("neutral-operand", _BINARY)(_without_neutral)


def _keeps_every_value(source: ir.DataType, middle: ir.DataType) -> bool:
    if source == ir.DataType.BOOL:
        return middle in FLOATS or middle.is_integer()
    if source in FLOATS:
        return middle in FLOATS and middle.bitwidth > source.bitwidth
    plain = (
        source.is_integer() and middle.is_integer() and min(source.bitwidth, middle.bitwidth) >= 8
    )
    return plain and bool(np.can_cast(source.numpy(), middle.numpy()))


@rule("cast-chain", "Cast")
def cast_chain(node: ir.Node, build: Builder) -> Replacement:
    """Two Casts become one where the first loses nothing."""
    first = made_by(node.inputs[0], "Cast")
    if first is None:
        return None
    x = operands(first)[0]
    source, middle, last = map(build.facts.dtype, (x, *first.outputs, *node.outputs))
    if source is None or middle is None or last is None or not _keeps_every_value(source, middle):
        return None
    return build.cast(x, last) if last in (source, *FLOATS, ir.DataType.BOOL) else None


@rule("implicit-broadcast", "Add Sub Mul Div Where")
def implicit_broadcast(node: ir.Node, build: Builder) -> Replacement:
    """An Expand goes where its reader would broadcast to the same shape anyway."""
    facts, inputs = build.facts, operands(node)
    for index, value in enumerate(inputs):
        expand = made_by(value, "Expand")
        if expand is None or facts.opset < 7:
            continue
        narrower = [*inputs[:index], operands(expand)[0], *inputs[index + 1 :]]
        shape = facts.symbols.broadcast_shapes(*map(build.shape, narrower))
        if shape == facts.shape(node.outputs[0]):
            build.rely_on(expand)
            return build.copy(node, narrower).outputs[0]
    return None


@rule("common-subexpression", ANY_OP)
def common_subexpression(node: ir.Node, build: Builder) -> Replacement:
    """Nodes that compute the same thing become one. Random ops and Q/DQ nodes never do."""
    if kind(node) in QUANTIZE | DEQUANTIZE:
        return None  # TensorRT and onnxruntime fuse a pair only into the one node that reads it.
    twin = build.workspace.twin(node, build.graph)
    if twin is node:
        return None
    build.rely_on(twin)
    return dict(zip(node.outputs, twin.outputs, strict=True))
