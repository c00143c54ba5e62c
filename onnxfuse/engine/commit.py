"""Puts a finished replacement into the graph, whole or not at all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from onnxfuse.engine import guards
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.recording import record
from onnxfuse.engine.rule import Rule
from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, label, made_by, operands, subgraphs, walk
from onnxfuse.ops import RANDOM, DeclinedError
from onnxfuse.runtimes.features import Feature

_MAX_CONSTANT_NODE_BYTES = 1 << 16
# With more readers than this, losing one does not let a rule apply to another.
_FEW_READERS = 4


def commit(
    rule: Rule, root: ir.Node, build: Builder, replacement: Mapping[ir.Value, ir.Value]
) -> list[ir.Node] | None:
    """Apply the rewrite and return the nodes to look at again; None if it changes nothing.

    Raises DeclinedError before anything is touched.
    """
    workspace = build.workspace
    replaced = {old: new for old, new in replacement.items() if _is_change(old, new, build)}
    if not replaced:
        return None
    _check(rule, root, build, replaced)
    name = workspace.journal.original(root)
    if workspace.recorder is not None:
        record(workspace.recorder, rule, root, build, replaced)
    if build.inlined is not None:
        build.inlined.outputs.clear()
        build.nodes += build.inlined
        build.inlined.remove(list(build.inlined))
    touched: list[ir.Node] = []
    heirs = Counter(replaced.values())
    for old, new in replaced.items():
        if old.is_graph_output() and (heirs[new] > 1 or not _can_take_name(old, new, build)):
            heirs[new] -= 1
            replaced[old] = alias = _alias(new, build)
            if alias.const_value is None and new.producer() not in build.nodes:
                touched += links.redirect(old, new)

    fresh, producers = set(build.nodes), [n for old in replaced if (n := old.producer())]
    for node in producers:
        node.name = label(node)  # An unnamed node goes by its output, which it is about to lose.
    build.graph.insert_before(root, build.nodes)
    # A new If may read the value that it replaces.
    inner = (each for node in build.nodes for body in subgraphs(node) for each in walk(body))
    spared = dict.fromkeys([*build.nodes, *inner])
    workspace.owners.update({body: node for node in spared for body in subgraphs(node)})
    moved: dict[ir.Value, ir.Value] = {}
    for old, new in replaced.items():
        if (
            new not in moved
            and (new.producer() in fresh or old.is_graph_output())
            and old.producer()
        ):
            _hand_over(old, new, fresh, build)
            moved[new] = old
            touched += links.readers(old)
        else:
            touched += links.redirect(old, moved.get(new, new), sparing=spared)
            if old.is_initializer() and new.producer() in fresh and not links.is_used(old):
                _pass_name(old, new)

    freed: list[ir.Value] = []
    candidates = [*producers, *build.nodes, *filter(None, (new.producer() for new in moved))]
    consumed = {*producers, *build.claimed}
    removed = workspace.remove_dead(candidates, lambda n: freed.extend(operands(n)), consumed)
    added = [node for node in build.nodes if workspace.is_alive(node)]
    # A node that a lowering only builds again on other inputs is no part of what it lowers.
    apart = fresh.union(build.copied if rule.role == "lowering" else ()) - {root}
    gone = [node for node in reversed(removed) if node not in apart]
    workspace.journal.rewrote(rule.name, rule.role, name, gone, added)
    for value in freed:
        if links.use_count(value) <= _FEW_READERS:
            touched += links.readers(value)
    return added + touched


def _is_change(old: ir.Value, new: ir.Value, build: Builder) -> bool:
    if old is new or not links.is_used(old):
        return False
    identity = made_by(old, "Identity")
    if identity is None or identity.inputs[0] is not new or not old.is_graph_output():
        return True
    # An output needs a node of its own when its value already goes by another name.
    producer = new.producer()
    return producer is not None and _is_renamable(new, producer, old.graph, build)


def _is_renamable(value: ir.Value, producer: ir.Node, graph: object, build: Builder) -> bool:
    # Parity finds a random op by the name of its output, and an opaque op stays as it is.
    settled = kind(producer) in RANDOM or not build.workspace.is_understood(producer)
    return producer.graph is graph and not value.is_graph_output() and not settled


def _can_take_name(old: ir.Value, new: ir.Value, build: Builder) -> bool:
    producer = new.producer()
    if producer is None:
        return False
    return producer.graph is None or _is_renamable(new, producer, old.graph, build)


def _alias(value: ir.Value, build: Builder) -> ir.Value:
    tensor = tensor_of(value)
    small = tensor is not None and (build.facts.nbytes(value) or 0) <= _MAX_CONSTANT_NODE_BYTES
    if small and not links.use_count(value):
        node = ir.node("Constant", [], {"value": tensor})
        node.outputs[0].const_value = tensor
    else:
        node = ir.node("Identity", [value])
    node.name = build.workspace.fresh_name(node.op_type)
    node.outputs[0].name = build.workspace.fresh_name("alias")
    build.facts[node.outputs[0]] = build.facts[value]
    build.nodes.append(node)
    return node.outputs[0]


def _hand_over(old: ir.Value, new: ir.Value, fresh: set[ir.Node], build: Builder) -> None:
    """Let the producer of `new` write `old`, which keeps its name and its readers."""
    wrapping = [use for use in old.uses() if use.node in fresh]
    links.swap_producers(old, new)
    links.redirect(new, old)
    for node, index in wrapping:
        links.set_input(node, index, new)
    old.const_value, new.const_value = new.const_value, None
    if old.const_value is not None or _vagueness(new, build) < _vagueness(old, build):
        build.facts[old] = build.facts[new]


def _pass_name(weight: ir.Value, computed: ir.Value) -> None:
    assert isinstance(weight.graph, ir.Graph) and weight.name
    del weight.graph.initializers[weight.name]
    computed.name = weight.name


def _vagueness(value: ir.Value, build: Builder) -> float:
    shape = build.facts.shape(value)
    return math.inf if shape is None else sum(not build.can_read(dim) for dim in shape)


def _check(rule: Rule, root: ir.Node, build: Builder, replaced: dict[ir.Value, ir.Value]) -> None:
    workspace = build.workspace
    if any(node.graph is not build.graph for node in build.claimed):
        raise DeclinedError("a part of it lies outside this subgraph")
    guards.keep_types(replaced, build.facts)
    if not rule.verbatim:
        producers = filter(None, (value.producer() for value in replaced))
        guards.know_every_part([*producers, *build.claimed, *build.copied], build.facts.opset)
    guards.keep_expandable(build)
    names = map(workspace.journal.original, (root, *build.claimed)) if workspace.left_out else ()
    if any((rule.name, name) in workspace.left_out for name in names):
        raise DeclinedError("it failed its check, and was left out")
    if rule.role == "lowering":
        return
    if rule.name in workspace.disabled:
        raise DeclinedError(f"the rule is switched off (--disable {rule.name})")
    guards.release_interior(build, replaced)
    guards.keep_quantized_groups(build.claimed)
    if not build.target.allows(Feature.RESPELLED_GROUP_NORM):
        guards.keep_group_norms(replaced)
    if workspace.budget is not None and len(workspace.journal.optional) >= workspace.budget:
        raise DeclinedError("left out to find a fault")
