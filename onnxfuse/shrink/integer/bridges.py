"""The ops that can run on uint8 between one integer convolution and the next."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import scalar_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.ops import OPS, unhandled_part
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.targets import expand

# Their results hold numbers of their first input, or lie between those, so they keep its range.
MOVING = frozenset(
    {"MaxPool", "Resize", "Split", "Slice", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}
)
_JOINING = frozenset({"Add", "Concat"})
# onnxruntime has a kernel for each of these. Other runtimes put them into the convolution before.
_POINTWISE = frozenset({"Mul", "Sigmoid", "HardSigmoid", "LeakyRelu", "GlobalAveragePool"})
_GATED = ("ms.QuickGelu", "private.QuickGelu", "Swish", "HardSwish")
# Below this, x·σ(x) is within 0.007 of zero.
_SILU_FLOOR = -7.0


def has_pointwise_kernels(target: Target) -> bool:
    uint8 = ir.DataType.UINT8
    return all(p.has_kernel("ms.QLinearMul", 1, uint8, widening=False) for p in target.deployed)


def open_gates(wide: Workspace) -> None:
    """Spell SiLU and HardSwish as a gate and a Mul. onnxruntime joins those that stay in float."""
    for _ in range(2 * has_pointwise_kernels(wide.target)):  # QuickGelu takes two steps.
        for node in [node for node in wide.graph if kind(node) in _GATED]:
            if made_by(node.inputs[0], "Conv", "Add") and not is_kept(node):
                driver.edit(node, expand.parts_of, wide)
        wide.tidy(reorder=True)


def result_of(node: ir.Node) -> ir.Value:
    """Its output after a Relu or a Clip, which the range of uint8 then stands in for."""
    reader = links.only_reader(node.outputs[0])
    if reader is None or reader.graph is not node.graph or kind(reader) not in ("Relu", "Clip"):
        return node.outputs[0]
    is_fixed = all(tensor_of(bound) is not None for bound in operands(reader)[1:])
    return reader.outputs[0] if is_fixed else node.outputs[0]


def hard_sigmoid(node: ir.Node) -> tuple[float, float]:
    """The inputs at which it reaches 0 and 1."""
    slope, middle = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return -middle / slope, (1 - middle) / slope


def telling_range(value: ir.Value) -> tuple[float, float]:
    """Past these ends, all numbers give its readers the same result, so they need no steps."""
    readers = [] if value.is_graph_output() else list(links.readers(value))
    for gate in (each for each in readers if kind(each) in ("Sigmoid", "HardSigmoid")):
        is_hard = kind(gate) == "HardSigmoid" and attribute(gate, "alpha", 0.2) > 0
        if is_hard and readers == [gate]:
            return hard_sigmoid(gate)
        product = links.only_reader(gate.outputs[0])
        is_gated = product and kind(product) == "Mul" and {*readers} == {gate, product}
        if is_gated and (is_hard or kind(gate) == "Sigmoid"):
            return hard_sigmoid(gate)[0] if is_hard else _SILU_FLOOR, math.inf
    return -math.inf, math.inf


@dataclass(frozen=True, eq=False)
class Bridge:
    node: ir.Node
    maps: Sequence[ir.Value]  # the inputs that it reads in integers
    results: Sequence[ir.Value]
    number: float | None = None  # the other operand of an Add or a Mul

    @property
    def op(self) -> str:
        return kind(self.node)

    @classmethod
    def of(cls, node: ir.Node, wide: Workspace, *, pointwise: bool) -> Bridge | None:
        op, inputs = kind(node), operands(node)
        if op not in MOVING | _JOINING | (_POINTWISE if pointwise else set()) or is_kept(node):
            return None
        if op not in OPS or unhandled_part(node, wide.facts.opset) or not _has_kernel(node):
            return None
        results = node.outputs if op in MOVING else [result_of(node)]
        maps = inputs[:1] if op in MOVING else [x for x in inputs if tensor_of(x) is None]
        if not maps or any(wide.facts.dtype(x) != ir.DataType.FLOAT for x in (*maps, *results)):
            return None
        if any(each.is_graph_output() for each in results):
            return None
        if op in MOVING or maps == inputs:
            is_clamped = op == "HardSigmoid" and results[0] is not node.outputs[0]
            return None if is_clamped else cls(node, maps, results)
        (stored, *_) = (x for x in inputs if x not in maps)
        number = scalar_of(stored) if pointwise and op != "Concat" else None
        fits = wide.facts.fits_into(stored, wide.facts.shape(maps[0]))
        is_plain = number and math.isfinite(number) and fits
        return cls(node, maps, results, number) if is_plain else None


def _has_kernel(node: ir.Node) -> bool:
    if kind(node) == "Resize":
        # On integers, a linear Resize rounds down.
        crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not crops
    return kind(node) != "HardSigmoid" or attribute(node, "alpha", 0.2) > 0


def all_bridges(wide: Workspace) -> list[Bridge]:
    pointwise = has_pointwise_kernels(wide.target)
    return list(filter(None, (Bridge.of(node, wide, pointwise=pointwise) for node in wide.graph)))


def between(convolutions: Collection[ir.Node], bridges: Sequence[Bridge]) -> list[Bridge]:
    """Those that lead from maps which are in integers anyway to one of these convolutions."""
    read = {operands(node)[0] for node in convolutions}
    written, reached = set(map(result_of, convolutions)), []
    for each in bridges:
        if each.op in MOVING or (each.op == "Add" and each.number is None):
            # Rounding a float term of a sum would cost as much as rounding the sum.
            follows = all(x in written or x in read for x in each.maps)
        else:
            follows = not written.isdisjoint(each.maps)
        if follows:
            reached.append(each)
            written.update(each.results)
    leading = []
    for each in reversed(reached):
        if not read.isdisjoint(each.results):
            leading.append(each)
            read.update(each.maps)
    return leading[::-1]
