"""Ops that slide a window or a grid over an image: convolutions, pools and resampling."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, divide, nonnegative
from onnxfuse.graph.facts import Fact, Facts, fixed
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.ops.definition import Results, Trait, define, like_input, need, shape_of
from onnxfuse.ops.spelling import Speller

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _windows(node: ir.Node, facts: Facts, kernel: Shape) -> list[Dim]:
    """The spatial size of a convolution or a pool."""
    count, sizes = len(kernel), shape_of(node, facts)[2:]
    padding = attribute(node, "auto_pad", "NOTSET")
    pads = (padding == "NOTSET" and attribute(node, "pads")) or [0] * 2 * count
    strides = attribute(node, "strides", [1] * count)
    dilations = attribute(node, "dilations", [1] * count)
    extra = attribute(node, "output_padding", [0] * count)
    result = []
    for i, (size, width) in enumerate(zip(sizes, need(fixed(kernel)), strict=True)):
        reach = dilations[i] * (width - 1) + 1 - pads[i] - pads[i + count]
        if node.op_type == "ConvTranspose":
            need((padding in ("NOTSET", "VALID") and "output_shape" not in node.attributes) or None)
            result.append(strides[i] * (size - 1) + reach + extra[i])
        elif padding.startswith("SAME"):
            # onnxruntime pads as if there were no dilation, and the spec does not.
            plain = facts.symbols.floor_divide(size + strides[i] - 1, strides[i])
            result.append(plain if dilations[i] == 1 else facts.symbols.unknown())
        else:
            result.append(_steps(size - reach, strides[i], facts, pooled="Pool" in node.op_type))
    return result


def _pool_steps(room: int, stride: int) -> int:
    """onnxruntime rounds towards 0, so that a window longer than the input can give one result."""
    return max(int(room / stride) + 1, 0)


def _steps(room: Dim, stride: int, facts: Facts, *, pooled: bool) -> Dim:
    """How many places a window has that can move by `room`. A convolution refuses less than 0."""
    if not pooled or nonnegative(room) or divide(room, stride) is not None:
        return facts.symbols.floor_divide(room + stride, stride)
    if isinstance(room, int):
        return facts.symbols.unknown()  # Runtimes disagree, so the size is not folded.
    return facts.symbols.derived(_pool_steps, room, stride)


def convolution(node: ir.Node, facts: Facts) -> Fact:
    weight = shape_of(node, facts, 1)
    transposed = node.op_type == "ConvTranspose"
    channels = weight[1] * attribute(node, "group", 1) if transposed else weight[0]
    spatial = _windows(node, facts, weight[2:])
    return like_input(node, facts, (shape_of(node, facts)[0], channels, *spatial))


def pool(node: ir.Node, facts: Facts) -> Fact:
    need((not attribute(node, "ceil_mode") and len(node.outputs) == 1) or None)
    spatial = _windows(node, facts, tuple(attribute(node, "kernel_shape")))
    return like_input(node, facts, (*shape_of(node, facts)[:2], *spatial))


def activated_convolution(node: ir.Node, build: Speller) -> Results:
    settings: dict[str, Any] = {name: found.value for name, found in node.attributes.items()}
    name = settings.pop("activation", "HardSwish" if node.op_type == "ConvHardSwish" else None)
    numbers = settings.pop("activation_params", ())
    y = build.op("Conv", *node.inputs[:3], **settings)
    y = y if operand(node, 3) is None else build.op("Add", y, node.inputs[3])
    if name == "Clip":
        low, high = (build.like(number, y) for number in numbers)
        return build.op("Min", build.op("Max", y, low), high)
    if name == "HardSwish":
        return build.op("Mul", y, build.op("HardSigmoid", y, alpha=1 / 6, beta=0.5))
    parameters = dict(zip(_PARAMETERS.get(name, ()), numbers, strict=False))
    return build.op(name, y, **parameters) if name else y


define("Conv", convolution, Trait.PRODUCT, f"{_WINDOW} group", inputs=3)
define(
    "ConvTranspose",
    convolution,
    Trait.PRODUCT,
    f"{_WINDOW} group output_padding output_shape",
    inputs=3,
)
define(
    "private.ActivatedConv ms.FusedConv",
    convolution,
    attributes=f"{_WINDOW} group activation_params",
    values={"activation": ("Relu", "Tanh", "Sigmoid", "Clip", "HardSwish", *_PARAMETERS)},
    inputs=4,
    expansion=activated_convolution,
)
define(
    "onnxfuse.ConvHardSwish",
    convolution,
    Trait.FUNCTION,
    f"{_WINDOW} group",
    expansion=activated_convolution,
)
define("MaxPool", pool, Trait.MOVEMENT, f"{_WINDOW} ceil_mode storage_order")
define("AveragePool", pool, Trait.HALF_SAFE, f"{_WINDOW} ceil_mode count_include_pad")
define("Upsample", attributes="mode scales")
define(
    "Resize",
    None,
    Trait.HALF_SAFE,
    """mode nearest_mode coordinate_transformation_mode cubic_coeff_a exclude_outside
    extrapolation_value antialias axes keep_aspect_ratio_policy""",
    inputs=4,
)
