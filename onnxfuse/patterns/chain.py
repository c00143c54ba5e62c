"""The rule for a chain of op types: the matched nodes become the body of one function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

import onnx_ir as ir

from onnxfuse.engine import guards
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, Rule, first_that_fits
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import MICROSOFT, kind, label, operand, operands, subgraphs, walk
from onnxfuse.ops import FUNCTIONS, RANDOM, REDUCTIONS, DeclinedError
from onnxfuse.patterns.declaration import STANDARD_DOMAINS
from onnxfuse.targets import bodies, chains
from onnxfuse.targets.attention_batches import moves_folded_batch

Chain = tuple[ir.Node, ...]

# Their axes or sizes are an attribute in old opsets and the second input in new ones. They stay in
# the body either way, so that raising the opset does not change the fused node's inputs.
_WITH_SETTING = REDUCTIONS | {"Squeeze", "Unsqueeze", "Split"}


def chain_rule(name: str, ops: Sequence[str], replacement: str) -> Rule:
    """The ops are named as `graph.nodes.kind` names them."""

    def fuse(chain: Chain, build: Builder) -> Replacement:
        if all(tensor_of(value) is not None for value in _outside_inputs(chain)):
            return None  # Folding it is better.
        if any(moves_folded_batch(node, build) for node in chain):
            return None  # An earlier run wrote it, after the chains were matched.
        fused = _fuse(chain, replacement, build)
        build.workspace.journal.wrappers[name] += 1
        return fused

    def rewrite(last: ir.Node, build: Builder) -> Replacement:
        return first_that_fits(_chains(last, ops), fuse, build)

    summary = f"{', '.join(ops)} → {replacement}."
    return Rule(name, summary, frozenset(ops[-1:]), rewrite, "fusion", verbatim=True)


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

    workspace = build.workspace
    formals = bodies.formals((f"x{i}" for i in count()), (build.facts[each] for each in inputs))
    private = chains.add(workspace, op, bodies.build_body(formals, body, workspace))
    outputs = build.node(private, inputs, (), len(results)).outputs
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
    return inner.copy(node, inputs)


def _typed(value: ir.Value, dtype: ir.DataType | None, inner: Builder) -> ir.Value:
    if dtype is None:
        raise DeclinedError("the element type is not known")
    return inner.op("Cast", value, to=int(dtype))


def _is_custom(node: ir.Node) -> bool:
    return node.domain not in (*STANDARD_DOMAINS, MICROSOFT)


def _check(chain: Chain, op: str, build: Builder) -> None:
    workspace = build.workspace
    if not build.target.functions:
        raise DeclinedError(f"--target {build.target.name} has no functions to hold it")
    for node in chain:
        subject = f"{node.op_type} '{label(node)}'"
        if node.graph is not build.graph:
            raise DeclinedError("a part of it lies outside this subgraph")
        if subgraphs(node):
            raise DeclinedError(f"{subject} holds a subgraph")
        if kind(node) in RANDOM and (kind(node) != "Dropout" or operand(node, 2) is not None):
            raise DeclinedError(f"{subject} is random")
        if kind(node) in FUNCTIONS or node.op_identifier() in workspace.model.functions:
            raise DeclinedError(f"{subject} is a call of a function itself")
        if _is_custom(node) and kind(node) not in build.facts.custom_ops:
            raise DeclinedError(f"{subject} is a custom op whose types are not declared")
    if not chains.named(workspace, op) and any(kind(node) == op for node in walk(workspace.graph)):
        raise DeclinedError("the model already has another op with the name of its replacement")
