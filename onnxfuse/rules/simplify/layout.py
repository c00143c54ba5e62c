"""Shortens chains of ops that only change a tensor's layout."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim, Shape, copies_another_size, nonnegative
from onnxfuse.graph.facts import scalar_of, tensor_of
from onnxfuse.graph.movement import LARGEST_INDICES, LAYOUT, RESHAPES, permutation
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.graph.views import compose, moves_data, transposition
from onnxfuse.ops import BROADCASTING, REDUCTIONS, UNARY, DeclinedError
from onnxfuse.rules.simplify.transposes import may_meet_another

_MAX_CHAIN = 8


def _written_target(root: ir.Node, build: Builder) -> list[Dim]:
    return (build.facts.dims(root.inputs[1]) if kind(root) == "Reshape" else None) or []


def _constant_target(x: ir.Value, root: ir.Node, build: Builder) -> list[int] | None:
    written = _written_target(root, build)
    free = written.index(-1) if -1 in written else None
    return build.fixed_target(x, build.shape(root.outputs[0]), free)


def _reshape(x: ir.Value, root: ir.Node, build: Builder) -> ir.Value:
    """`x` in the shape of the chain's result, in the cheapest spelling."""
    source, dims = build.shape(x), build.shape(root.outputs[0])
    if source == dims:
        return x
    if (target := _constant_target(x, root, build)) is not None:
        return build.op("Reshape", x, build.const(target))
    if (axes := _extra_ones(dims, source)) is not None:
        return build.unsqueeze(x, *axes)
    if (axes := _extra_ones(source, dims)) is not None:
        return build.squeeze(x, *axes)
    written = _written_target(root, build)
    respellable = build.facts.opset >= 14 and all(map(build.can_read, dims))
    if (
        written
        and 0 not in written
        and (attribute(root, "allowzero") or (not respellable and _copies_alike(x, root, build)))
    ):
        return build.copy(root, [x, root.inputs[1]]).outputs[0]
    return _exact_reshape(x, dims, build)


def _copies_alike(x: ir.Value, root: ir.Node, build: Builder) -> bool:
    """Whether each computed size that is 0 at run time copies the same size from `x` as before."""
    target = tuple(_written_target(root, build))
    new, old = build.shape(x), build.shape(root.inputs[0])
    return all(
        axis < len(new)
        and (
            new[axis] == old[axis]
            or not any(copies_another_size(axis, target, each) for each in (new, old))
        )
        for axis, dim in enumerate(target[: len(old)])
        if not isinstance(dim, int) and not nonnegative(dim - 1)
    )


def _exact_reshape(x: ir.Value, dims: Shape, build: Builder) -> ir.Value:
    if build.facts.opset < 14 and dims != build.shape(x) and build.fixed_target(x, dims) is None:
        raise DeclinedError("before opset 14, a computed size of 0 would copy another axis")
    return build.reshape(x, dims)


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 by which two shapes differ, if that is all."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    same = len(longer) - len(axes) == len(shorter) and all(longer[axis] == 1 for axis in axes)
    return axes if same else None


def _merged(part: list[ir.Node], cost: tuple[int, int], build: Builder) -> ir.Value | None:
    """The chain in fewer Transposes, or else in fewer nodes, than `cost` counts."""
    x, root, view = operands(part[0])[0], part[-1], compose(part, build.facts)
    source, result = build.facts.shape(x), build.facts.shape(root.outputs[0])
    if view is None or source is None or result is None:
        return _two_transposes(part, build) if cost > (1, 1) else None
    before, order = source, list(range(len(source)))
    if view.moves_data:
        before, order = transposition(view, source, result)
    count = (before != source) + view.moves_data + (tuple(before[i] for i in order) != result)
    if (view.moves_data, count) < cost:
        return _reshape(build.transpose(_exact_reshape(x, before, build), order), root, build)
    computed = len(part) == 1 and kind(root) == "Reshape" and tensor_of(root.inputs[1]) is None
    return _reshape(x, root, build) if computed and _constant_target(x, root, build) else None


def _two_transposes(chain: list[ir.Node], build: Builder) -> ir.Value | None:
    """These merge even where no shape is known."""
    orders = [attribute(node, "perm") if kind(node) == "Transpose" else () for node in chain]
    if len(chain) != 2 or not all(orders) or len(orders[0]) != len(orders[1]):
        return None
    return build.transpose(operands(chain[0])[0], [orders[0][axis] for axis in orders[1]])


def _is_kept_for_the_runtime(node: ir.Node, build: Builder) -> bool:
    """As a Reshape, a Transpose that moves no data would no longer cancel another at load."""
    shape = build.facts.shape(node.inputs[0])
    if kind(node) != "Transpose" or not shape or shape == build.facts.shape(node.outputs[0]):
        return False
    is_reshape = not moves_data(shape, permutation(node, len(shape)))
    return is_reshape and may_meet_another(node, build)


@rule("layout-chain", LAYOUT)
def layout_chain(node: ir.Node, build: Builder) -> Replacement:
    """Reshape, Transpose, Squeeze and Unsqueeze chains merge, and get constant targets."""
    chain, dying = [node], 1
    while len(chain) < _MAX_CHAIN and (previous := made_by(chain[0].inputs[0], *LAYOUT)):
        dying += dying == len(chain) and links.only_reader(previous.outputs[0]) is chain[0]
        chain.insert(0, previous)
    for start in range(len(chain)):
        if chain[start] is node and _is_kept_for_the_runtime(node, build):
            break
        freed = chain[start:][-dying:]
        cost = sum(kind(each) == "Transpose" for each in freed), len(freed)
        try:
            if (new := _merged(chain[start:], cost, build)) is not None:
                return new
        except DeclinedError:
            build.abandon()
    return None


@rule("kept-axes", RESHAPES)
def kept_axes(node: ir.Node, build: Builder) -> Replacement:
    """Reduced axes that are dropped and later put back are kept from the start."""
    facts, wanted = build.facts, build.shape(node.outputs[0])

    def rebuilt(value: ir.Value, depth: int) -> ir.Value | None:
        if scalar_of(value) is not None and facts.rank(value) == 0:
            return value
        producer = made_by(value, *REDUCTIONS, *UNARY, *BROADCASTING)
        if producer is None or depth > 4:
            return None
        if kind(producer) in REDUCTIONS:
            if attribute(producer, "keepdims", 1):
                return None
            kept = build.copy(producer, producer.inputs, keepdims=1).outputs[0]
            return kept if facts.shape(kept) == wanted else None
        inputs = [rebuilt(each, depth + 1) for each in operands(producer)]
        complete = None not in inputs and len(inputs) == len(producer.inputs)
        return build.copy(producer, inputs).outputs[0] if complete else None

    new = rebuilt(operands(node)[0], 0)
    return new if new is not None and facts.shape(new) == wanted else None


@rule("backward-slice", "Slice")
def backward_slice(node: ir.Node, build: Builder) -> Replacement:
    """A backward Slice to the largest index gets the end that onnxruntime's kernel reads it as."""
    # Its shape inference reads the same end as "empty", and fails once the shapes are fixed.
    ends, steps = (build.facts.ints(operand(node, index)) or [] for index in (2, 4))
    plain = [
        -end if step < 0 and end in LARGEST_INDICES else end
        for end, step in zip(ends, steps, strict=False)
    ]
    if len(plain) != len(ends) or plain == ends:
        return None
    inputs = [*node.inputs[:2], build.like(plain, operands(node)[2]), *node.inputs[3:]]
    return build.copy(node, inputs).outputs[0]
