"""Computes at build time what does not depend on the data."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import ANY_OP, Replacement, rule
from onnxfuse.engine.workspace import SHARED_BYTES
from onnxfuse.graph import links
from onnxfuse.graph.bounds import uniform
from onnxfuse.graph.evaluate import evaluate
from onnxfuse.graph.facts import Facts, array_of, fixed, tensor_of
from onnxfuse.graph.movement import MOVING
from onnxfuse.graph.nodes import attribute, kind, operands, subgraphs
from onnxfuse.ops import RANDOM
from onnxfuse.ops.size_arithmetic import float_steps

# Folding these would undo a quantization, or take the node out of a group that onnxruntime fuses.
_NEVER_FOLDED = RANDOM | {"Constant", "DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear"}
# About what a node with its names takes in a file, which folding it frees.
_NODE_BYTES = 128
# An intermediate result, not a weight, can make these slow out of all proportion to their output.
_COSTLY = frozenset(
    {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "LSTM", "GRU"}
)
_MAX_COSTLY_BYTES = 1 << 22
_MAX_SIBLINGS = 16
_EXACT_IN_ANY_TYPE = MOVING | {"Cast", "ConstantOfShape", "Neg", "Where"}


@rule("shape-arithmetic", ANY_OP)
def shape_arithmetic(node: ir.Node, build: Builder) -> Replacement:
    """Sizes are read from the graph's inputs once, or become constants where they are fixed."""
    replaced = {}
    for value in node.outputs:
        fact = build.facts[value]
        if fact.data is None or tensor_of(value) is not None:
            continue
        dims = list(fact.data.flat)
        if fixed(dims) is not None:
            if 8 * len(dims) <= _NODE_BYTES:
                replaced[value] = build.const(fact.data.astype(np.int64), fact.dtype)
        elif (
            fact.dtype == ir.DataType.INT64
            and fact.data.ndim < 2
            and all(map(build.can_read, dims))
        ):
            replaced[value] = build.dims(dims) if fact.data.ndim else build.size(dims[0])
    if replaced and kind(node) == "Cast":
        build.rely_on(*float_steps(operands(node)[0], build.facts))
    return replaced or None


def _has_constant_inputs(node: ir.Node) -> bool:
    return all(value is None or tensor_of(value) is not None for value in node.inputs)


def output_bytes(node: ir.Node, facts: Facts) -> int | None:
    sizes = [facts.nbytes(value) for value in node.outputs]
    return None if None in sizes else sum(size or 0 for size in sizes)


def _freed_bytes(value: ir.Value, node: ir.Node, build: Builder) -> int:
    """How much of a constant leaves the file when `node` is folded."""
    size = build.facts.nbytes(value) or 0
    if links.only_reader(value) is node:
        return size
    if value.is_graph_output() or links.use_count(value) > _MAX_SIBLINGS:
        return 0
    # Slices that share out one weight free it together.
    siblings = dict.fromkeys(links.readers(value))
    if not all(
        kind(each) in ("Slice", "Gather") and _has_constant_inputs(each) for each in siblings
    ):
        return 0
    for each in siblings:
        build.workspace.ensure_facts(each)
    parts = [output_bytes(each, build.facts) for each in siblings]
    return size if None not in parts and sum(part or 0 for part in parts) <= size else 0


def _would_round_midway(node: ir.Node, facts: Facts) -> bool:
    """The CPU computes a float16 chain in float32, where folding would round at every step."""
    result = node.outputs[0]
    if facts.dtype(result) != ir.DataType.FLOAT16 or node.op_type in _EXACT_IN_ANY_TYPE:
        return False
    return any(
        all(value is result or tensor_of(value) is not None for value in operands(reader))
        for reader in links.readers(result)
    )


def may_be_folded(node: ir.Node, facts: Facts) -> bool:
    """Whether the node can be computed here and quickly, once its inputs are constant."""
    if node.domain or node.op_type in _NEVER_FOLDED or subgraphs(node):
        return False
    sizes = [facts.nbytes(value) for value in dict.fromkeys(operands(node))]
    if not sizes or None in sizes or output_bytes(node, facts) is None:
        return False
    if node.op_type in _COSTLY and sum(each or 0 for each in sizes) > _MAX_COSTLY_BYTES:
        return False
    return node.op_type != "Identity" or not node.outputs[0].is_graph_output()


@rule("constant-folding", ANY_OP)
def constant_folding(node: ir.Node, build: Builder) -> Replacement:
    """A node with constant inputs becomes a constant, unless the file would grow."""
    if not _has_constant_inputs(node) or not may_be_folded(node, build.facts):
        return None
    freed = sum(_freed_bytes(value, node, build) for value in dict.fromkeys(operands(node)))
    grows = (output_bytes(node, build.facts) or 0) > _NODE_BYTES + freed
    return None if grows else folded(node, build)


def folded(node: ir.Node, build: Builder) -> Replacement:
    if not _has_constant_inputs(node) or _would_round_midway(node, build.facts):
        return None
    tensors = evaluate(node, build.facts)
    if tensors is None:
        return None
    pairs = zip(node.outputs, tensors, strict=True)
    source = operands(node)[0]
    return {value: build.workspace.derived_constant(tensor, source) for value, tensor in pairs}


@rule("integer-weights", "QuantizeLinear")
def integer_weights(node: ir.Node, build: Builder) -> Replacement:
    """A float weight that only QuantizeLinear reads is stored as the integers that it becomes."""
    weight, result = operands(node)[0], node.outputs[0]
    size, narrow = build.facts.nbytes(weight) or 0, build.facts.nbytes(result) or 0
    if size <= SHARED_BYTES or not narrow or not _has_constant_inputs(node):
        return None
    if weight.is_graph_output() or links.use_count(weight) > _MAX_SIBLINGS:
        return None
    readers = list(links.readers(weight))
    if not all(kind(each) == kind(node) and _has_constant_inputs(each) for each in readers):
        return None
    # Equal copies are merged later, so only the different grids count.
    grids = {(*each.inputs, attribute(each, "axis", 1)) for each in readers}
    if len(grids) * narrow >= size or not _rounds_alike_everywhere(node, build.facts):
        return None
    return folded(node, build)


def _rounds_alike_everywhere(node: ir.Node, facts: Facts) -> bool:
    """Runtimes differ in how they divide narrow floats, and in what they make of NaN."""
    dtype = facts.dtype(node.outputs[0])
    weight, scale = (np.asarray(array_of(each)) for each in node.inputs[:2])
    is_plain = dtype is not None and dtype.is_integer() and "precision" not in node.attributes
    if not is_plain or not weight.dtype == scale.dtype == np.float32:
        return False
    return bool(np.isfinite(weight).all() and np.isfinite(scale).all() and scale.all())


@rule("constant-if", "If")
def constant_if(node: ir.Node, build: Builder) -> Replacement:
    """An If whose condition is known becomes the branch that it takes."""
    condition = uniform(operands(node)[0], build.facts)
    if condition is None:
        return None
    branch = build.inlined = attribute(node, "then_branch" if condition else "else_branch")
    results = [
        value
        if value.const_value is None
        else build.workspace.constant(value.const_value, "folded")
        for value in branch.outputs
    ]
    return dict(zip(node.outputs, results, strict=True))
