"""Keeps maps in uint8 from one integer convolution to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import onnx_ir as ir

from onnxfuse.engine import driver, structure
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.shrink.integer.bridges import (
    MOVING,
    Bridge,
    all_bridges,
    between,
    hard_sigmoid,
    result_of,
    telling_range,
)
from onnxfuse.shrink.integer.convolutions import Convolution
from onnxfuse.shrink.integer.feature_maps import watch_ends
from onnxfuse.shrink.integer.qdq import Range
from onnxfuse.shrink.items import Copies
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.shrink.observe import Observer

_GATE = Range.spanning(0, 1)
_MAP = structure.anything()
_SILU = structure.result_of("Mul", _MAP, structure.result_of("Sigmoid", _MAP))


class Islands:
    """Knows the range of every map that some choice of these convolutions would round."""

    def __init__(self, layers: Sequence[Convolution], wide: Workspace, observer: Observer) -> None:
        self._graph = wide.graph
        self._ranges = {value: span for each in layers for value, span in each.ranges.items()}
        bridges = between([node for each in layers for node in each.nodes], all_bridges(wide))
        needed = {each: [*each.maps, *each.results] * (each.op not in MOVING) for each in bridges}
        unseen = [x for own in needed.values() for x in own if x not in self._ranges]
        for value, ends in watch_ends(wide, unseen, observer).items():
            self._ranges[value] = Range.spanning(*ends, within=telling_range(value))
        self._bridges = [each for each in bridges if self._ranges.keys() >= {*needed[each]}]

    def write(self, layers: Sequence[Convolution], workspace: Workspace, copies: Copies) -> None:
        """Rewrite the copies of these convolutions, and of the nodes that lie between them."""
        by_node = {node: each for each in layers for node in each.nodes}
        bridges = between(by_node, self._bridges)
        writer = _Writer(by_node, bridges, self._ranges)
        for node in self._graph:
            if node in by_node or node in writer.bridges or writer.rounds(node):
                driver.edit(copies[node], partial(writer.rewritten, node), workspace)
            elif _has_float_weights(node) and not writer.rounded.isdisjoint(_sources(node)):
                driver.edit(copies[node], _kept_in_float, workspace)
            elif kind(node) == "Mul" and not writer.rounded.isdisjoint(node.inputs):
                driver.edit(copies[node], _closed_gate, workspace)
            elif kind(node) == "Softmax" and by_node:
                driver.edit(copies[node], _softmax_in_parts, workspace)


class _Writer:
    def __init__(
        self,
        layers: Mapping[ir.Node, Convolution],
        bridges: Sequence[Bridge],
        seen: Mapping[ir.Value, Range],
    ) -> None:
        self._layers, self._ranges = layers, dict(seen)
        self.bridges = {each.node: each for each in bridges}
        # Every reader of these gets them rounded.
        self.rounded = {*map(result_of, layers), *(x for each in bridges for x in each.results)}
        # These hold the integers of the map before them, which only stand for other numbers.
        self._relabelled: set[ir.Node] = set()
        self._suit_readers(bridges)
        for each in bridges:
            self._follow_inputs(each)

    def _suit_readers(self, bridges: Sequence[Bridge]) -> None:
        """A map that only one bridge reads takes a range at which that bridge has no work."""
        # The number in each map that the sums and factors after it turn into zero.
        zeros: dict[ir.Value, float] = {}
        for each in reversed(bridges):
            # After Relu or Clip, a kernel is fused only if the range itself does the clamping.
            free = [
                x
                for x in each.maps
                if links.only_reader(x) is each.node and not made_by(x, "Relu", "Clip")
            ]
            for x in filter(self.rounded.__contains__, free):
                if each.op == "Concat":
                    self._ranges[x] = self._ranges[each.results[0]]
                elif (number := each.number) is not None:
                    zero = zeros.get(each.results[0], 0)
                    zeros[x] = zero - number if each.op == "Add" else zero / number
                    self._ranges[x] = self._ranges[x].reaching(zeros[x])

    def _follow_inputs(self, bridge: Bridge) -> None:
        own, number, result = self._ranges[bridge.maps[0]], bridge.number, bridge.results[0]
        if bridge.op in MOVING:
            self._ranges |= dict.fromkeys(bridge.results, own)
        elif bridge.op == "HardSigmoid":
            self._ranges[result] = _GATE
        elif number is not None and result is bridge.node.outputs[0]:
            found = own.plus(number) if bridge.op == "Add" else own.times(number)
            self._ranges[result] = found or self._ranges[result]
            self._relabelled.update([bridge.node] if found else [])

    def rounds(self, node: ir.Node) -> bool:
        return not self.rounded.isdisjoint(node.outputs)

    def _as_read(self, original: ir.Value, copy: ir.Value, build: Builder) -> ir.Value:
        return copy if original in self.rounded else self._ranges[original].rounded(copy, build)

    def rewritten(self, node: ir.Node, copy: ir.Node, build: Builder) -> Replacement:
        reads, results = dict(zip(operands(node), operands(copy), strict=True)), copy.outputs
        if node in self._layers:
            x = operands(node)[0]
            read = self._as_read(x, reads[x], build)
            results = [self._layers[node].on(node, read, self._ranges[x], copy, build)]
        elif bridge := self.bridges.get(node):
            maps = {x: self._as_read(x, reads[x], build) for x in bridge.maps}
            if node in self._relabelled:
                return self._ranges[node.outputs[0]].meant(_integers_of(*maps.values()), build)
            if bridge.op == "HardSigmoid":
                return _GATE.meant(_gate(node, maps[bridge.maps[0]], build), build)
            if bridge.number is not None:
                reads = dict.fromkeys(reads, _exactly(bridge.number, build))
            results = build.copy(copy, [x and (reads | maps)[x] for x in node.inputs]).outputs
        return {
            old: self._ranges[original].rounded(new, build) if original in self.rounded else new
            for original, old, new in zip(node.outputs, copy.outputs, results, strict=True)
        }


def _integers_of(rounded: ir.Value) -> ir.Value:
    node = made_by(rounded, "DequantizeLinear")
    assert node is not None
    return operands(node)[0]


def _exactly(number: float, build: Builder) -> ir.Value:
    span = Range.spanning(number, number)
    return span.meant(build.const(255 if number > 0 else 0, ir.DataType.UINT8), build)


def _gate(node: ir.Node, x: ir.Value, build: Builder) -> ir.Value:
    """HardSigmoid has no integer kernel, but Add has one, and uint8 clamps that at both ends."""
    low, high = hard_sigmoid(node)
    shifted = build.op("Add", x, _exactly(-low, build))
    return Range.spanning(0, high - low).integers(shifted, build)


def _closed_gate(node: ir.Node, build: Builder) -> Replacement:
    """onnxruntime dequantizes a map for each reader, and would then not see a SiLU."""
    found = structure.first_match(_SILU, node.outputs[0])
    if found is None or not build.target.runs("ms.QuickGelu", ir.DataType.FLOAT):
        return None
    return build.op("ms.QuickGelu", found[_MAP], alpha=1.0)


def _softmax_in_parts(node: ir.Node, build: Builder) -> Replacement:
    """Over a map's channels, onnxruntime's kernel goes pixel by pixel, and is four times slower.

    Beside integer convolutions, that is a tenth of a YOLO's time.
    """
    (x,), facts = operands(node), build.facts
    shape = facts.shape(x) or ()
    is_of_map = len(shape) == 4 and attribute(node, "axis", -1) % 4 == 1
    if not (is_of_map and isinstance(shape[1], int) and shape[1] and shape[2:] != (1, 1)):
        return None
    if facts.dtype(x) != ir.DataType.FLOAT or is_kept(node) or not build.target.is_tuned_for_cpu:
        return None
    powers = build.op("Exp", build.op("Sub", x, build.reduce("ReduceMax", x, 1)))
    return build.op("Div", powers, build.reduce("ReduceSum", powers, 1))


def _has_float_weights(node: ir.Node) -> bool:
    return kind(node) in ("Conv", "ConvTranspose") or (kind(node) == "Gemm" and is_kept(node))


def _sources(node: ir.Node) -> Iterator[ir.Value]:
    """onnxruntime carries a DequantizeLinear past the ops that only move numbers."""
    yield (x := operands(node)[0])
    while (step := x.producer()) and kind(step) in MOVING:
        yield (x := operands(step)[0])


def _kept_in_float(node: ir.Node, build: Builder) -> Replacement:
    """onnxruntime would round the weights of a float Conv that reads DequantizeLinear."""
    x, *rest = node.inputs
    assert x is not None
    return build.copy(node, [build.op("Max", x, build.like(-3e38, x)), *rest]).outputs[0]
