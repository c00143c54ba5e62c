"""Makes names unique as they are written, without renaming anything in the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir


def rename_equal_nodes(nodes: Iterable[onnx.NodeProto]) -> bool:
    """onnxruntime refuses a graph in which two nodes share a name. Returns whether any did."""
    named = [(node, node.name) for node in nodes if node.name]
    taken = {name for _, name in named}
    if len(taken) == len(named):
        return False
    seen: set[str] = set()
    suffixes: Counter[str] = Counter()
    for node, name in named:
        if name in seen:
            node.name = _fresh(name, taken, suffixes)
            taken.add(node.name)
        seen.add(name)
    return True


def reads_names(node: ir.Node) -> bool:
    """Whether an op may find its subgraphs' inputs and outputs by name, as BeamSearch does."""
    return node.domain != ""


def borrowed(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph reads from the graphs around it."""
    own = {graph, *graph.subgraphs()}
    read = (value for node in graph.all_nodes() for value in node.inputs if value is not None)
    return list(dict.fromkeys(value for value in read if value.graph not in own))


def _fresh(name: str, taken: set[str], suffixes: Counter[str]) -> str:
    while True:
        suffixes[name] += 1
        if (candidate := f"{name}_{suffixes[name]}") not in taken:
            return candidate


class ValueNames:
    """The name under which each value is written.

    onnx_ir numbers new values per graph, and a moved node brings its names along, so two values
    that one graph can see may share a name. The later one gets a suffix.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._renamed: dict[ir.Value, str] = {}

    def __getitem__(self, value: ir.Value | None) -> str:
        return "" if value is None else self._renamed.get(value) or value.name or ""

    def is_visible(self, name: str) -> bool:
        return name in self._taken

    @contextmanager
    def scope(self, graph: ir.Graph, *, fixed_interface: bool) -> Iterator[None]:
        """Names the values of `graph`. They are visible to it and its subgraphs only."""
        interface = dict.fromkeys([*graph.inputs, *graph.outputs])
        interior = [*graph.initializers.values(), *(out for node in graph for out in node.outputs)]
        added = []
        for value in dict.fromkeys([*interface, *interior]):
            name = value.name
            # An empty name marks an optional output that is left out.
            if not name and not value.uses() and value not in interface:
                continue
            if name in self._taken and fixed_interface and value in interface:
                continue
            if not name or name in self._taken:
                name = self._renamed[value] = _fresh(name or "value", self._taken, self._suffixes)
            self._taken.add(name)
            added.append(name)
        yield
        self._taken.difference_update(added)
