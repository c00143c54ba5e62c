"""Where the boxes and edges of a small graph go: in layers, from top to bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from onnxfuse.report.optimization import Drawing

GAP = 14
SWEEPS = 3


@dataclass(eq=False)
class Slot:
    """A place in a layer: a box, or the lane of an edge that passes through."""

    layer: int
    width: float
    x: float = 0  # of the centre
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    boxes: list[Slot]
    routes: list[list[Slot]]  # for each edge, every slot from its source to its reader
    width: float
    layers: int


def lay_out(drawing: Drawing, widths: Sequence[float]) -> Layout:
    edges = sorted({(source, reader) for source, reader in drawing.edges if source < reader})
    depths = _depths(len(widths), edges)
    boxes = [Slot(depth, width) for depth, width in zip(depths, widths, strict=True)]
    routes = [_route(boxes[source], boxes[reader]) for source, reader in edges]
    slots = [*boxes, *(lane for route in routes for lane in route[1:-1])]
    layers: list[list[Slot]] = [[] for _ in range(max(depths, default=0) + 1)]
    for slot in slots:
        layers[slot.layer].append(slot)
    for _ in range(SWEEPS):
        for layer in layers:
            _arrange(layer, [slot.above for slot in layer])
        for layer in reversed(layers):
            _arrange(layer, [slot.below for slot in layer])
    left = min((slot.x - slot.width / 2 for slot in slots), default=0)
    for slot in slots:
        slot.x -= left
    right = max((slot.x + slot.width / 2 for slot in slots), default=0)
    return Layout(boxes, routes, right, len(layers))


def _depths(count: int, edges: list[tuple[int, int]]) -> list[int]:
    """Each box sits just above its first reader, which keeps edges short."""
    heights = [0] * count
    for source, reader in reversed(edges):
        heights[source] = max(heights[source], heights[reader] + 1)
    top = max(heights, default=0)
    return [top - height for height in heights]


def _route(source: Slot, reader: Slot) -> list[Slot]:
    route = [source, *(Slot(layer, 0) for layer in range(source.layer + 1, reader.layer)), reader]
    for upper, lower in pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _arrange(layer: list[Slot], neighbours: list[list[Slot]]) -> None:
    """Move each slot as near to the middle of its neighbours as the others leave room for."""
    wanted = {
        slot: fmean(other.x for other in others) if others else slot.x
        for slot, others in zip(layer, neighbours, strict=True)
    }
    layer.sort(key=wanted.__getitem__)
    free = float("-inf")
    for slot in layer:
        slot.x = max(wanted[slot], free + slot.width / 2)
        free = slot.x + slot.width / 2 + GAP
    drift = fmean(slot.x - wanted[slot] for slot in layer) if layer else 0
    for slot in layer:
        slot.x -= drift
