"""Equal forms that reach faster kernels in onnxruntime's CPU provider."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, fixed, tensor_of
from onnxfuse.graph.movement import RESHAPES, before_layout
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.ops import ELEMENTWISE
from onnxfuse.targets.attention_operands import is_fed

# The blocked kernels take channels in groups of this many.
_BLOCK = 8
_MAX_READERS = 8


def _is_tunable(node: ir.Node, build: Builder) -> bool:
    plain = build.facts.dtype(node.outputs[0]) == ir.DataType.FLOAT and not in_quantized_group(node)
    return plain and build.target.is_tuned_for_cpu


@rule("residual-sum", "Add")
def residual_sum(node: ir.Node, build: Builder) -> Replacement:
    """The Add before a LayerNorm becomes Sum, or onnxruntime would join them in a slower kernel."""
    result = node.outputs[0]
    if (
        not _is_tunable(node, build)
        or links.use_count(result) > _MAX_READERS
        or build.facts.opset < 8
    ):
        return None
    normed = any(each.op_type == "LayerNormalization" for each in links.readers(result))
    residual = all(build.facts.rank(value) == 3 for value in node.inputs)
    return build.op("Sum", *node.inputs) if normed and residual else None


@rule("query-scale", "private.Attention")
def query_scale(node: ir.Node, build: Builder) -> Replacement:
    """Attention on a cache has its query scaled first, which reaches the kernel for one row."""
    scale, is_step = attribute(node, "scale"), is_fed(operands(node)[1])
    if not is_step or is_fed(operands(node)[0]) or scale == 1 or attribute(node, "groups", 1) > 1:
        return None
    if not _is_tunable(node, build):
        return None
    query, chain = before_layout(operands(node)[0])
    query = build.op("Mul", query, build.like(scale, query))
    for each in chain:
        query = build.copy(each, [query, *each.inputs[1:]]).outputs[0]
    return build.copy(node, [query, *node.inputs[1:]], scale=1.0).outputs[0]


@rule("conv-2d", "Conv")
def conv_2d(node: ir.Node, build: Builder) -> Replacement:
    """A 1-D convolution becomes a 2-D one of height 1, which has blocked kernels."""
    x, weight = operands(node)[:2]
    shape = fixed(build.facts.shape(weight))
    if not shape or len(shape) != 3 or build.facts.rank(x) != 3 or not _is_tunable(node, build):
        return None
    if tensor_of(weight) is None or links.use_count(weight) > 1:
        return None
    if shape[0] % _BLOCK or shape[1] % _BLOCK or shape[2] == 1:
        return None
    settings = {
        name: [1, *numbers]
        for name in ("kernel_shape", "strides", "dilations")
        if (numbers := attribute(node, name))
    }
    if pads := attribute(node, "pads"):
        settings["pads"] = [0, pads[0], 0, pads[1]]
    inputs = build.unsqueeze(x, 2), build.unsqueeze(weight, 2), operand(node, 2)
    return build.squeeze(build.copy(node, inputs, **settings).outputs[0], 2)


def _with_height(value: ir.Value | None, facts: Facts) -> ir.Value | None:
    """The [batch, channels, 1, length] tensor that `value` was squeezed from."""
    node, shape = made_by(value, *RESHAPES), facts.shape(value)
    if node is None or shape is None or len(shape) != 3:
        return None
    return node.inputs[0] if facts.shape(node.inputs[0]) == (*shape[:2], 1, shape[2]) else None


@rule("conv-2d", ELEMENTWISE)
def stay_2d(node: ir.Node, build: Builder) -> Replacement:
    """Elementwise work after such a convolution stays 2-D, so that its layout stays blocked."""
    facts, tall = build.facts, [_with_height(value, build.facts) for value in node.inputs]
    if not any(tall) or facts.rank(node.outputs[0]) != 3 or not _is_tunable(node, build):
        return None
    if not any(made_by(each, "Conv", "ms.FusedConv", *ELEMENTWISE) for each in tall) or kind(
        node
    ) in ("ms.BiasGelu", "ms.FastGelu"):
        return None
    inputs = [
        ready
        or (value if value is None or len(build.shape(value)) < 2 else build.unsqueeze(value, -2))
        for value, ready in zip(node.inputs, tall, strict=True)
    ]
    copy = build.copy(node, inputs)
    return build.squeeze(copy.outputs[0], 2)


@rule("sibling-products", "MatMul")
def sibling_products(node: ir.Node, build: Builder) -> Replacement:
    """Weight products on one input become one product and a Split."""
    x = operands(node)[0]
    if "sibling-products" not in build.target.alternatives or links.use_count(x) > _MAX_READERS:
        return None
    siblings = [
        each
        for each in links.readers(x)
        if kind(each) == "MatMul" and each.graph is node.graph and each.inputs[0] is x
        if tensor_of(each.inputs[1]) is not None and links.use_count(operands(each)[1]) == 1
        if build.facts.rank(each.inputs[1]) == 2 and _is_tunable(each, build)
    ]
    if len(siblings) < 2 or node not in siblings:
        return None
    tensors = [tensor for each in siblings if (tensor := tensor_of(each.inputs[1])) is not None]
    depth, widths = tensors[0].shape.numpy()[0], [tensor.shape.numpy()[1] for tensor in tensors]
    joined = build.weight(
        lambda: np.hstack([t.numpy() for t in tensors]), operands(node)[1], (depth, sum(widths))
    )
    parts = build.split(build.op("MatMul", x, joined), -1, widths)
    return {each.outputs[0]: part for each, part in zip(siblings, parts, strict=True)}


RULES = (conv_2d, stay_2d, sibling_products)
