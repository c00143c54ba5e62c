"""The rule for a chain of op types: the matched nodes become the body of one function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine import guards
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import DeclinedError, Replacement, Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import (
    MICROSOFT,
    RANDOM,
    REDUCTIONS,
    kind,
    label,
    operand,
    operands,
    subgraphs,
    walk,
)
from onnxfuse.graph.shapes import infer_model
from onnxfuse.patterns.declaration import STANDARD_DOMAINS
from onnxfuse.targets import opset
from onnxfuse.targets.functions import call_function

Chain = tuple[ir.Node, ...]

# Their axes or sizes are an attribute in old opsets and the second input in new ones. They stay in
# the body either way, so that raising the opset does not change the fused node's inputs.
_WITH_SETTING = REDUCTIONS | {"Squeeze", "Unsqueeze", "Split"}
# Carrying these ops to this opset depends on their inputs, which differ between a body's calls.
_RESPELLED_AT = {
    **dict.fromkeys(("Slice", "TopK", "Upsample"), 10),
    **dict.fromkeys(("Clip", "Pad"), 11),
    "Dropout": 12,
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "Resize"), 13),
}


def chain_rule(name: str, ops: Sequence[str], replacement: str) -> Rule:
    """The ops are named as `graph.nodes.kind` names them."""

    def rewrite(last: ir.Node, build: Builder) -> Replacement:
        declined = None
        for chain in _chains(last, ops):
            if all(tensor_of(value) is not None for value in _outside_inputs(chain)):
                continue  # Folding it is better.
            try:
                fused = _fuse(chain, replacement, build)
            except DeclinedError as reason:
                declined = declined or reason
                build.abandon()
                continue
            build.workspace.journal.wrappers[name] += 1
            return fused
        if declined is not None:
            raise declined
        return None

    return Rule(name, f"{', '.join(ops)} → {replacement}.", frozenset(ops[-1:]), rewrite, "fusion")


def _chains(last: ir.Node, ops: Sequence[str]) -> Iterator[Chain]:
    """Each path of these ops that ends at `last`, through any operand."""
    pending: list[Chain] = [(last,)]
    while pending:
        chain = pending.pop()
        if len(chain) == len(ops):
            yield chain
            continue
        producers = dict.fromkeys(value.producer() for value in operands(chain[0]))
        wanted = ops[-1 - len(chain)]
        pending += [(node, *chain) for node in reversed(producers) if node and kind(node) == wanted]


def _setting(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    return tensor_of(node.inputs[1]) if index == 1 and kind(node) in _WITH_SETTING else None


def _outside_inputs(chain: Chain) -> list[ir.Value]:
    found = (
        value
        for node in chain
        for index, value in enumerate(node.inputs)
        if value is not None and value.producer() not in chain and _setting(node, index) is None
    )
    return list(dict.fromkeys(found))


def _fuse(chain: Chain, op: str, build: Builder) -> dict[ir.Value, ir.Value]:
    _check(chain, op, build)
    build.claim(*chain)
    inputs, results = _outside_inputs(chain), [value for value in chain[-1].outputs if value.name]
    # The guards run again at the commit. Here they keep a declined chain from defining a function.
    replaced = {value: value for value in results}
    guards.release_interior(build, replaced)
    guards.keep_quantized_groups(chain)

    def body(inner: Builder, *formals: ir.Value) -> list[ir.Value]:
        copies: dict[ir.Value | None, ir.Value] = dict(zip(inputs, formals, strict=True))
        for node in chain:
            copies.update(zip(node.outputs, _copy(node, copies, inner).outputs, strict=False))
        if not any(map(_is_custom, chain)):
            return [copies[value] for value in results]
        # onnxruntime cannot infer a type through a custom op in a function, and needs one.
        return [_typed(copies[value], build.facts.dtype(value), inner) for value in results]

    workspace, known = build.workspace, len(build.workspace.bodies)
    outputs = call_function(build, op, {f"x{i}": value for i, value in enumerate(inputs)}, body)
    if len(workspace.bodies) > known:
        hold_opset(workspace, next(reversed(workspace.bodies.values())))
    for old, new in zip(results, outputs, strict=True):
        build.facts[new] = build.facts[old]
        replaced[old] = new
    return replaced


def _copy(node: ir.Node, copies: dict[ir.Value | None, ir.Value], inner: Builder) -> ir.Node:
    inputs = [
        copies.get(value)
        if (setting := _setting(node, i)) is None
        else inner.const(setting.numpy())
        for i, value in enumerate(node.inputs)
    ]
    outputs = max((i for i, value in enumerate(node.outputs) if value.name), default=0) + 1
    return inner.node(kind(node), inputs, node.attributes.values(), outputs)


def _typed(value: ir.Value, dtype: ir.DataType | None, inner: Builder) -> ir.Value:
    if dtype is None:
        raise DeclinedError("the element type is not known")
    return inner.op("Cast", value, to=int(dtype))


def _is_custom(node: ir.Node) -> bool:
    return node.domain not in (*STANDARD_DOMAINS, MICROSOFT)


def _check(chain: Chain, op: str, build: Builder) -> None:
    workspace = build.workspace
    if build.target.name != "fused":
        raise DeclinedError(f"--target {build.target.name} has no functions to hold it")
    for node in chain:
        subject = f"{node.op_type} '{label(node)}'"
        if node.graph is not build.graph:
            raise DeclinedError("a part of it lies outside this subgraph")
        if subgraphs(node):
            raise DeclinedError(f"{subject} holds a subgraph")
        if kind(node) in RANDOM and (kind(node) != "Dropout" or operand(node, 2) is not None):
            raise DeclinedError(f"{subject} is random")
        if kind(node) in workspace.defined or node.op_identifier() in workspace.model.functions:
            raise DeclinedError(f"{subject} is a call of a function itself")
        if _is_custom(node) and kind(node) not in build.facts.custom_ops:
            raise DeclinedError(f"{subject} is a custom op whose types are not declared")
    if op not in workspace.defined and any(kind(node) == op for node in walk(workspace.graph)):
        raise DeclinedError("the model already has another op with the name of its replacement")


def hold_opset(workspace: Workspace, function: ir.Function) -> None:
    """Keep the opset where this body can follow it. Only the main graph is asked otherwise."""
    inner = Workspace(ir.Model(function.graph.clone(), ir_version=10), workspace.target)
    infer_model(inner.graph, inner.facts)
    limits = [opset.reachable(inner)] + [
        (since - 1, f"the {node.op_type} in {function.name}")
        for node in function
        if (since := _RESPELLED_AT.get(kind(node), 0)) > workspace.facts.opset
    ]
    ceiling, cause = min(limits)
    if ceiling < workspace.target.ceiling:
        workspace.target = replace(workspace.target, ceiling=ceiling, ceiling_cause=cause)
