"""The attention rule."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph import links
from onnxfuse.graph.bounds import ANYTHING, bounds
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.movement import RESHAPES
from onnxfuse.graph.nodes import attribute, kind, label, operands
from onnxfuse.ops import DeclinedError
from onnxfuse.rules.attention.missing_values import MissingValues
from onnxfuse.rules.attention.obstacles import obstacle
from onnxfuse.rules.attention.scores import Scores, may_be_infinite, regrouped
from onnxfuse.rules.attention.trace import to_product, to_values
from onnxfuse.rules.attention.weak_fill import attend_beside_fill
from onnxfuse.targets.attention import kernel_type


@rule("attention", "Softmax", role="fusion")
def attention(softmax: ir.Node, build: Builder) -> Replacement:
    """softmax(Q·Kᵀ·scale + mask)·V → FusedAttention, MultiHeadAttention or Attention."""
    facts = build.facts
    head, tail = to_product(operands(softmax)[0], facts), to_values(softmax.outputs[0], facts)
    if head is None or tail is None:
        if reason := obstacle(softmax, facts, has_scores=head is not None):
            raise DeclinedError(reason)
        return None
    product, steps = head
    is_flipped = any(kind(node) == "Transpose" for node in tail)
    result, value = tail[-1].outputs[0], operands(tail[-1])[not is_flipped]
    if tensor_of(product.inputs[1]) is not None and tensor_of(value) is not None:
        raise DeclinedError("both its products have weights, so they are dense layers")
    build.claim(product, *(step.node for step in steps), softmax, *tail)
    _check_probabilities([softmax, *tail[:-1]], build)
    shape = build.shape(softmax.outputs[0])
    if attribute(softmax, "axis", -1 if facts.opset >= 13 else 1) not in (-1, len(shape) - 1):
        raise DeclinedError("its Softmax is not over the last axis alone")
    if min(len(build.shape(each)) for each in (*operands(product), value)) < 2:
        raise DeclinedError("one of its operands is a vector")

    # A mask that is added in a wider type may not fit the narrower one.
    types = [facts.dtype(step.node.outputs[0]) for step in steps if kind(step.node) != "Cast"]
    widest = max(
        filter(None, (facts.dtype(value), facts.dtype(product.outputs[0]), *types)),
        key=lambda dtype: dtype.bitwidth,
    )
    dtype = kernel_type(
        build.target, widest, masked=any(kind(s.node) not in ("Mul", "Div", "Cast") for s in steps)
    )
    missing = MissingValues(value, facts)
    scores = Scores(product, dtype, missing, build)
    for step in steps:
        scores.apply(step)
    scores.finish()

    if not 1e-30 < scores.scale < 1e30:
        # The kernels hold the scale as a float32, and read 0 as "the default".
        scores.query = build.op("Mul", scores.query, build.const(scores.scale, dtype))
        scores.scale = 1.0

    # The probabilities may be regrouped once more. The values then take the Softmax's grouping.
    weights = build.shape(tail[-1 - is_flipped].inputs[0])
    values, result_shape = build.cast(value, dtype), build.shape(result)
    if is_flipped:
        values, result_shape = build.swap(values), (*result_shape[:-2], *result_shape[:-3:-1])
    if any(kind(node) in RESHAPES for node in tail):
        if weights[-2:] != shape[-2:] or result_shape[:-2] != weights[:-2]:
            raise DeclinedError("its probabilities are reshaped by more than their leading axes")
        values = regrouped(values, weights, shape, build, scores.query, scores.mask or scores.key)
    guarded = any(kind(node) == "IsNaN" for node in tail)
    attended = _attend(scores, values, guarded=guarded)
    if guarded and not all(map(missing.reach_values, (scores.query, scores.key))):
        attended = _cleared(attended, values, build)
    attended = build.cast(attended, facts.dtype(result))
    regroups = build.shape(attended) != result_shape and weights != shape
    attended = build.reshape(attended, result_shape, value) if regroups else attended
    return {result: build.swap(attended) if is_flipped else attended}


def _check_probabilities(nodes: list[ir.Node], build: Builder) -> None:
    for node in nodes:
        for reader in links.readers(node.outputs[0]):
            if reader not in build.claimed and kind(reader) != "Shape":
                raise DeclinedError(
                    f"its probabilities are read twice: they have another consumer, "
                    f"{reader.op_type} '{label(reader)}'"
                )


def _cleared(attended: ir.Value, values: ir.Value, build: Builder) -> ir.Value:
    """A guard gives a row of NaN weights of 0, and those pass on only what is not finite."""
    passed = build.op("Mul", build.reduce("ReduceMean", values, -2), build.like(0, values))
    return build.op("Where", build.op("IsNaN", attended), passed, attended)


def _attend(scores: Scores, values: ir.Value, *, guarded: bool) -> ir.Value:
    build, query, key, mask = scores.build, scores.query, scores.key, scores.mask
    visible = None
    if mask is not None:
        mask = build.with_rank(mask, 2)
        # Unless the sizes are known to agree, the mask may stretch a single query or key.
        rows, columns = build.shape(mask)[-2:]
        query = build.expand(query, (rows, 1), mask)
        if rows != 1:  # Every kernel needs this, and rows can only be dropped from both at once.
            mask = build.expand(mask, (build.shape(query)[-2], 1), query)
        if scores.weak_keep is not None and build.shape(key)[-2] != build.shape(values)[-2]:
            key = build.expand(key, (columns, 1), mask)
        if guarded and may_be_infinite(mask, build):
            # The guard turns such a row into zeros. Doing that to the output is far less work.
            infinity, known = build.like(math.inf, mask), mask
            if bounds(mask, build.facts) == ANYTHING:
                known = build.op("Where", build.op("IsNaN", mask), infinity, mask)
            best = build.largest(known, -1, floor=-math.inf)
            visible = build.op("Less", build.op("Abs", best), infinity)
            mask = build.op("Where", visible, mask, build.like(0, mask))
    if scores.weak_keep is None or mask is None:
        attended = build.op("private.Attention", query, key, values, mask, scale=scores.scale)
    else:
        inputs = query, key, values, mask
        attended = attend_beside_fill(inputs, scores.weak_keep, scores.scale, build)
    return (
        attended
        if visible is None
        else build.op("Mul", attended, build.cast(visible, scores.dtype))
    )
