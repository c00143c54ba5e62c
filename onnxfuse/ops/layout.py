"""Ops that move, select or create elements."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.dims import (
    ENDLESS,
    Dim,
    Poly,
    Shape,
    copies_another_size,
    divide,
    nonnegative,
    product,
)
from onnxfuse.graph.facts import MAX_DATA, WHOLE_FLOATS, Fact, Facts, as_data, fixed, scalar_of
from onnxfuse.graph.movement import permutation, slice_range, slices
from onnxfuse.graph.nodes import attribute, operand
from onnxfuse.ops.definition import Trait, define, like_input, need, same_shape, shape_of

INT64 = ir.DataType.INT64


def sizes_in(value: ir.Value | None, facts: Facts) -> list[Dim]:
    """The elements of a shape tensor, with a symbol for each that is not known."""
    dims = facts.dims(value)
    if dims is not None:
        return dims
    (length,) = need(fixed(facts.shape(value)))
    need(length <= MAX_DATA or None)
    return [facts.symbols.unknown((value, index)) for index in range(length)]


def shape(node: ir.Node, facts: Facts) -> Fact:
    if facts.shape(node.inputs[0]) is None:
        return Fact(INT64, (facts.symbols.unknown(),))
    dims = shape_of(node, facts)[attribute(node, "start") : attribute(node, "end")]
    return Fact(INT64, (len(dims),), as_data(dims))


def size(node: ir.Node, facts: Facts) -> Fact:
    return Fact(INT64, (), as_data(product(shape_of(node, facts))))


def _is_length(dim: Dim, lengths: Shape) -> bool:
    """Whether a computed number is a product of sizes, and so cannot be -1."""
    for length in (each for each in lengths if not nonnegative(each)):
        rest = divide(dim, length)
        dim = dim if rest is None else rest
    return nonnegative(dim)


def _is_taken_as_written(target: Shape, source: Shape | None, facts: Facts) -> bool:
    """Around attention, a computed 0 is assumed to copy nothing. See docs/parity.md."""
    if not facts.has_attention or source is None or -1 not in target:
        return facts.has_attention
    wanted, given = (tuple(map(facts.symbols.nominal, each)) for each in (target, source))
    return wanted[-2:] == given[-2:] or not any(
        copies_another_size(axis, wanted, given) for axis in range(len(wanted))
    )


def _unless_zero(size: int, copied: int) -> int:
    return size or copied


def _spells_sliced_axis(axis: int, target: Shape, source: Shape, facts: Facts) -> bool:
    """Whether the target gives a sliced axis its length as exporters compute that, unclamped.

    Where the Slice leaves nothing, that is 0, which copies the length, or -1, which infers it.
    """
    own, symbols = source[axis], facts.symbols
    if clamp := symbols.operands(own, min):
        size, start, end, step = clamp[0], 0, clamp[1], 1
    elif cut := symbols.operands(own, _slice_length):
        size, start, end, step = cut  # type: ignore[assignment]
    else:
        return False
    if step != 1 or not isinstance(end, int) or not isinstance(start, int) or start < 0:
        return False
    if 0 <= end < ENDLESS:
        # A longer axis would leave too few elements for the target.
        others = (product(dims[:axis] + dims[axis + 1 :]) for dims in (target, source))
        if end < WHOLE_FLOATS or facts.may_be_long(size) or len({*others}) > 1:
            return False
    return target[axis] == size + min(end, 0) - start


def reshape(node: ir.Node, facts: Facts) -> Fact:
    source, symbols = facts.shape(node.inputs[0]), facts.symbols
    dims = sizes_in(node.inputs[1], facts)
    opaque, target = facts.dims(node.inputs[1]) is None, tuple(dims)
    copying = not attribute(node, "allowzero")
    for axis, dim in enumerate(target):
        if dim == 0 and copying:
            dims[axis] = symbols.unknown() if source is None else source[axis]
        elif not isinstance(dim, Poly):
            continue
        elif (
            copying
            and source
            and axis < len(source)
            and _spells_sliced_axis(axis, target, source, facts)
        ):
            dims[axis] = source[axis]
        elif opaque or not (-1 in target or _is_length(dim, source or ())):
            dims[axis] = symbols.unknown()  # It may stand for -1.
        elif copying and not _is_taken_as_written(target, source, facts):
            if source is None:
                dims[axis] = symbols.unknown()
            elif copies_another_size(axis, target, source):
                dims[axis] = symbols.derived(_unless_zero, dim, source[axis])
    if -1 in dims:
        axis = dims.index(-1)
        rest = product(dims[:axis] + dims[axis + 1 :])
        # Beside a literal 0, onnxruntime picks a size for -1 that the spec leaves open.
        settled = copying or facts.has_attention or nonnegative(rest - 1)
        known = source is not None and rest != 0 and settled
        dims[axis] = (
            symbols.floor_divide(product(need(source)), rest) if known else symbols.unknown()
        )
    return like_input(node, facts, dims)


def flatten(node: ir.Node, facts: Facts) -> Fact:
    dims, axis = shape_of(node, facts), attribute(node, "axis", 1)
    return like_input(node, facts, (product(dims[:axis]), product(dims[axis:])))


def squeeze(node: ir.Node, facts: Facts) -> Fact:
    dims, axes = shape_of(node, facts), need(facts.setting(node, "axes", 1))
    if not axes:
        # Whether a dynamic axis goes depends on its size.
        return like_input(node, facts, fixed(dims) and [dim for dim in dims if dim != 1])
    gone = {range(len(dims))[axis] for axis in axes}
    return like_input(node, facts, (dim for axis, dim in enumerate(dims) if axis not in gone))


def unsqueeze(node: ir.Node, facts: Facts) -> Fact:
    dims, axes = list(shape_of(node, facts)), need(facts.setting(node, "axes", 1))
    for axis in sorted(range(len(dims) + len(axes))[axis] for axis in axes):
        dims.insert(axis, 1)
    return like_input(node, facts, dims)


def transpose(node: ir.Node, facts: Facts) -> Fact:
    dims = shape_of(node, facts)
    order = permutation(node, len(dims))
    need(sorted(order) == list(range(len(dims))) or None)
    return like_input(node, facts, (dims[axis] for axis in order))


def concat(node: ir.Node, facts: Facts) -> Fact:
    shapes = [need(facts.shape(value)) for value in node.inputs]
    axis = range(len(shapes[0]))[attribute(node, "axis")]

    def shared(column: Shape) -> Dim:
        # onnxruntime takes an empty operand in any shape.
        pairs = zip(column, shapes, strict=True)
        full = [dim for dim, each in pairs if nonnegative(product(each) - 1)]
        if full or len(set(column)) == 1:
            return (full or column)[-1]
        if facts.has_attention:
            # A cache may come in empty and in any batch, but the new tokens are there.
            sources = zip(column, node.inputs, strict=True)
            computed = [dim for dim, value in sources if value and not value.is_graph_input()]
            return next((dim for dim in column if isinstance(dim, int)), (computed or column)[-1])
        return facts.symbols.unknown()

    dims = list(map(shared, zip(*shapes, strict=True)))
    dims[axis] = sum(each[axis] for each in shapes)
    return like_input(node, facts, dims)


def split(node: ir.Node, facts: Facts) -> list[Fact]:
    dims, count = shape_of(node, facts), len(node.outputs)
    axis = range(len(dims))[attribute(node, "axis", 0)]
    sizes = attribute(node, "split")
    if operand(node, 1) is not None:
        sizes = sizes_in(node.inputs[1], facts)
    if not sizes:
        uneven = count - 1 if "num_outputs" in node.attributes else 0
        each = facts.symbols.floor_divide(dims[axis] + uneven, count)
        sizes = [each] * (count - 1) + [dims[axis] - each * (count - 1) if uneven else each]
    return [like_input(node, facts, (*dims[:axis], part, *dims[axis + 1 :])) for part in sizes]


def gather(node: ir.Node, facts: Facts) -> Fact:
    dims = shape_of(node, facts)
    axis = range(len(dims))[attribute(node, "axis", 0)]
    return like_input(node, facts, dims[:axis] + shape_of(node, facts, 1) + dims[axis + 1 :])


def gather_elements(node: ir.Node, facts: Facts) -> Fact:
    return like_input(node, facts, shape_of(node, facts, 1))


def gather_nd(node: ir.Node, facts: Facts) -> Fact:
    indices = shape_of(node, facts, 1)
    (depth,) = need(fixed(indices[-1:]))
    rest = shape_of(node, facts)[attribute(node, "batch_dims", 0) + depth :]
    return like_input(node, facts, indices[:-1] + rest)


def _slice_length(size: int, start: int, end: int, step: int) -> int:
    return len(slice_range(size, start, end, step))


def _sliced(size: Dim, start: Dim, end: Dim, step: int, facts: Facts) -> Dim:
    if step == 1 and nonnegative(start) and nonnegative(end):
        if start == 0:
            return facts.symbols.minimum(end, size)
        stop = size if isinstance(end, int) and end >= ENDLESS else end
        if nonnegative(size - stop) and nonnegative(stop - start):
            return stop - start
    return facts.symbols.derived(_slice_length, size, start, end, step)


def slice_(node: ir.Node, facts: Facts) -> Fact:
    dims = list(shape_of(node, facts))
    for axis, (start, end, step) in need(slices(node, facts)).items():
        if start is None or end is None:
            dims[axis] = facts.symbols.unknown()
        else:
            dims[axis] = _sliced(dims[axis], start, end, step, facts)
    return like_input(node, facts, dims)


def expand(node: ir.Node, facts: Facts) -> Fact:
    target = tuple(sizes_in(node.inputs[1], facts))
    return like_input(node, facts, facts.symbols.broadcast_shapes(shape_of(node, facts), target))


def tile(node: ir.Node, facts: Facts) -> Fact:
    pairs = zip(shape_of(node, facts), sizes_in(node.inputs[1], facts), strict=True)
    return like_input(node, facts, (dim * repeats for dim, repeats in pairs))


def pad(node: ir.Node, facts: Facts) -> Fact:
    dims = list(shape_of(node, facts))
    pads = attribute(node, "pads") or facts.dims(operand(node, 1))
    if pads is None:
        return like_input(node, facts, (facts.symbols.unknown() for _ in dims))
    axes = need(facts.setting(node, "axes", 3)) or range(len(dims))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = dims[axis] + before + after
    return like_input(node, facts, dims)


def constant_of_shape(node: ir.Node, facts: Facts) -> Fact:
    fill = attribute(node, "value")
    dtype = ir.DataType.FLOAT if fill is None else fill.dtype
    return Fact(dtype, tuple(sizes_in(node.inputs[0], facts)))


def _range_length(start: int, limit: int, delta: int) -> int:
    return len(range(start, limit, delta))


def range_(node: ir.Node, facts: Facts) -> Fact:
    known = [facts.dims(value) for value in node.inputs]
    numbers = [scalar_of(value) for value in node.inputs]
    if all(each is not None and each.is_integer() and abs(each) < WHOLE_FLOATS for each in numbers):
        known = [[int(need(each))] for each in numbers]
    if None in known or known[2] == [0]:
        return like_input(node, facts, (facts.symbols.unknown(("Range", *node.inputs)),))
    start, limit, delta = (need(dims)[0] for dims in known)
    if delta == 1 and nonnegative(limit - start):
        return like_input(node, facts, (limit - start,))
    return like_input(node, facts, (facts.symbols.derived(_range_length, start, limit, delta),))


MOVEMENT, ALONG_AXIS, BY_AXIS = Trait.MOVEMENT, Trait.ALONG_AXIS, Trait.BY_AXIS
define("Shape", shape, attributes="start end")
define("Size", size)
define("Reshape", reshape, MOVEMENT, "allowzero")
define("Flatten", flatten, MOVEMENT, "axis")
define("Squeeze", squeeze, MOVEMENT, "axes", inputs=2)
define("Unsqueeze", unsqueeze, MOVEMENT, "axes")
define("Transpose", transpose, MOVEMENT, "perm")
define("Concat", concat, MOVEMENT | ALONG_AXIS, "axis")
define("Split", split, MOVEMENT | ALONG_AXIS, "axis split num_outputs", inputs=2)
define("Gather", gather, MOVEMENT, "axis")
define("GatherElements", gather_elements, MOVEMENT, "axis")
define("GatherND", gather_nd, MOVEMENT, "batch_dims")
define("ScatterND", same_shape, MOVEMENT, "reduction")
define("ScatterElements", same_shape, attributes="axis reduction")
define("Slice", slice_, MOVEMENT | BY_AXIS, "starts ends axes", inputs=5, axes=3)
define("Expand", expand, MOVEMENT)
define("Tile", tile, MOVEMENT | BY_AXIS, per_axis=(1,))
define("Pad", pad, MOVEMENT | BY_AXIS, "mode pads value", inputs=4, axes=3, per_axis=(1,))
define("Trilu", same_shape, MOVEMENT, "upper", inputs=2)
define("Compress DepthToSpace SpaceToDepth", None, MOVEMENT, "axis blocksize mode")
define("ConstantOfShape", constant_of_shape, attributes="value")
define("SequenceEmpty", attributes="dtype")
define("SequenceConstruct SequenceAt SequenceLength")
define("SequenceInsert", inputs=3)
define("SequenceErase", inputs=2)
define("SplitToSequence", attributes="axis keepdims", inputs=2)
define("ConcatFromSequence", attributes="axis new_axis")
define("NonZero")
define("OneHot", attributes="axis")
define("Range", range_, attributes="stash_type")
