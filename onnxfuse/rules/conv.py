"""Padding before a convolution or a pool, and the activation after a convolution."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.bounds import bounds, lowest
from onnxfuse.graph.facts import FLOATS, Facts, scalar_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import attribute, made_by, operand, operands
from onnxfuse.ops import UNARY
from onnxfuse.rules.simplify.clamps import clamp_of
from onnxfuse.runtimes.features import Feature

_NEVER_NEGATIVE = ("Sigmoid", "HardSigmoid", "Exp", "Softplus", "Softmax")


def _spatial_pads(pad: ir.Node, rank: int, facts: Facts) -> list[int] | None:
    """As a window's `pads` list them, if the Pad only adds, and not to the batch or channels."""
    written, axes = facts.setting(pad, "pads", 1), facts.setting(pad, "axes", 3)
    if not written or axes is None or min(written) < 0:
        return None
    axes = [axis % rank for axis in axes or range(rank)]
    sides = [dict(zip(axes, written[start:], strict=False)) for start in (0, len(axes))]
    if len(written) != 2 * len(axes) or any(side.get(axis) for side in sides for axis in (0, 1)):
        return None
    return [side.get(axis, 0) for side in sides for axis in range(2, rank)]


def _fill(pad: ir.Node) -> float | None:
    if attribute(pad, "mode", "constant") != "constant":
        return None
    return attribute(pad, "value", 0) if operand(pad, 2) is None else scalar_of(pad.inputs[2])


@rule("fold-pad", "Conv ConvTranspose")
def fold_pad(conv: ir.Node, build: Builder) -> Replacement:
    """A Pad goes into the pads of the convolution or the pool that reads it."""
    pad, rank = made_by(conv.inputs[0], "Pad"), build.facts.rank(conv.inputs[1])
    extra = _spatial_pads(pad, rank, build.facts) if pad and rank else None
    if pad is None or rank is None or extra is None or _fill(pad) != 0:
        return None
    if "SAME" in attribute(conv, "auto_pad", "") or "output_shape" in conv.attributes:
        return None
    if conv.op_type == "ConvTranspose":
        # Its pads crop the output, which each added zero lengthens by one stride.
        strides = attribute(conv, "strides", [1] * (rank - 2))
        extra = [-count * stride for count, stride in zip(extra, [*strides, *strides], strict=True)]
    pads = [a + b for a, b in zip(attribute(conv, "pads", [0] * len(extra)), extra, strict=True)]
    if min(pads) < 0:
        return None
    build.claim(conv)
    return build.copy(conv, [pad.inputs[0], *conv.inputs[1:]], pads=pads, auto_pad=None).outputs[0]


def _never_wins(pad: ir.Node, build: Builder) -> bool:
    """Whether no added element exceeds all the real ones of its window."""
    facts, x, fill = build.facts, operands(pad)[0], _fill(pad)
    while step := made_by(x, *LAYOUT, "MaxPool", "Slice"):
        build.rely_on(step)
        x = operands(step)[0]
    build.rely_on(*filter(None, [x.producer()]))
    clamp, dtype = clamp_of(x.producer(), facts), facts.dtype(x)
    floor = clamp.low if clamp else 0 if made_by(x, *_NEVER_NEGATIVE) else bounds(x, facts)[0]
    if dtype and dtype in FLOATS:
        floor = max(floor, lowest(dtype))  # The kernel starts from there too.
    return attribute(pad, "mode") == "edge" or (fill is not None and fill <= floor)


def _is_never_empty(x: ir.Value, axis: int, build: Builder) -> bool:
    """A convolution fails before it gives an empty image."""
    size = build.shape(x)[axis]
    while step := made_by(x, *UNARY, "Add", "Mul", "Clip", "BatchNormalization"):
        x = operands(step)[0]
    is_convolved = made_by(x, "Conv") and build.shape(x)[axis:][:1] == (size,)
    return bool(is_convolved) or build.facts.symbols.is_positive(size)


@rule("fold-pad", "AveragePool MaxPool")
def fold_pad_into_pool(pool: ir.Node, build: Builder) -> Replacement:
    """A pool's own padding can count as zeros in an average, and never as a maximum."""
    pad, kernel = made_by(pool.inputs[0], "Pad"), attribute(pool, "kernel_shape")
    extra = _spatial_pads(pad, len(kernel) + 2, build.facts) if pad else None
    if pad is None or extra is None or "SAME" in attribute(pool, "auto_pad", ""):
        return None
    own, is_average = attribute(pool, "pads", [0] * len(extra)), pool.op_type == "AveragePool"
    pads = [a + b for a, b in zip(own, extra, strict=True)]
    # Each window must hold a real element, and with ceil_mode the last one depends on the pads.
    if any(count >= width for count, width in zip(pads, [*kernel, *kernel], strict=True)):
        return None
    rounds_up = attribute(pool, "ceil_mode") and max(attribute(pool, "strides", [1])) > 1
    if rounds_up or max(attribute(pool, "dilations", [1])) > 1:
        return None
    # A pool refuses an empty input, which the Pad would have filled.
    padded_axes = {2 + index % len(kernel) for index, count in enumerate(extra) if count}
    is_filled = all(_is_never_empty(operands(pad)[0], axis, build) for axis in padded_axes)
    if not is_filled and attribute(pad, "mode") != "edge":
        return None
    if is_average and (_fill(pad) != 0 or (any(own) and not attribute(pool, "count_include_pad"))):
        return None
    if is_average and not build.target.allows(Feature.COUNTED_PADDING):
        return None
    if not is_average and not _never_wins(pad, build):
        return None
    build.claim(pool)
    build.rely_on(pad)
    settings = {"pads": pads, "auto_pad": None, "count_include_pad": 1 if is_average else None}
    return build.copy(pool, pad.inputs[:1], **settings).outputs[0]


def _parameters(node: ir.Node) -> list[float | None]:
    match node.op_type:
        case "LeakyRelu":
            return [attribute(node, "alpha", 0.01)]
        case "HardSigmoid":
            return [attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)]
        case "HardSwish":
            return [1 / 6, 0.5]
        case "Clip":
            ends = (("min", 1, lowest(ir.DataType.FLOAT)), ("max", 2, -lowest(ir.DataType.FLOAT)))
            return [
                attribute(node, name, end)
                if operand(node, index) is None
                else scalar_of(node.inputs[index])
                for name, index, end in ends
            ]
    return []


@rule(
    "conv-activation",
    "Relu Tanh Sigmoid LeakyRelu Clip HardSigmoid HardSwish private.HardSwish",
    role="fusion",
)
def conv_activation(node: ir.Node, build: Builder) -> Replacement:
    """Conv and then Relu, Clip, HardSwish or the like → FusedConv."""
    conv, parameters = made_by(node.inputs[0], "Conv"), _parameters(node)
    if conv is None or None in parameters:
        return None
    # onnxruntime joins the others by itself at load, and other runtimes may have no FusedConv.
    if build.target.functions and node.op_type != "HardSwish":
        return None
    build.claim(conv, node)
    build.target.choose(build.facts.dtype(node.outputs[0]), "ms.FusedConv")
    settings = {name: found.value for name, found in conv.attributes.items()}
    settings |= {"activation": node.op_type, "activation_params": parameters or None}
    return build.op("private.ActivatedConv", *conv.inputs, **settings)
