"""The record of one optimization: what was rewritten, what was declined, what to tell the user."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import onnx_ir as ir

from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import PRIVATE, kind, label
from onnxfuse.report.optimization import Decline

# Fusions and skipped work are reported with their declines. A lowering cannot be switched off.
Role: TypeAlias = Literal["simplification", "fusion", "skipping", "lowering"]

DECOMPOSE = "decompose"
_MAX_NAMES = 32


@dataclass(frozen=True)
class Origin:
    """The fusion that made a node, and the original nodes that it stands for."""

    rule: str
    nodes: tuple[str, ...]

    def __str__(self) -> str:
        more = ", ..." if len(self.nodes) > _MAX_NAMES else ""
        return f"onnxfuse {self.rule}: {', '.join(self.nodes[:_MAX_NAMES])}{more}"


@dataclass
class Journal:
    fusions: Counter[str] = field(default_factory=Counter)
    simplifications: Counter[str] = field(default_factory=Counter)
    wrappers: Counter[str] = field(default_factory=Counter)
    saved_bytes: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    origins: dict[ir.Node, Origin] = field(default_factory=dict)
    # The rule and the node of each rewrite that could have been left out, in order.
    optional: list[tuple[str, str]] = field(default_factory=list)
    # Each with the graph of its node, since two branches may use one name.
    declined: dict[ir.Node, dict[str, tuple[Decline, object]]] = field(default_factory=dict)

    @property
    def declines(self) -> list[Decline]:
        # A node that was rebuilt on other inputs is declined again, under the same name.
        found = (decline for by_rule in self.declined.values() for decline in by_rule.values())
        return list({(each.rule, each.node, graph): each for each, graph in found}.values())

    def decline(self, rule: str, node: ir.Node, reason: str) -> None:
        found = Decline(rule, self.original(node), reason)
        self.declined.setdefault(node, {})[rule] = found, node.graph

    def original(self, node: ir.Node) -> str:
        """The name in the user's model of the node that this one stands for."""
        return self.origins[node].nodes[-1] if node in self.origins else label(node)

    def cause(self, lowering: str, node: ir.Node) -> str:
        """A lowering cannot be switched off, but the rule that made its private op can."""
        if node in self.origins:
            return self.origins[node].rule
        return DECOMPOSE if node.domain == PRIVATE else lowering

    def lowering_failed(self, rule: str, node: ir.Node, reason: str) -> None:
        """A private op that no kernel takes goes back to its parts, so it was not fused."""
        self.decline(self.cause(rule, node), node, reason)
        if node.domain == PRIVATE and (origin := self.origins.pop(node, None)):
            self.fusions[origin.rule] -= 1

    def only_wrapped(self, node: ir.Node) -> None:
        """The fusion that made this node gets no kernel, so it is no faster than its parts."""
        if node in self.origins:
            self.wrappers[self.origins[node].rule] += 1

    def forget(self, rule: str, node: ir.Node) -> None:
        self.declined.get(node, {}).pop(rule, None)

    def rewrote(
        self, rule: str, role: Role, root: str, old: list[ir.Node], new: list[ir.Node]
    ) -> None:
        """Count a rewrite, and note on its main new node where that came from."""
        inherited = [self.origins[node] for node in old if node in self.origins]
        if role != "lowering":
            self.optional.append((rule, root))
        if role == "simplification":
            self.simplifications[rule] += 1
        if role == "skipping":
            self.fusions[rule] += 1
            return
        if role == "fusion":
            # A longer fusion takes the place of those that it swallows.
            swallowed = (self.origins.get(node) for node in old if node.domain == PRIVATE)
            self.fusions.subtract(origin.rule for origin in swallowed if origin)
            self.fusions[rule] += 1
            for node in old:
                self.declined.pop(node, None)
        if not new or (role != "fusion" and not inherited):
            return
        names = [
            name
            for node in old
            for name in (self.origins[node].nodes if node in self.origins else [label(node)])
        ]
        origin = Origin(rule if role == "fusion" else inherited[0].rule, tuple(names))
        main = max(reversed(new), key=_prominence)
        if role == "simplification" and main in self.origins:
            return  # It is a copy, which keeps its own.
        self.origins[main] = origin
        main.doc_string = str(origin)


def _prominence(node: ir.Node) -> tuple[bool, bool]:
    fused = bool(node.domain) or node.op_type.endswith(("Attention", "Normalization", "Embedding"))
    return fused, kind(node) not in LAYOUT
