"""Ops that take statistics along axes: reductions, Softmax and the norms."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import Results, Trait, define, like_input, need, same_shape, shape_of
from onnxfuse.ops.spelling import Speller

NORM = Trait.NORM | Trait.HALF_SAFE


def reduction(node: ir.Node, facts: Facts) -> Fact:
    dims, axes = shape_of(node, facts), need(facts.reduced_axes(node))
    keep = attribute(node, "keepdims", 1)
    indexed = enumerate(dims, -len(dims))
    return like_input(
        node, facts, (1 if i in axes else d for i, d in indexed if keep or i not in axes)
    )


def normalization(node: ir.Node, facts: Facts) -> Fact:
    return Fact(facts.dtype(node.inputs[1]), facts.shape(node.inputs[0]))


def skip_normalization(node: ir.Node, facts: Facts) -> list[Fact]:
    result = same_shape(node, facts)
    return [result, Fact(), Fact(), result]


def embed_normalization(node: ir.Node, facts: Facts) -> list[Fact]:
    ids = shape_of(node, facts)
    result = Fact(facts.dtype(node.inputs[2]), ids + shape_of(node, facts, 2)[1:])
    return [result, Fact(ir.DataType.INT32, ids[:1]), result]


def in_arithmetic(
    build: Speller,
    inputs: list[ir.Value | None],
    axes: tuple[int, ...],
    epsilon: float,
    *,
    centred: bool,
) -> ir.Value:
    """In the one spelling that onnxruntime joins into its own norm kernels at load."""
    x, scale, bias = [*inputs, None, None][:3]
    assert x is not None
    dtype = build.facts.dtype(x)
    # The squares of a narrow type overflow early.
    wide = build.cast(x, dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT)
    if centred:
        wide = build.op("Sub", wide, build.reduce("ReduceMean", wide, *axes))
    power = build.reduce("ReduceMean", build.op("Pow", wide, build.like(2, wide)), *axes)
    deviation = build.op("Sqrt", build.op("Add", power, build.like(epsilon, wide)))
    y = build.cast(build.op("Div", wide, deviation), dtype)
    y = y if scale is None else build.op("Mul", y, scale)
    return y if bias is None else build.op("Add", y, bias)


def private_norm(node: ir.Node, build: Speller) -> Results:
    axes, epsilon = tuple(attribute(node, "axes")), attribute(node, "epsilon")
    return in_arithmetic(build, [*node.inputs], axes, epsilon, centred=node.op_type == "LayerNorm")


def trailing_norm(node: ir.Node, build: Speller) -> Results:
    op = "private.LayerNorm" if node.op_type == "LayerNormalization" else "private.RMSNorm"
    x, axis = operands(node)[0], attribute(node, "axis", -1)
    axes = tuple(range(axis if axis < 0 else axis - len(build.shape(x)), 0))
    scale, bias = (
        value and build.cast(value, build.facts.dtype(x) or build.facts.dtype(value))
        for value in (operand(node, 1), operand(node, 2))
    )
    y = build.op(op, x, scale, bias, axes=axes, epsilon=attribute(node, "epsilon", 1e-5))
    return build.cast(y, build.facts.dtype(node.inputs[1])) if build.facts.dtype(x) else y


def skip_norm(node: ir.Node, build: Speller) -> Results:
    centred = node.op_type == "SkipLayerNormalization"
    x, skip, scale = operands(node)[:3]
    if (bias := operand(node, 4 if centred else 3)) is not None:
        x = build.op("Add", x, bias)
    total = build.op("Add", x, skip)
    op, shift = ("private.LayerNorm", operand(node, 3)) if centred else ("private.RMSNorm", None)
    normed = build.op(
        op, total, scale, shift, axes=(-1,), epsilon=attribute(node, "epsilon", 1e-12)
    )
    return normed, None, None, total


def embedding(node: ir.Node, build: Speller) -> Results:
    ids, segments, words, places, kinds, scale, bias, mask, positions = (
        operand(node, i) for i in range(9)
    )
    assert ids is not None
    if positions is None:
        positions = build.arange(0, build.shape(ids)[1], ids)
    total = build.op("Add", build.op("Gather", words, ids), build.op("Gather", places, positions))
    if segments is not None:
        total = build.op("Add", total, build.op("Gather", kinds, segments))
    epsilon = attribute(node, "epsilon", 1e-12)
    normed = build.op("private.LayerNorm", total, scale, bias, axes=(-1,), epsilon=epsilon)
    zero = build.const(0, ir.DataType.INT32)
    real = (
        build.op("Mul", ids, zero) if mask is None else build.op("Equal", mask, build.like(1, mask))
    )
    lengths = build.reduce("ReduceSum", build.cast(real, ir.DataType.INT32), 1, keep=False)
    return normed, lengths, total


define(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""",
    reduction,
    Trait.REDUCTION | Trait.STATISTIC,
    "axes keepdims noop_with_empty_axes",
    flops=1,
)
define("GlobalAveragePool", None, Trait.STATISTIC, flops=1)
define("GlobalMaxPool", flops=1)
define("CumSum", same_shape, Trait.STATISTIC, "exclusive reverse", flops=1)
define("Softmax LogSoftmax", same_shape, Trait.STATISTIC, "axis", flops=5)
define("Hardmax", attributes="axis")
define("LpNormalization", None, Trait.STATISTIC, "axis p")
define(
    "BatchNormalization", None, Trait.STATISTIC, "epsilon momentum spatial training_mode", flops=2
)
define("InstanceNormalization", same_shape, Trait.STATISTIC, "epsilon", flops=7)
define("GroupNormalization", None, Trait.STATISTIC, "epsilon num_groups stash_type", flops=7)

define(
    "private.LayerNorm private.RMSNorm", same_shape, NORM, "axes epsilon", expansion=private_norm
)
for names, traits, flops in (
    ("LayerNormalization", NORM, 7),
    ("ms.LayerNormalization", NORM | Trait.FUNCTION, 7),
    ("RMSNormalization SimplifiedLayerNormalization", NORM, 4),
    ("onnxfuse.RMSNorm", NORM | Trait.FUNCTION, 4),
):
    settings = "axis epsilon stash_type"
    define(names, normalization, traits, settings, outputs=1, expansion=trailing_norm, flops=flops)
for names, flops in (("ms.SkipLayerNormalization", 8), ("ms.SkipSimplifiedLayerNormalization", 5)):
    define(names, skip_normalization, attributes="epsilon", expansion=skip_norm, flops=flops)
define(
    "ms.EmbedLayerNormalization",
    embed_normalization,
    attributes="epsilon mask_index_type",
    expansion=embedding,
)
