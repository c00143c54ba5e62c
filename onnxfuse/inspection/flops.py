"""Counts arithmetic. A multiply-add is two operations, and moving data is none."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxfuse.graph.facts import FLOATS, Facts, fixed
from onnxfuse.graph.nodes import attribute, kind, operand, subgraphs
from onnxfuse.ops import ELEMENTWISE, OPS
from onnxfuse.ops.definition import NotInferableError, need

Count = Callable[[ir.Node, Facts], int]

_COUNTS: dict[str, Count] = {}
_COPIES = frozenset({"Cast", "Identity", "Where"})


def flops(graph: ir.Graph, facts: Facts) -> int:
    total = 0
    for node in graph:
        try:
            total += _COUNTS.get(kind(node), _plain)(node, facts)
        except (NotInferableError, IndexError):
            continue  # Its result has no size either, and is reported as such.
    return total


def _counts(ops: str) -> Callable[[Count], Count]:
    def register(count: Count) -> Count:
        _COUNTS.update(dict.fromkeys(ops.split(), count))
        return count

    return register


def _shape(value: ir.Value | None, facts: Facts) -> tuple[int, ...]:
    return need(fixed(facts.shape(value)))


def _size(value: ir.Value | None, facts: Facts) -> int:
    return math.prod(_shape(value, facts))


def _result(node: ir.Node, facts: Facts) -> int:
    return _size(node.outputs[0], facts)


def _bias(node: ir.Node, facts: Facts, index: int) -> int:
    return 0 if operand(node, index) is None else _result(node, facts)


def _plain(node: ir.Node, facts: Facts) -> int:
    op = kind(node)
    if op in ELEMENTWISE and op not in _COPIES and facts.dtype(node.outputs[0]) in FLOATS:
        return _result(node, facts)
    if op in OPS and OPS[op].flops and facts.dtype(node.inputs[0]) in FLOATS:
        return OPS[op].flops * _size(node.inputs[0], facts)
    # One branch runs. The bodies of other ops run at least once.
    return max((flops(body, facts) for body in subgraphs(node)), default=0)


@_counts("Loop")
def _loop(node: ir.Node, facts: Facts) -> int:
    (trips,) = facts.ints(node.inputs[0]) or (1,)
    # A while loop is exported with the largest count that there is.
    return (trips if 0 <= trips < 2**31 - 1 else 1) * flops(attribute(node, "body"), facts)


@_counts("Scan")
def _scan(node: ir.Node, facts: Facts) -> int:
    steps: int = _shape(node.inputs[-1], facts)[attribute(node, "scan_input_axes", [0])[-1]]
    return steps * flops(attribute(node, "body"), facts)


@_counts("""
    MatMul MatMulInteger QLinearMatMul ms.FusedMatMul ms.MatMulNBits ms.MatMulIntegerToFloat
    ms.DynamicQuantizeMatMul Gemm ms.FusedGemm
""")
def _product(node: ir.Node, facts: Facts) -> int:
    inner = _shape(node.inputs[0], facts)[-2 if attribute(node, "transA") else -1]
    bias = _bias(node, facts, 2) if node.op_type.endswith("Gemm") else 0
    return 2 * inner * _result(node, facts) + bias + _activation(node, facts)


def _activation(node: ir.Node, facts: Facts) -> int:
    return _result(node, facts) if attribute(node, "activation") else 0


@_counts("Conv ConvInteger QLinearConv ConvTranspose ms.FusedConv")
def _convolution(node: ir.Node, facts: Facts) -> int:
    weight, bias = {"QLinearConv": (3, 8), "ConvInteger": (1, 4)}.get(node.op_type, (1, 2))
    # A transposed convolution applies its kernel once for each input, not for each output.
    spread = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    kernel = math.prod(_shape(node.inputs[weight], facts)[1:])
    return 2 * kernel * _size(spread, facts) + _bias(node, facts, bias) + _activation(node, facts)


@_counts("MaxPool AveragePool LpPool")
def _pool(node: ir.Node, facts: Facts) -> int:
    window: int = math.prod(attribute(node, "kernel_shape", ()))
    return window * _result(node, facts)


@_counts("LSTM GRU RNN")
def _recurrence(node: ir.Node, facts: Facts) -> int:
    steps = math.prod(_shape(node.inputs[0], facts)[:2])
    return 2 * steps * (_size(node.inputs[1], facts) + _size(node.inputs[2], facts))


@_counts("Einsum")
def _einsum(node: ir.Node, facts: Facts) -> int:
    terms = attribute(node, "equation", "").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, value in zip(terms, node.inputs, strict=False):
        shape = _shape(value, facts)
        head, _, tail = term.partition("...")
        unnamed = range(len(head) + len(tail) - len(shape), 0)
        axes: list[str | int] = [*head, *unnamed, *tail]
        for axis, size in zip(axes, shape, strict=False):
            sizes[axis] = max(size, sizes.get(axis, 0))
    return len(terms) * math.prod(sizes.values())


# For each attention kernel, the input that holds the cached keys.
_PAST_KEYS = {"Attention": 4, "ms.MultiHeadAttention": 6, "ms.GroupQueryAttention": 3}


@_counts(" ".join(_PAST_KEYS))
def _attention(node: ir.Node, facts: Facts) -> int:
    """The two products. Keys have their length on the axis before the last, in every layout."""
    query, key = node.inputs[0], operand(node, 1)
    past = operand(node, _PAST_KEYS[kind(node)])
    keys = _shape(key or query, facts)[-2] + (0 if past is None else _shape(past, facts)[-2])
    queries = _result(node, facts) if key is None else _size(query, facts)
    return 2 * keys * (queries + _result(node, facts))


@_counts("ms.Attention")
def _projected_attention(node: ir.Node, facts: Facts) -> int:
    batch, length = _shape(node.inputs[0], facts)[:2]
    past = operand(node, 4)
    keys = length + (0 if past is None else _shape(past, facts)[-2])
    return 2 * batch * length * _size(node.inputs[1], facts) + 4 * keys * _result(node, facts)
