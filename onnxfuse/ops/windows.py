"""Ops that slide a window or a grid over an image: convolutions, pools, resampling and STFT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, divide, nonnegative
from onnxfuse.graph.facts import Fact, Facts, array_of, fixed
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.ops.definition import Results, Trait, define, like_input, need, shape_of
from onnxfuse.ops.layout import sizes_in
from onnxfuse.ops.spelling import Speller

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_RESIZE_WITH_SIZES_SINCE = 11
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
        elif attribute(node, "ceil_mode"):
            result.append(_rounded_up(size, reach, strides[i], pads[i], facts))
        else:
            result.append(_steps(size - reach, strides[i], facts, pooled="Pool" in node.op_type))
    return result


def _rounded_up(size: Dim, reach: int, stride: int, before: int, facts: Facts) -> Dim:
    """Runtimes differ on whether a last window counts that starts after the input."""
    if not isinstance(size, int) or size < reach:
        return facts.symbols.unknown()
    steps = -((reach - size) // stride)
    return steps + 1 if steps * stride < size + before else facts.symbols.unknown()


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


def pool(node: ir.Node, facts: Facts) -> list[Fact]:
    is_padded_by_rule = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    need(not (attribute(node, "ceil_mode") and is_padded_by_rule) or None)
    spatial = _windows(node, facts, tuple(attribute(node, "kernel_shape")))
    result = like_input(node, facts, (*shape_of(node, facts)[:2], *spatial))
    return [result, Fact(ir.DataType.INT64, result.shape)]


def spectrogram(node: ir.Node, facts: Facts) -> Fact:
    """onnxruntime refuses a signal that is shorter than one frame."""
    batch, length, *_ = shape_of(node, facts)
    (step,) = need(facts.ints(node.inputs[1]))
    has_window = operand(node, 2) is not None
    (frame,) = need(
        facts.ints(operand(node, 3)) or (fixed(shape_of(node, facts, 2)) if has_window else None)
    )
    need((step > 0 and frame > 0) or None)
    bins = frame // 2 + 1 if attribute(node, "onesided", 1) else frame
    frames = _steps(length - frame, step, facts, pooled=False)
    return like_input(node, facts, (batch, frames, bins, 2))


def scales_input(facts: Facts) -> int:
    return 1 if facts.opset < _RESIZE_WITH_SIZES_SINCE else 2


def scales_of(node: ir.Node, facts: Facts) -> Sequence[float] | None:
    """The factors of a Resize or an Upsample. None if they are computed, and none with sizes."""
    given = operand(node, scales_input(facts))
    if given is None:
        return list(attribute(node, "scales", ()))
    array = array_of(given)
    return None if array is None else list(array.flat)


def crops(resize: ir.Node) -> bool:
    return bool(attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize")


def stretches(resize: ir.Node) -> bool:
    return bool(attribute(resize, "keep_aspect_ratio_policy", "stretch") == "stretch")


def _scaled(size: Dim, scale: float, facts: Facts) -> Dim:
    """Runtimes multiply in float32 or in float64, so a size is known only where both agree."""
    if float(scale).is_integer():
        return size * int(scale)
    if isinstance(size, int) and int(size * float(scale)) == int(np.float32(size) * scale):
        return int(size * float(scale))
    return facts.symbols.unknown()


def resize(node: ir.Node, facts: Facts) -> Fact:
    dims, scales = list(shape_of(node, facts)), need(scales_of(node, facts))
    need((not crops(node) if scales else stretches(node)) or None)
    axes = attribute(node, "axes", range(len(dims)))
    for axis, setting in zip(axes, scales or sizes_in(operand(node, 3), facts), strict=True):
        dims[axis] = _scaled(dims[axis], setting, facts) if scales else setting  # type: ignore[arg-type,assignment]
    return like_input(node, facts, dims)


def resized_axes(node: ir.Node, facts: Facts) -> set[int] | None:
    """The axes that a Resize may scale. A scale above 1 can still leave a size as it is."""
    before, after = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])
    scales = scales_of(node, facts)
    if not before or not after or len(before) != len(after) or scales is None:
        return None
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    scaled = {axis for axis, scale in zip(axes, scales, strict=False) if scale != 1}
    return scaled | {axis for axis in axes if before[axis] != after[axis]}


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
define("STFT", spectrogram, attributes="onesided", inputs=4)
define("HannWindow HammingWindow BlackmanWindow", attributes="output_datatype periodic")
define("Upsample", resize, attributes="mode scales")
define(
    "Resize",
    resize,
    Trait.HALF_SAFE | Trait.BY_AXIS,
    """mode nearest_mode coordinate_transformation_mode cubic_coeff_a exclude_outside
    extrapolation_value antialias axes keep_aspect_ratio_policy""",
    inputs=4,
    per_axis=(1, 2, 3),
)
