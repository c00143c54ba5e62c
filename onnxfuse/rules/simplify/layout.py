"""Shortens chains of ops that only change a tensor's layout."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.dims import Shape
from onnxfuse.graph.facts import scalar_of, tensor_of
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import (
    BROADCASTING,
    LAYOUT,
    REDUCTIONS,
    RESHAPES,
    UNARY,
    attribute,
    kind,
    made_by,
    operands,
)
from onnxfuse.graph.views import View, compose, transposition

_MAX_CHAIN = 8


def _reshape(x: ir.Value, root: ir.Node, build: Builder) -> ir.Value:
    """`x` in the shape of the chain's result, in the cheapest spelling."""
    facts = build.facts
    source, dims = build.shape(x), build.shape(root.outputs[0])
    if source == dims:
        return x
    written = facts.dims(root.inputs[1]) if kind(root) == "Reshape" else None
    target = build.fixed_target(x, dims, written.index(-1) if written and -1 in written else None)
    if target is not None:
        return build.op("Reshape", x, build.const(target))
    if (axes := _extra_ones(dims, source)) is not None:
        return build.unsqueeze(x, *axes)
    if (axes := _extra_ones(source, dims)) is not None:
        return build.squeeze(x, *axes)
    if written and 0 not in written:
        return build.copy(root, [x, root.inputs[1]]).outputs[0]
    return build.reshape(x, dims)


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 by which two shapes differ, if that is all."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    same = len(longer) - len(axes) == len(shorter) and all(longer[axis] == 1 for axis in axes)
    return axes if same else None


def _spell(view: View, x: ir.Value, root: ir.Node, build: Builder) -> tuple[ir.Value, int]:
    """The view as nodes, and how many."""
    source, result = build.shape(x), build.shape(root.outputs[0])
    before, order = source, list(range(len(source)))
    if view.moves_data:
        before, order = transposition(view, source, result)
    moved = build.transpose(build.reshape(x, before), order)
    done = _reshape(moved, root, build)
    return done, (before != source) + view.moves_data + (done is not moved)


@rule("layout-chain", LAYOUT)
def layout_chain(node: ir.Node, build: Builder) -> Replacement:
    """Reshape, Transpose, Squeeze and Unsqueeze chains merge, and get constant targets."""
    chain, dying = [node], 1
    while len(chain) < _MAX_CHAIN and (previous := made_by(chain[0].inputs[0], *LAYOUT)):
        dying += dying == len(chain) and links.only_reader(previous.outputs[0]) is chain[0]
        chain.insert(0, previous)
    for start in range(len(chain)):
        part = chain[start:]
        x, freed = operands(part[0])[0], part[-dying:]
        cost = sum(kind(each) == "Transpose" for each in freed), len(freed)
        view = compose(part, build.facts)
        try:
            new, count = _spell(view, x, node, build) if view else _transposes(part, build)
        except DeclinedError:
            build.abandon()
            continue
        moves = view is None or view.moves_data
        constant = made_by(new, "Reshape") and tensor_of(new.producer().inputs[1]) is not None  # type: ignore[union-attr]
        now_constant = kind(node) == "Reshape" and tensor_of(node.inputs[1]) is None and constant
        if (moves, count) < cost or (len(part) == 1 and now_constant):
            return new
        build.abandon()
    return None


def _transposes(chain: list[ir.Node], build: Builder) -> tuple[ir.Value, int]:
    """Two Transposes merge even where no shape is known."""
    if len(chain) != 2 or not all(kind(n) == "Transpose" and attribute(n, "perm") for n in chain):
        raise DeclinedError
    first, second = (permutation(each, len(attribute(each, "perm"))) for each in chain)
    if len(first) != len(second):
        raise DeclinedError
    return build.transpose(operands(chain[0])[0], [first[axis] for axis in second]), 1


@rule("undone-transpose", "Transpose")
def undone_transpose(node: ir.Node, build: Builder) -> Replacement:
    """A Transpose that is undone after an elementwise op is removed."""
    middle = made_by(node.inputs[0], *UNARY, "Mul", "Add")
    rank = build.facts.rank(node.outputs[0])
    if middle is None or rank is None or links.only_reader(middle.outputs[0]) is not node:
        return None
    order, inputs, undone = permutation(node, rank), [], False
    for value in middle.inputs:
        first = made_by(value, "Transpose")
        if first and build.facts.rank(value) == rank and links.only_reader(first.outputs[0]):
            inner = permutation(first, rank)
            if [inner[axis] for axis in order] == sorted(order):
                inputs.append(first.inputs[0])
                undone = True
                continue
        if value is None or scalar_of(value) is not None:
            inputs.append(value)
        elif build.shape(value)[-1:] == (1,) and len(build.shape(value)) == rank:
            # One number for each row is cheap to transpose in place of the whole tensor.
            inputs.append(build.transpose(value, order))
        else:
            return None
    return build.copy(middle, inputs).outputs[0] if undone else None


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
