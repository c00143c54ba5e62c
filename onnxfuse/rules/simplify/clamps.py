"""Min, Max, Relu and Clip in a row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.graph.bounds import lowest, uniform
from onnxfuse.graph.facts import Facts, scalar_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, operand, operands

_CLAMPS = ("Min", "Max", "Relu", "Clip")
_BROADCASTING_SINCE, _BOUNDS_AS_INPUTS_SINCE, _CLIP_FOR_DOUBLE_SINCE = 8, 11, 12


@dataclass(frozen=True)
class Clamp:
    """min(max(x, low), high), where `low` is not above `high`."""

    x: ir.Value
    low: float
    high: float

    def __call__(self, number: float) -> float:
        return min(max(number, self.low), self.high)


def clamp_of(node: ir.Node | None, facts: Facts) -> Clamp | None:
    """What a node does, if it holds floats between constant bounds."""
    dtype = facts.dtype(node.outputs[0]) if node and kind(node) in _CLAMPS else None
    if node is None or dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE):
        return None
    x, low, high = operands(node)[0], -math.inf, math.inf
    if kind(node) == "Relu":
        low = 0
    elif kind(node) == "Clip":
        # A bound that is left out is the last finite number.
        low, high = (
            attribute(node, name, end)
            if operand(node, i) is None
            else _number(scalar_of(node.inputs[i]))
            for name, i, end in (("min", 1, lowest(dtype)), ("max", 2, -lowest(dtype)))
        )
    elif len(node.inputs) == 2:
        x, bound = operands(node)[:: 1 if tensor_of(x) is None else -1]
        is_bound = tensor_of(bound) is not None and facts.fits_into(bound, facts.shape(x))
        number = _number(uniform(bound, facts) if is_bound else None)
        low, high = (number, high) if kind(node) == "Max" else (low, number)
    else:
        return None
    return None if math.isnan(low) or math.isnan(high) else Clamp(x, min(low, high), high)


def _number(number: float | None) -> float:
    return math.nan if number is None else number


@rule("clip-chain", _CLAMPS)
def clip_chain(node: ir.Node, build: Builder) -> Replacement:
    """Min, Max, Relu and Clip in a row become one."""
    last = clamp_of(node, build.facts)
    earlier = last.x.producer() if last else None
    first = clamp_of(earlier, build.facts)
    if last is None or earlier is None or first is None:
        return None
    x, low, high, opset = first.x, last(first.low), last(first.high), build.facts.opset
    build.claim(earlier, node)
    if (low, high) == (0, math.inf):
        return build.op("Relu", x)
    if opset < _BROADCASTING_SINCE and (math.isinf(low) or math.isinf(high)):
        return None
    if low == -math.inf:
        return build.op("Min", x, build.like(high, x))
    if high == math.inf:
        return build.op("Max", x, build.like(low, x))
    if build.facts.dtype(x) == ir.DataType.DOUBLE and opset < _CLIP_FOR_DOUBLE_SINCE:
        return None
    if opset < _BOUNDS_AS_INPUTS_SINCE:
        return build.op("Clip", x, min=float(low), max=float(high))
    return build.op("Clip", x, build.like(low, x), build.like(high, x))
