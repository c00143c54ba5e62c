"""Defines our fused ops as model-local functions, so that a stock onnxruntime runs them.

Each name gets one body, since onnxruntime before 1.27 mixes up overloads. Where calls differ only
in a number, the body refers to an attribute of the call.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, Rule, in_place_of, rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Fact, fixed
from onnxfuse.graph.nodes import attribute, kind, kind_of, operands, walk
from onnxfuse.ops import FUNCTIONS, MASK_INPUTS, OPS
from onnxfuse.ops.definition import Results
from onnxfuse.ops.products import LINEAR_FUNCTIONS
from onnxfuse.targets import attention, bodies, chains, gemm, norm

Calls = dict[ir.Node, ir.Graph]


def _parts(call: ir.Node, build: Builder, *inputs: ir.Value) -> Results:
    expansion = OPS[kind(call)].expansion
    assert expansion is not None
    stand_in = ir.Node(call.domain, call.op_type, inputs, call.attributes.values())
    try:
        return expansion(stand_in, build)
    finally:
        links.detach(stand_in)


# The names of each function's inputs, and what builds its body.
_BODIES: dict[str, tuple[str, Callable[..., Results]]] = {
    **dict.fromkeys(LINEAR_FUNCTIONS, ("A B bias", gemm.body)),
    "ms.FusedAttention": (f"Q K V {bodies.OPTIONAL}", attention.body),
    "ms.LayerNormalization": ("X Scale B", norm.body),
    "onnxfuse.RMSNorm": ("X Scale", norm.body),
    "onnxfuse.ConvHardSwish": ("X W B", _parts),
    "onnxfuse.ExpSubScale": ("X Y S", _parts),
}


def take_out(model: ir.Model) -> list[ir.Function]:
    """Remove and return the definitions of our fused ops, whose calls say what they compute."""
    ours = [each for each in model.functions.values() if _is_fused_op(each)]
    for function in ours:
        del model.functions[function.identifier()]
    return ours


def _is_fused_op(function: ir.Function) -> bool:
    """A user's chain may have such a name too, and an older body may hold a Gemm's settings."""
    names = _BODIES.get(kind_of(function.domain, function.name), ("",))[0].split()
    settings = (
        found for node in function if kind(node) == "Gemm" for found in node.attributes.values()
    )
    return (
        function.doc_string == bodies.SIGNATURE
        and [value.name for value in function.inputs[:1]] == names[:1]
        and all(found.is_ref() for found in settings)
    )


def define(workspace: Workspace, cleanup: Sequence[Rule]) -> list[ir.Function]:
    """One function for each fused op. A call that its body cannot serve gets the kernels itself."""
    _apply_to_calls(workspace, _alike, _calls(workspace), cleanup)
    odd: dict[str, list[ir.Node]] = {}
    for op, calls in _calls(workspace).items():
        graphs = _bodies_of(calls, workspace)
        structures = {graph: bodies.structure(graph) for graph in set(graphs.values())}
        counts = Counter(structures[graph] for graph in graphs.values())
        usual: str | None = max(sorted(counts), key=counts.__getitem__)
        if chains.named(workspace, op):
            usual = None
        odd[op] = [call for call, graph in graphs.items() if structures[graph] != usual]
    _apply_to_calls(workspace, _unwrapped, odd, cleanup)
    # The calls that are left need no longer match those that went.
    if odd.get("ms.FusedAttention") and driver.run(workspace, [attention.absorb_swap], cleanup):
        _apply_to_calls(workspace, _alike, _calls(workspace), cleanup)
    return [_function(op, _bodies_of(calls, workspace)) for op, calls in _calls(workspace).items()]


def _calls(workspace: Workspace) -> dict[str, list[ir.Node]]:
    calls = defaultdict(list)
    for node in walk(workspace.graph):
        if kind(node) in FUNCTIONS and node.op_identifier() not in workspace.model.functions:
            workspace.ensure_facts(node)
            if kind(node) in MASK_INPUTS and None in map(workspace.facts.shape, operands(node)):
                continue  # The input had it with no definition, and none can be written for it.
            node.overload = ""
            for name in node.attributes.keys() - OPS[kind(node)].attributes:
                del node.attributes[name]
            calls[kind(node)].append(node)
    return calls


def _apply_to_calls(
    workspace: Workspace,
    make: Callable[[list[ir.Node]], Callable[[ir.Node, Builder], Replacement]],
    calls: dict[str, list[ir.Node]],
    cleanup: Sequence[Rule],
) -> None:
    rules = [rule("functions", op, role="lowering")(make(own)) for op, own in calls.items() if own]
    if driver.run(workspace, rules, cleanup):
        driver.run(workspace, cleanup)


def _alike(calls: list[ir.Node]) -> Callable[[ir.Node, Builder], Replacement]:
    """Brings calls to one form where that costs next to nothing."""
    some_biased = any(len(call.inputs) == 3 for call in calls)
    some_straight = not all(attribute(call, "k_transposed") for call in calls)

    def rewrite(call: ir.Node, build: Builder) -> Replacement:
        x, second, *rest = operands(call)
        if attribute(call, "k_transposed") and some_straight:
            return build.copy(call, [x, build.swap(second), *rest], k_transposed=0).outputs[0]
        if some_biased and not rest:
            shape = build.shape(second)[: 1 if call.op_type == "ConvHardSwish" else None]
            sizes = fixed(shape)
            zeros = build.like(np.zeros(sizes or ()), second)
            return build.copy(call, [x, second, build.expand(zeros, shape, second)]).outputs[0]
        return None

    return rewrite


def _unwrapped(calls: list[ir.Node]) -> Callable[[ir.Node, Builder], Replacement]:
    chosen = set(calls)

    def rewrite(call: ir.Node, build: Builder) -> Replacement:
        fill = _BODIES[kind(call)][1]
        return in_place_of(call, fill(call, build, *operands(call))) if call in chosen else None

    return rewrite


def _bodies_of(calls: list[ir.Node], workspace: Workspace) -> Calls:
    """Calls that look alike share a graph."""
    facts, (names, fill) = workspace.facts, _BODIES[kind(calls[0])]
    # Without the first operand's rank, a product is a MatMul, which takes any.
    ranks = {(facts.rank(call.inputs[0]), facts.rank(call.inputs[1])) for call in calls}
    any_rank = fill is gemm.body and len(ranks) > 1
    built: dict[Hashable, ir.Graph] = {}
    found = {}
    for call in calls:
        known = [Fact(facts.dtype(value), facts.nominal(value)) for value in operands(call)]
        known[0] = Fact(known[0].dtype) if any_rank else known[0]
        inputs = bodies.formals(names.split(), known)
        settings = [(name, bodies.setting(call, name)) for name in sorted(call.attributes)]
        key = repr(
            (
                [(v.type, v.shape) for v in inputs],
                settings,
                len(call.outputs),
                attention.comes_merged(call),
            )
        )
        if key not in built:
            built[key] = bodies.build_body(inputs, partial(fill, call), workspace).graph
            bodies.embed_constants(built[key])
        found[call] = built[key]
    return found


def _function(op: str, calls: Calls) -> ir.Function:
    """The bodies have one structure. What differs between them becomes attributes of the calls."""
    nodes = {graph: list(graph) for graph in calls.values()}
    template = max(nodes, key=lambda graph: len(graph.inputs))
    own = sorted({name for call in calls for name in call.attributes})
    references = {(name, *(bodies.setting(call, name) for call in calls)): name for name in own}
    declared, constants = list(own), dict[Hashable, ir.Value]()
    for index, node in enumerate(nodes[template]):
        twins = [nodes[graph][index] for graph in calls.values()]
        for name in sorted({name for twin in twins for name in twin.attributes}):
            key = (name, *(bodies.setting(twin, name) for twin in twins))
            if key not in references and len(set(key[1:])) > 1:
                stem = (
                    name
                    if name != "value"
                    else next(links.readers(node.outputs[0])).op_type.lower()
                )
                references[key] = f"{stem}_{len(declared) - len(own) + 1}"
                declared.append(references[key])
                for call, twin in zip(calls, twins, strict=True):
                    if (held := twin.attributes.get(name)) is not None:
                        call.attributes.add(ir.Attr(references[key], held.type, held.value))
            if key in references:
                held = next(twin.attributes[name] for twin in twins if name in twin.attributes)
                node.attributes[name] = ir.RefAttr(name, references[key], held.type)
        if kind(node) == "Constant":
            first = constants.setdefault(bodies.setting(node, "value"), node.outputs[0])
            if first is not node.outputs[0]:
                links.redirect(node.outputs[0], first)
                template.remove(node)
    return bodies.as_function(op, template, declared)
