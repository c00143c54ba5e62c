"""Runs rules to a fixed point with a worklist."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from itertools import count

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.commit import commit
from onnxfuse.engine.rule import ANY_OP, Rewrite, Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind, walk
from onnxfuse.ops import DeclinedError

# Rules that undo each other would never end. No sound set of rules comes near this.
_MAX_REWRITES_PER_NODE = 200
_MAX_SWEEPS = 50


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
    if not everywhere.rules:
        return False
    # The worklist revisits neighbours only. Another sweep finds what a far change made possible.
    # Nor can a rule look ahead in a sweep that is still inferring the facts.
    is_inferred = all(n.outputs[0] in workspace.facts for n in workspace.graph if n.outputs)
    has_changed = False
    for _ in range(_MAX_SWEEPS):
        last = _sweep(workspace, everywhere, nearby)
        if last is None and is_inferred:
            return has_changed
        is_inferred, has_changed = True, has_changed or last is not None
    raise RuntimeError(f"rule '{last}' never reaches a fixed point")


def _sweep(workspace: Workspace, everywhere: _Index, nearby: _Index) -> str | None:
    """Returns the last rule that applied."""
    position = {node: index for index, node in enumerate(walk(workspace.graph))}
    tickets = count()
    queue = [(index, 1, next(tickets), node) for node, index in position.items()]
    waiting = dict.fromkeys(position, everywhere)
    allowance, last = _MAX_REWRITES_PER_NODE * (len(position) + 1), None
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
            allowance, last = allowance - 1, rule.name
            if allowance < 0:
                raise RuntimeError(f"rule '{rule.name}' never reaches a fixed point")
            for each in (*touched, node):
                if each not in waiting:
                    heapq.heappush(queue, (position.setdefault(each, here), 0, next(tickets), each))
                waiting[each] = nearby
            break
    workspace.tidy(reorder=last is not None)
    return last


def attempt(rule: Rule, node: ir.Node, workspace: Workspace) -> list[ir.Node] | None:
    """Try one rule on one node. Returns the nodes to look at again, or None if it did not apply."""
    try:
        touched = apply(rule, node, workspace)
    except DeclinedError as reason:
        if rule.role == "lowering":
            workspace.journal.lowering_failed(rule.name, node, str(reason))
        elif rule.role != "simplification":
            workspace.journal.decline(rule.name, node, str(reason))
        return None
    if rule.role == "fusion":
        workspace.journal.forget(rule.name, node)
    return touched


def apply(rule: Rule, node: ir.Node, workspace: Workspace) -> list[ir.Node] | None:
    """As `attempt`, for a caller that cannot do without the rewrite: a decline is raised."""
    assert isinstance(node.graph, ir.Graph)
    build, touched = Builder(workspace, node.graph), None
    try:
        result = rule.rewrite(node, build)
        if result is not None:
            replacement = {node.outputs[0]: result} if isinstance(result, ir.Value) else result
            touched = commit(rule, node, build, replacement)
    finally:
        if touched is None:
            build.abandon()
    return touched


def edit(node: ir.Node, rewrite: Rewrite, workspace: Workspace) -> None:
    """Make one rewrite that the caller has already decided on."""
    apply(Rule("edit", "", frozenset(), rewrite, "lowering", verbatim=True), node, workspace)


def recompute(weight: ir.Value, make: Callable[[Builder], ir.Value], workspace: Workspace) -> None:
    """Let the readers of a stored weight read what `make` builds, at the start of the graph."""
    edit(workspace.graph[0], lambda _first, build: {weight: make(build)}, workspace)
