"""Ops that take statistics along axes: reductions, Softmax and the norms."""

from __future__ import annotations

from itertools import takewhile

import onnx_ir as ir

from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.ops.definition import (
    KNOWN_OPSETS,
    Results,
    Trait,
    define,
    like_input,
    need,
    same_shape,
    shape_of,
)
from onnxfuse.ops.spelling import DeclinedError, Speller

NORM = Trait.NORM | Trait.HALF_SAFE
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
GROUP_NORM_SINCE = 21
_STASH = {"stash_type": (FLOAT, DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)}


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
    result = Fact(
        facts.dtype(node.inputs[0]) or facts.dtype(node.inputs[2]), facts.shape(node.inputs[0])
    )
    return [result, Fact(), Fact(), result]


def embed_normalization(node: ir.Node, facts: Facts) -> list[Fact]:
    ids = facts.shape(node.inputs[0]) or (facts.symbols.unknown(), facts.symbols.unknown())
    result = Fact(facts.dtype(node.inputs[5]), ids + shape_of(node, facts, 2)[1:])
    return [result, Fact(ir.DataType.INT32, ids[:1]), result]


def in_arithmetic(
    build: Speller,
    inputs: list[ir.Value | None],
    axes: tuple[int, ...],
    epsilon: float,
    *,
    centred: bool,
    joinable: bool = True,
) -> ir.Value:
    """In the one spelling that onnxruntime joins into its own norm kernels at load, or not."""
    x, scale, bias = [*inputs, None, None][:3]
    assert x is not None
    dtype = build.facts.dtype(x)
    # The squares of a narrow type overflow early.
    wide = build.cast(x, dtype if dtype == DOUBLE else FLOAT)
    if centred:
        wide = build.op("Sub", wide, build.reduce("ReduceMean", wide, *axes))
    squares = (
        build.op("Pow", wide, build.like(2, wide)) if joinable else build.op("Mul", wide, wide)
    )
    power = build.reduce("ReduceMean", squares, *axes)
    deviation = build.op("Sqrt", build.op("Add", power, build.like(epsilon, wide)))
    y = build.cast(build.op("Div", wide, deviation), dtype)
    y = y if scale is None else build.op("Mul", y, scale)
    return y if bias is None else build.op("Add", y, bias)


def private_norm(node: ir.Node, build: Speller) -> Results:
    axes, epsilon = tuple(attribute(node, "axes")), attribute(node, "epsilon")
    centred, joinable = node.op_type == "LayerNorm", not attribute(node, "centre")
    return in_arithmetic(build, [*node.inputs], axes, epsilon, centred=centred, joinable=joinable)


def _spans(value: ir.Value, x: ir.Value, count: int, facts: Facts) -> bool:
    """Whether a scale or a bias has one number for each element of a row of `count` axes."""
    shape, sizes = facts.shape(value), facts.shape(x)
    if shape is None or len(shape) < count or any(size != 1 for size in shape[:-count]):
        return False
    # The kernels never broadcast x, so a parameter's size above 1 is also that of x.
    return all(
        (isinstance(shape[axis], int) and shape[axis] != 1)
        or (sizes and shape[axis] == sizes[axis])
        for axis in range(-count, 0)
    )


def _normed(
    build: Speller, inputs: list[ir.Value | None], count: int, epsilon: float, *, centred: bool
) -> ir.Value:
    """The private norm over the last axes. A parameter that broadcasts is applied after it."""
    x, *parameters = inputs
    assert x is not None
    inside = list(takewhile(lambda v: v is None or _spans(v, x, count, build.facts), parameters))
    op = "private.LayerNorm" if centred else "private.RMSNorm"
    y = build.op(op, x, *inside, axes=tuple(range(-count, 0)), epsilon=epsilon)
    for step, value in list(zip(("Mul", "Add"), parameters, strict=True))[len(inside) :]:
        y = y if value is None else build.op(step, y, value)
    return y


def trailing_norm(node: ir.Node, build: Speller) -> Results:
    (x, scale), axis = operands(node)[:2], attribute(node, "axis", -1)
    count = -axis if axis < 0 else len(build.shape(x)) - axis
    own, result = build.facts.dtype(x), build.facts.dtype(scale)
    centred = node.op_type == "LayerNormalization"
    if DOUBLE in (own, result, attribute(node, "stash_type")):
        dtype = DOUBLE
    else:
        dtype = result if result and (centred or own == result) else FLOAT
    inputs = [value and build.cast(value, dtype) for value in (x, scale, operand(node, 2))]
    y = _normed(build, inputs, count, attribute(node, "epsilon", 1e-5), centred=centred)
    return build.cast(y, result or (own if centred else None))


def _within_batch(skip: ir.Value, x: ir.Value, build: Speller) -> ir.Value:
    """The kernel never widens x. It reads a skip of another batch size round and round."""
    own, other = build.facts.shape(x) or (), build.facts.shape(skip) or ()
    if len(own) != 3 or len(other) != 3 or other[0] in (1, own[0]):
        return skip
    if not (build.can_read(own[0]) and build.can_read(other[0])):
        return skip  # Nothing in the model says that they may differ.
    batch = build.size(other[0], skip)
    is_empty = build.cast(build.op("Equal", batch, build.const(0)), ir.DataType.INT64)
    batch = build.op("Add", batch, is_empty)  # Mod refuses 0, even with nothing to divide.
    rows = build.op("Mod", build.arange(0, own[0], x), batch)
    return build.op("Gather", skip, rows)


def skip_norm(node: ir.Node, build: Speller) -> Results:
    centred = node.op_type == "SkipLayerNormalization"
    x, skip, scale = operands(node)[:3]
    skip = _within_batch(skip, x, build)
    if (bias := operand(node, 4 if centred else 3)) is not None:
        x = build.op("Add", x, bias)
    total = build.op("Add", x, skip)
    shift = operand(node, 3) if centred else None
    inputs = [build.cast(total, build.facts.dtype(total) or build.facts.dtype(scale)), scale, shift]
    normed = _normed(build, inputs, 1, attribute(node, "epsilon", 1e-12), centred=centred)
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


def by_instances(node: ir.Node, build: Speller) -> Results:
    """As PyTorch exports it, which runtimes know best."""
    (x, *parameters), groups = operands(node), attribute(node, "num_groups")
    if build.facts.dtype(x) not in (FLOAT, ir.DataType.FLOAT16):
        raise DeclinedError("InstanceNormalization has no kernel for its type")
    grouped = build.op("Reshape", x, build.const([0, groups, -1]))
    ones, zeros = (build.like([number] * groups, x) for number in (1, 0))
    epsilon = attribute(node, "epsilon", 1e-5)
    y = build.op("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon)
    y = build.op("Reshape", y, build.op("Shape", x))
    scale, bias = (build.unsqueeze(p, *range(1, len(build.shape(x)) - 1)) for p in parameters)
    return build.op("Add", build.op("Mul", y, scale), bias)


define(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""",
    reduction,
    Trait.REDUCTION | Trait.STATISTIC,
    "axes keepdims noop_with_empty_axes",
    inputs=2,
    flops=1,
)
define("GlobalAveragePool", None, Trait.STATISTIC, flops=1)
define("GlobalMaxPool", flops=1)
define("CumSum", same_shape, Trait.STATISTIC, "exclusive reverse", flops=1)
define("Softmax LogSoftmax", same_shape, Trait.STATISTIC | Trait.ALONG_AXIS, "axis", flops=5)
define("ArgMax ArgMin", None, Trait.ALONG_AXIS, "axis keepdims select_last_index")
define("Hardmax", attributes="axis")
define("LpNormalization", None, Trait.STATISTIC, "axis p")
define(
    "BatchNormalization",
    None,
    Trait.STATISTIC,
    "epsilon momentum",
    values={"spatial": (1,), "training_mode": (0,)},
    flops=2,
)
define("InstanceNormalization", same_shape, Trait.STATISTIC, "epsilon", flops=7)
define(
    "GroupNormalization",
    same_shape,
    Trait.STATISTIC,
    "epsilon num_groups",
    values={"stash_type": (FLOAT,)},
    opsets=range(GROUP_NORM_SINCE, KNOWN_OPSETS.stop),  # Before, it has one scale for each group.
    expansion=by_instances,
    flops=7,
)
define("private.GroupNorm", same_shape, attributes="epsilon num_groups", expansion=by_instances)

define(
    "private.LayerNorm private.RMSNorm",
    same_shape,
    NORM,
    "axes epsilon centre",
    expansion=private_norm,
)
for names, traits, inputs, flops in (
    ("LayerNormalization", NORM, 3, 7),
    ("ms.LayerNormalization", NORM | Trait.FUNCTION, 3, 7),
    ("RMSNormalization SimplifiedLayerNormalization", NORM, 2, 4),
    ("onnxfuse.RMSNorm", NORM | Trait.FUNCTION, 2, 4),
):
    define(
        names,
        normalization,
        traits,
        "axis epsilon",
        values=_STASH,
        inputs=inputs,
        expansion=trailing_norm,
        flops=flops,
    )
for names, inputs, flops in (
    ("ms.SkipLayerNormalization", 5, 8),
    ("ms.SkipSimplifiedLayerNormalization", 4, 5),
):
    define(
        names,
        skip_normalization,
        attributes="epsilon",
        inputs=inputs,
        outputs=4,
        expansion=skip_norm,
        flops=flops,
    )
define(
    "ms.EmbedLayerNormalization",
    embed_normalization,
    attributes="epsilon",
    values={"mask_index_type": (0, 1)},
    inputs=9,
    outputs=3,
    expansion=embedding,
)
