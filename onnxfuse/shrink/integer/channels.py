"""Evens out the channels of the maps between convolutions, which share one step in uint8.

Relu, pooling and sums commute with a positive factor on each channel. So the convolutions that
write such a stretch of maps can divide by it, and those that read it multiply again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Array, array_of, tensor_of
from onnxfuse.graph.nodes import attribute, kind, operand, operands
from onnxfuse.shrink.integer.feature_maps import FeatureMap, watch_maps
from onnxfuse.shrink.keeping import is_kept
from onnxfuse.shrink.observe import Observer
from onnxfuse.shrink.readers import is_quantized

_COMMUTING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "Add", "Sum")
# What this reads is multiplied again after it, where that costs next to nothing.
_POOL = "GlobalAveragePool"
# How far a channel's range is taken towards the others'. The rest would coarsen the weights.
_STRENGTH = 0.65


@dataclass(eq=False)
class _Stretch:
    values: dict[ir.Value, None] = field(default_factory=dict)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    is_closed: bool = True  # nothing else sees its values


def is_stored_conv(node: ir.Node) -> bool:
    """A float32 convolution of the main graph, whose weights and bias are stored."""
    if kind(node) != "Conv" or is_quantized(node) or tensor_of(node.inputs[0]) is not None:
        return False
    if is_kept(node):
        return False
    weights, bias = tensor_of(node.inputs[1]), operand(node, 2)
    has_bias_at_hand = bias is None or tensor_of(bias) is not None
    return weights is not None and weights.dtype == ir.DataType.FLOAT and has_bias_at_hand


def even_out(wide: Workspace, observer: Observer) -> None:
    stretches = [each for each in _stretches(wide) if each.is_closed and each.readers]
    ranks = {
        operands(node)[0].name or "": len(_weights(each.writers[0]).shape)
        for each in stretches
        for node in each.readers
    }
    maps = watch_maps(wide, ranks, (), observer)
    divided: dict[ir.Node, Array] = {}
    multiplied: dict[ir.Node, Array] = {}
    for stretch in stretches:
        if (factors := _factors(stretch, maps)) is not None:
            divided |= dict.fromkeys(stretch.writers, factors)
            multiplied |= dict.fromkeys(stretch.readers, factors)
    for node in [node for node in wide.graph if node in divided or node in multiplied]:
        driver.edit(node, partial(_rescaled, multiplied.get(node), divided.get(node)), wide)
    wide.tidy(reorder=True)


def _stretches(wide: Workspace) -> Iterator[_Stretch]:
    seen: set[ir.Value] = set()
    for first in (node.outputs[0] for node in wide.graph if is_stored_conv(node)):
        stretch, pending = _Stretch(), [] if first in seen else [first]
        while pending:
            if (value := pending.pop()) not in stretch.values:
                stretch.values[value] = None
                pending += _neighbours(value, stretch, wide)
        seen.update(stretch.values)
        shapes = {(len(w.shape), len(w)) for w in map(_weights, stretch.writers)}
        stretch.is_closed &= len(shapes) == 1
        # Other factors for each of its readers would store a shared weight once for each.
        convs = (node for node in (*stretch.writers, *stretch.readers) if kind(node) != _POOL)
        stretch.is_closed &= all(links.use_count(operands(node)[1]) == 1 for node in convs)
        yield stretch


def _neighbours(value: ir.Value, stretch: _Stretch, wide: Workspace) -> list[ir.Value]:
    found, writer = [], value.producer()
    if writer and is_stored_conv(writer):
        stretch.writers.append(writer)
    elif writer and kind(writer) in _COMMUTING and value is writer.outputs[0]:
        found += operands(writer)
    else:
        stretch.is_closed = False
        return []
    stretch.is_closed &= not value.is_graph_output()
    for node in dict.fromkeys(links.readers(value)):
        if node.graph is wide.graph and (is_stored_conv(node) or kind(node) == _POOL):
            stretch.readers.append(node)
        elif node.graph is wide.graph and kind(node) in _COMMUTING:
            found.append(node.outputs[0])
        else:
            stretch.is_closed = False
    return found


def _weights(conv: ir.Node) -> Array:
    weights = array_of(conv.inputs[1])
    assert weights is not None
    return weights


def _by_group(conv: ir.Node) -> Array:
    """Its weights by group, result channel, input channel and place."""
    weights, groups = _weights(conv), attribute(conv, "group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _factors(stretch: _Stretch, maps: Mapping[str, FeatureMap]) -> Array | None:
    convs = [node for node in stretch.readers if kind(node) != _POOL]
    seen = [maps.get(operands(node)[0].name or "") for node in convs]
    if not convs or None in seen:
        return None
    peaks = [np.maximum(each.high, -each.low) for each in seen if each]
    sizes = np.max([each / each.max() for each in peaks], axis=0)
    reach = np.zeros_like(sizes)
    for weights in map(_by_group, convs):
        level = weights / (np.abs(weights).max(axis=(2, 3), keepdims=True) + 1e-30)
        reach += np.square(level).mean(axis=(1, 3)).ravel()
    if not reach.any():
        return None
    # A channel that was quiet on these inputs may be loud on others.
    sizes = np.maximum(sizes / np.median(sizes[sizes > 0]), 0.5)
    reach = np.maximum(np.sqrt(reach / np.median(reach[reach > 0])), 0.1)
    return np.asarray(sizes**_STRENGTH / reach ** (1 - _STRENGTH), np.float32)


def _rescaled(
    multiplied: Array | None, divided: Array | None, node: ir.Node, build: Builder
) -> ir.Value:
    x = operands(node)[0]
    if kind(node) == _POOL:
        assert multiplied is not None
        factors = multiplied.reshape(-1, *[1] * (len(build.shape(x)) - 2))
        return build.op("Mul", node.outputs[0], build.stored(factors, "channel_factors"))
    weights, bias = _by_group(node), operand(node, 2)
    if multiplied is not None:
        weights = weights * multiplied.reshape(len(weights), 1, -1, 1)
    if divided is not None:
        weights = weights / divided.reshape(len(weights), -1, 1, 1)
        if bias is not None:
            bias = build.stored(array_of(bias) / divided, f"{bias.name}_even")
    even = build.stored(weights.reshape(_weights(node).shape), f"{operands(node)[1].name}_even")
    return build.copy(node, [x, even, bias]).outputs[0]
