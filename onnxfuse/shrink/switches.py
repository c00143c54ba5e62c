"""A model that holds every item both wide and narrow, with an input that picks the form.

One session can then measure any choice of items, where a file for each would cost a load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, in_place_of
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Fact
from onnxfuse.graph.nodes import attribute, kind, subgraphs
from onnxfuse.ops.definition import Results
from onnxfuse.shrink.items import Item

Variant = Callable[[ir.Node, Builder], Results]
Branch = Callable[[Builder], list[ir.Value]]


class Switchboard:
    def __init__(self, wide: Workspace, items: Sequence[Item]) -> None:
        self.workspace, self._copies = wide.fork(is_only_run_here=True)
        self._numbers = {item: index for index, item in enumerate(items)}
        self.flags = ir.val(self.workspace.fresh_name("narrowed"), ir.DataType.BOOL, [len(items)])
        self.workspace.graph.inputs.append(self.flags)
        self.workspace.facts[self.flags] = Fact(ir.DataType.BOOL, (len(items),))
        for node in self._copies.values():
            driver.edit(node, _muted, self.workspace)

    def switch(self, node: ir.Node, item: Item, narrow: Variant) -> None:
        """Put a node into an If, whose other branch holds what `narrow` makes of it."""

        def rewrite(copy: ir.Node, build: Builder) -> Replacement:
            read = [value for value in copy.outputs if links.is_used(value)]

            def branch(variant: Variant, inner: Builder) -> list[ir.Value]:
                replaced = in_place_of(copy, variant(copy, inner))
                return [replaced[value] for value in read]

            chosen = self._either(item, partial(branch, narrow), partial(branch, _same), build)
            return dict(zip(read, chosen, strict=True))

        driver.edit(self._copies[node], rewrite, self.workspace)

    def switch_weight(
        self, item: Item, readers: Sequence[ir.Node], make: Callable[[Builder], ir.Value]
    ) -> None:
        """Switching the readers saves copying the weight at run time, but each has one switch."""
        weight = self.workspace.graph.initializers[item.name]

        def narrow(node: ir.Node, build: Builder) -> Results:
            return build.copy(
                node, [make(build) if x is weight else x for x in node.inputs]
            ).outputs

        def either(build: Builder) -> ir.Value:
            return self._either(
                item, lambda b: [make(b)], lambda b: [b.op("Identity", weight)], build
            )[0]

        copies = [self._copies[node] for node in readers]
        if all(self.workspace.is_alive(each) and not subgraphs(each) for each in copies):
            for node in dict.fromkeys(readers):
                self.switch(node, item, narrow)
        else:
            driver.recompute(weight, either, self.workspace)

    def _either(
        self, item: Item, narrow: Branch, wide: Branch, build: Builder
    ) -> Sequence[ir.Value]:
        flag = build.op("Gather", self.flags, build.const(self._numbers[item]))
        graphs = {"then_branch": build.subgraph(narrow), "else_branch": build.subgraph(wide)}
        attributes = ir.convenience.convert_attributes(graphs)
        return build.node("If", [flag], attributes, len(graphs["then_branch"].outputs)).outputs


def _same(node: ir.Node, build: Builder) -> Results:
    return build.copy(node, node.inputs).outputs


def _muted(node: ir.Node, build: Builder) -> Replacement:
    """Two runs must differ by their switches alone, so each draw gives a fixed number."""
    if kind(node) in ("RandomNormal", "RandomNormalLike"):
        # A scale of 0 would abort onnxruntime.
        return build.op("Sub", node.outputs[0], node.outputs[0])
    if kind(node) in ("RandomUniform", "RandomUniformLike"):
        middle = (attribute(node, "low", 0.0) + attribute(node, "high", 1.0)) / 2
        return build.copy(node, node.inputs, low=middle, high=middle).outputs[0]
    return None
