"""The nodes around a Transpose that could work in the layout on its other side, and the cost."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.graph import links
from onnxfuse.graph.cuts import cheapest_side
from onnxfuse.graph.dims import Shape, product, terms_of
from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.graph.movement import permutation
from onnxfuse.graph.nodes import attribute, kind, made_by, operands
from onnxfuse.graph.views import inverse, moves_data
from onnxfuse.ops import DEQUANTIZE, QUANTIZE
from onnxfuse.ops.reordering import Reordered, reordered
from onnxfuse.ops.windows import crops, resized_axes
from onnxfuse.runtimes.features import Feature

# Stand for whatever has or needs a value in the other layout, and in the one that it has.
MOVED, STAYING = "moved", "staying"

_MAX_NODES, _MAX_READERS = 128, 16
# Where only axes of size 1 change places, no element moves.
_RESHAPE_COST, _TRANSPOSE_COST, _FORBIDDEN = 1, 1 << 10, 1 << 20
_MAX_COPIED_BYTES = 4096
_TYPICAL_SIZE = 32


def transposition_of(node: ir.Node, facts: Facts) -> list[int] | None:
    """The permutation of a Transpose, or of a Reshape that only moves axes of size 1."""
    if kind(node) not in ("Transpose", "Reshape"):
        return None
    before, after = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])
    if not before or not after or len(before) != len(after):
        return None
    if kind(node) == "Transpose":
        return permutation(node, len(before))
    ones, others = ([a for a, n in enumerate(before) if (n == 1) == one] for one in (True, False))
    if before == after or [before[axis] for axis in others] != [n for n in after if n != 1]:
        return None
    return [(ones if size == 1 else others).pop(0) for size in after]


def is_rearranged_for_free(value: ir.Value, facts: Facts) -> bool:
    """A constant that can be stored in the other layout, also behind a scale for all of it."""
    if (node := made_by(value, *DEQUANTIZE)) and facts.rank(node.inputs[1]) == 0:
        return links.use_count(value) == 1 and is_rearranged_for_free(operands(node)[0], facts)
    tensor = tensor_of(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
        return False
    return links.use_count(value) == 1 or tensor.nbytes <= _MAX_COPIED_BYTES


@dataclass
class Link:
    """A value of the region. It takes a Transpose unless all its ends are on one side."""

    shape: Shape
    order: Sequence[int]
    ends: dict[Hashable, None] = field(default_factory=dict)
    is_closed: bool = False  # No Transpose may be added here.
    # Transposes that lead from and to the other layout.
    entry: ir.Node | None = None
    exits: list[ir.Node] = field(default_factory=list)
    # Other Transposes, and readers of its shape, which do as well with either layout.
    flexible: list[ir.Node] = field(default_factory=list)

    def is_torn(self, moved: set[Hashable]) -> bool:
        return len({end in moved for end in self.ends}) > 1

    @property
    def cost(self) -> int:
        if self.is_closed and MOVED not in self.ends:
            return _FORBIDDEN
        return _TRANSPOSE_COST if moves_data(self.shape, self.order) else _RESHAPE_COST

    @property
    def volume(self) -> int:
        """About how many elements its Transpose copies."""
        terms = terms_of(product(self.shape)) if moves_data(self.shape, self.order) else ()
        return sum(factor * _TYPICAL_SIZE ** len(names) for names, factor in terms)


class Region:
    """In the other layout, axis i of each value is what axis `order[i]` is now."""

    def __init__(self, seed: ir.Value, order: list[int], build: Builder) -> None:
        self.order, self._graph = order, build.graph
        self._facts, self._target = build.facts, build.target
        # The first sweep infers each node as it comes to it, and the next one sees them all.
        self.is_known = True
        self.nodes: dict[ir.Node, Reordered] = {}
        values = self._grow(seed)
        self.nodes = self.nodes if self.is_known else {}
        self.links = {value: self._link(value, values) for value in values if self.nodes}
        self._remainders = [link for node in self.nodes if (link := self._remainder(node))]

    def best_move(self) -> set[Hashable] | None:
        """The nodes to move, if that leaves fewer Transposes, which copy no more than before."""
        every = [*self.links.values(), *self._remainders]
        moved = cheapest_side(((link.ends, link.cost) for link in every), MOVED, STAYING)
        before = [link for link in every if link.is_torn({MOVED})]
        after = [link for link in every if link.is_torn(moved)]
        is_cheaper = sum(link.cost for link in after) < sum(link.cost for link in before)
        copies_more = sum(link.volume for link in after) > sum(link.volume for link in before)
        return moved if is_cheaper and not copies_more else None

    def order_after(self, node: ir.Node) -> list[int]:
        """The same as `order`, for a result that may have fewer axes."""
        kept = [axis for axis in self.order if axis not in self.nodes[node].dropped]
        return [sorted(kept).index(axis) for axis in kept]

    def _grow(self, seed: ir.Value) -> dict[ir.Value, None]:
        values, queue, seen = {seed: None}, [seed], set[ir.Node]()
        for value in queue:
            if self._facts.rank(value) != len(self.order):
                continue
            for node in filter(None, (value.producer(), *self._readers(value))):
                if node in seen or node.graph is not self._graph or len(self.nodes) == _MAX_NODES:
                    continue
                seen.add(node)
                if node.outputs and node.outputs[0] not in self._facts:
                    self.is_known = False
                    return {}
                form = reordered(node, self.order, self._facts)
                if form is None or len(node.inputs) + len(node.outputs) > _MAX_NODES:
                    continue
                if kind(node) == "Resize" and not self._can_resize(node):
                    continue
                self.nodes[node] = form
                fresh = [each for each in self._laid_out(node) if each not in values]
                values.update(dict.fromkeys(fresh))
                queue += fresh
        return values

    def _can_resize(self, node: ir.Node) -> bool:
        """Every runtime resizes the axes after the second. Few resize others."""
        scaled, mode = resized_axes(node, self._facts), attribute(node, "mode", "nearest")
        if scaled is None or crops(node):
            return False
        axes = set(map(self.order.index, scaled))
        if not axes & {0, 1}:
            return True
        if len(self.order) != 4 or axes - {1, 2} or attribute(node, "antialias"):
            return False
        features = {
            "nearest": Feature.CHANNELS_LAST_NEAREST,
            "linear": Feature.CHANNELS_LAST_LINEAR,
        }
        return mode in features and self._target.allows(features[mode])

    def _laid_out(self, node: ir.Node) -> Iterator[ir.Value]:
        """The operands and results whose layout matters."""
        form = self.nodes[node]
        results = () if form.dropped else node.outputs
        for value in (*(node.inputs[index] for index in form.operands), *results):
            is_single = all(size == 1 for size in self._facts.shape(value) or ())
            if value and not is_single and not is_rearranged_for_free(value, self._facts):
                yield value

    def _readers(self, value: ir.Value) -> list[ir.Node]:
        return list(links.readers(value)) if links.use_count(value) <= _MAX_READERS else []

    def _link(self, value: ir.Value, values: dict[ir.Value, None]) -> Link:
        link, readers = Link(self._facts.shape(value) or (), self.order), self._readers(value)
        if not readers:
            link.ends.update({node: None for node in self.nodes if value in self._laid_out(node)})
        if value.is_graph_output() or len(readers) < links.use_count(value):
            link.ends[STAYING] = None
        producer = value.producer()
        for node in (producer, *readers):
            if node in self.nodes and node and value in self._laid_out(node):
                link.ends[node] = None
            elif node is None or node.graph is not self._graph:
                link.ends[STAYING] = None
            else:
                self._attach(link, node, values, is_reader=node is not producer)
        # Runtimes find an integer op by the Q/DQ nodes right beside it.
        grouped = any(in_quantized_group(node) for node in (producer, *readers) if node)
        link.is_closed = grouped or made_by(value, *QUANTIZE) is not None
        return link

    def _attach(
        self, link: Link, node: ir.Node, values: dict[ir.Value, None], *, is_reader: bool
    ) -> None:
        own, is_full = transposition_of(node, self._facts), len(link.shape) == len(self.order)
        if is_full and is_reader and kind(node) == "Shape":
            link.flexible.append(node)
            return
        if own is None or not is_full or all(v in values for v in (node.inputs[0], *node.outputs)):
            link.ends[STAYING] = None
            return
        other = self._facts.shape(node.outputs[0] if is_reader else node.inputs[0])
        outward, copies = own if is_reader else inverse(own), moves_data(link.shape, self.order)
        own_copies = moves_data(link.shape, outward)
        fits = other == tuple(link.shape[axis] for axis in self.order)
        if outward == self.order or (fits and not copies and not own_copies):
            link.ends[MOVED] = None
            link.exits += [node] * is_reader
            link.entry = link.entry if is_reader else node
        elif own_copies:
            link.flexible.append(node)
        else:
            link.ends[STAYING] = None

    def _remainder(self, node: ir.Node) -> Link | None:
        """A reduction that drops axes may leave the others in another order."""
        order, shape = self.order_after(node), self._facts.shape(node.outputs[0]) or ()
        if len(order) == len(self.order) or order == sorted(order):
            return None
        if (reader := links.only_reader(node.outputs[0])) and kind(reader) == "Transpose":
            return None  # The two merge.
        return Link(shape, order, {node: None, STAYING: None}, in_quantized_group(node))


def regions_at(node: ir.Node, build: Builder) -> Iterator[Region]:
    """After the node, and before it."""
    order = transposition_of(node, build.facts)
    if order is None or sorted(order) != list(range(len(order))) or order == sorted(order):
        return
    for seed, other in ((node.outputs[0], inverse(order)), (operands(node)[0], order)):
        yield Region(seed, other, build)


def may_meet_another(node: ir.Node, build: Builder) -> bool:
    """Whether a runtime that moves Transposes at load could cancel this one."""
    regions = list(regions_at(node, build))
    return not all(region.is_known for region in regions) or any(
        kind(other) == "Transpose" and other is not node
        for region in regions
        for link in region.links.values()
        for other in filter(None, (link.entry, *link.exits, *link.flexible))
    )
