"""Runs rules to a fixed point with a worklist."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from itertools import count

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.commit import commit
from onnxfuse.engine.rule import ANY_OP, DeclinedError, Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind, walk

# Rules that undo each other would never end. No sound set of rules comes near this.
_MAX_REWRITES_PER_NODE = 200


class _Index(dict[str, list[Rule]]):
    """The rules for each op, in the order in which they were given."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)

    def __missing__(self, op: str) -> list[Rule]:
        self[op] = [rule for rule in self.rules if op in rule.roots or ANY_OP in rule.roots]
        return self[op]


def run(workspace: Workspace, rules: Sequence[Rule], cleanup: Sequence[Rule] = ()) -> bool:
    """Apply `rules` everywhere until none applies, and `cleanup` around whatever they change."""
    # A fusion that is switched off is still tried, so that its decline can say so.
    active = [
        r for r in (*cleanup, *rules) if r.role == "fusion" or r.name not in workspace.disabled
    ]
    everywhere, nearby = _Index(r for r in active if r in rules), _Index(active)
    changed = False
    if not everywhere.rules:
        return False
    # The worklist revisits neighbours only. Another sweep finds what a far change made possible.
    while _sweep(workspace, everywhere, nearby):
        changed = True
    return changed


def _sweep(workspace: Workspace, everywhere: _Index, nearby: _Index) -> bool:
    position = {node: index for index, node in enumerate(walk(workspace.graph))}
    tickets = count()
    queue = [(index, 1, next(tickets), node) for node, index in position.items()]
    waiting = dict.fromkeys(position, everywhere)
    allowance = start = _MAX_REWRITES_PER_NODE * (len(position) + 1)
    while queue:
        here, _, _, node = heapq.heappop(queue)
        index = waiting.pop(node)
        if not workspace.is_alive(node):
            continue
        workspace.ensure_facts(node)
        for rule in index[kind(node)]:
            touched = attempt(rule, node, workspace)
            if touched is None:
                continue
            allowance -= 1
            if allowance < 0:
                raise RuntimeError(f"rule '{rule.name}' never reaches a fixed point")
            for each in (*touched, node):
                if each not in waiting:
                    heapq.heappush(queue, (position.setdefault(each, here), 0, next(tickets), each))
                waiting[each] = nearby
            break
    workspace.tidy(reorder=allowance < start)
    return allowance < start


def attempt(rule: Rule, node: ir.Node, workspace: Workspace) -> list[ir.Node] | None:
    """Try one rule on one node. Returns the nodes to look at again, or None if it did not apply."""
    assert isinstance(node.graph, ir.Graph)
    build = Builder(workspace, node.graph)
    touched = None
    try:
        result = rule.rewrite(node, build)
        if result is not None:
            replacement = {node.outputs[0]: result} if isinstance(result, ir.Value) else result
            touched = commit(rule, node, build, replacement)
        if rule.role == "fusion":
            workspace.journal.forget(rule.name, node)
    except DeclinedError as reason:
        if rule.role == "lowering":
            workspace.journal.lowering_failed(rule.name, node, str(reason))
        elif rule.role != "simplification":
            workspace.journal.decline(rule.name, node, str(reason))
    if touched is None:
        build.abandon()
    return touched
