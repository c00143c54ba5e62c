"""Padding before a convolution, and the activation after it."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.bounds import lowest
from onnxfuse.graph.facts import scalar_of
from onnxfuse.graph.nodes import attribute, made_by, operand


@rule("fold-pad", "Conv ConvTranspose")
def fold_pad(conv: ir.Node, build: Builder) -> Replacement:
    """A Pad with zeros goes into the pads of the convolution that reads it."""
    pad, rank = made_by(conv.inputs[0], "Pad"), build.facts.rank(conv.inputs[1])
    if pad is None or rank is None or attribute(pad, "mode", "constant") != "constant":
        return None
    fill = attribute(pad, "value", 0) if operand(pad, 2) is None else scalar_of(pad.inputs[2])
    written, axes = build.facts.setting(pad, "pads", 1), build.facts.setting(pad, "axes", 3)
    if fill != 0 or not written or axes is None or min(written) < 0:
        return None
    if "SAME" in attribute(conv, "auto_pad", "") or "output_shape" in conv.attributes:
        return None
    axes = [axis % rank for axis in axes or range(rank)]
    if len(written) != 2 * len(axes):
        return None
    sides = [dict(zip(axes, written[start:], strict=False)) for start in (0, len(axes))]
    if any(side.get(axis) for side in sides for axis in (0, 1)):
        return None
    extra = [side.get(axis, 0) for side in sides for axis in range(2, rank)]
    if conv.op_type == "ConvTranspose":
        # Its pads crop the output, which each added zero lengthens by one stride.
        strides = attribute(conv, "strides", [1] * (rank - 2))
        extra = [-count * stride for count, stride in zip(extra, [*strides, *strides], strict=True)]
    pads = [a + b for a, b in zip(attribute(conv, "pads", [0] * len(extra)), extra, strict=True)]
    if min(pads) < 0:
        return None
    build.claim(conv)
    return build.copy(conv, [pad.inputs[0], *conv.inputs[1:]], pads=pads, auto_pad=None).outputs[0]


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
