"""Symbolic shape inference, one node at a time. It claims only what holds on every input."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape, unwieldy
from onnxfuse.graph.facts import INDEX_TYPES, MAX_DATA, Fact, Facts, fixed, tensor_of
from onnxfuse.graph.movement import LAYOUT
from onnxfuse.graph.nodes import graphs_in, kind, operands, subgraphs
from onnxfuse.ops import OPS, REDUCTIONS, UNARY, axis_names, control
from onnxfuse.ops.definition import NotInferableError
from onnxfuse.ops.onnx_inference import infer_standard
from onnxfuse.ops.size_arithmetic import follow

# A branch that no input takes may hold nodes that are invalid for the shapes that reach them.
_UNKNOWABLE = (NotInferableError, IndexError, ValueError, TypeError, ZeroDivisionError)


# Each Loop is inferred a few times over, and so is every Loop inside it.
_MAX_GUESSED_NESTING = 3
_OF_ONE_TYPE = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "MatMul", "Gemm", "Conv"),
    *("LayerNormalization", "ms.LayerNormalization", "onnxfuse.RMSNorm"),
}
_LIKE_FIRST = (UNARY | REDUCTIONS | LAYOUT | {"Pow", "Softmax"}) - {"Cast", "IsNaN", "IsInf"}


def infer_model(graph: ir.Graph, facts: Facts) -> None:
    declare_inputs(graph, facts)
    for node in graph:
        infer(node, facts)


def declare_inputs(graph: ir.Graph, facts: Facts) -> None:
    """Axes of one name are one size only where a trial with separate sizes shows it."""
    blocks, trial = axis_names.attention_blocks(graph), Facts(facts.opset)
    facts.has_attention = trial.has_attention = blocks > 0
    control.declare_axes(graph, trial, {})
    if not trial.symbols.declared:
        control.declare_axes(graph, facts, {})
        return
    for node in graph:
        infer(node, trial)
    namesakes = axis_names.Namesakes(graph, trial)
    # Elsewhere a Reshape may well regroup one input into the shape of another.
    if blocks > 1 or (blocks and any(map(axis_names.is_token_ids, graph.inputs))):
        facts.symbols.accepted = namesakes.try_lengths()
    control.declare_axes(graph, facts, namesakes.tied)


def infer(node: ir.Node, facts: Facts) -> None:
    """Record the facts of a node's outputs and of its subgraphs, unless they are known."""
    if not node.outputs or node.outputs[0] in facts:
        return
    for body in subgraphs(node):
        enter(body, node, facts)
        for inner in body:
            infer(inner, facts)
    results = _with_data(node, _results(node, facts), facts)
    for index, value in enumerate(node.outputs):
        if tensor_of(value) is not None:
            continue
        fact = results[index] if index < len(results) else Fact()
        if fact.dtype is None:
            stated = control.declared(value, facts)
            opaque = fact.shape is None and node.domain
            fact = Fact(stated.dtype, stated.shape if opaque else fact.shape)
        if fact.shape and any(_unusable(dim) for dim in fact.shape):
            shape = tuple(facts.symbols.unknown() if _unusable(d) else d for d in fact.shape)
            fact = Fact(fact.dtype, shape)
        facts[value] = fact
    _learn_types(node, facts)


def forget(graph: ir.Graph, facts: Facts) -> None:
    """Drop all that was inferred in a graph, and keep the facts of its own inputs."""
    for each in graphs_in(graph):
        facts.forget(value for node in each for value in node.outputs)
        facts.forget(() if each is graph else each.inputs)


def enter(body: ir.Graph, owner: ir.Node, facts: Facts) -> None:
    """Record the facts of a subgraph's inputs, unless they are known."""
    if not body.inputs or body.inputs[0] in facts:
        return
    control.declare_body_inputs(body, owner, facts)
    if kind(owner) == "Loop" and _nesting(body) <= _MAX_GUESSED_NESTING:
        _settle_loop_states(body, owner, facts)


def _nesting(graph: ir.Graph) -> int:
    return 1 + max((_nesting(inner) for node in graph for inner in subgraphs(node)), default=0)


def _settle_loop_states(body: ir.Graph, loop: ir.Node, facts: Facts) -> None:
    """Guess that each carried value keeps its shape, and give up each size that a turn changes."""
    states = list(zip(body.inputs[2:], body.outputs[1:], loop.inputs[2:], strict=False))
    guesses = [facts.shape(initial) for _, _, initial in states]
    free: set[Dim] = set()
    while True:
        for (state, _, _), guess in zip(states, guesses, strict=True):
            facts[state] = Fact(facts.dtype(state), guess)
        for node in body:
            infer(node, facts)
        weaker = [
            _weakened(guess, facts.shape(result), free, facts)
            for guess, (_, result, _) in zip(guesses, states, strict=True)
        ]
        forget(body, facts)
        if weaker == guesses:
            return
        guesses = weaker


def _weakened(
    guess: Shape | None, result: Shape | None, free: set[Dim], facts: Facts
) -> Shape | None:
    if guess is None or result is None or len(guess) != len(result):
        return None
    sizes = []
    for size, after in zip(guess, result, strict=True):
        if size != after and size not in free:
            free.add(size := facts.symbols.unknown())
        sizes.append(size)
    return tuple(sizes)


def _learn_types(node: ir.Node, facts: Facts) -> None:
    """After an opaque op, a typed operand tells the type of the other, and of what made that."""
    dtype, pending = facts.dtype(node.outputs[0]), [node]
    while dtype is not None and pending:
        current = pending.pop()
        op = kind(current)
        for value in operands(current)[: None if op in _OF_ONE_TYPE else int(op in _LIKE_FIRST)]:
            if facts.dtype(value) is None:
                facts[value] = replace(facts[value], dtype=dtype)
                pending += filter(None, [value.producer()])


def _unusable(dim: Dim) -> bool:
    return not 0 <= dim < 2**63 if isinstance(dim, int) else unwieldy(dim)


def _results(node: ir.Node, facts: Facts) -> list[Fact]:
    op = OPS.get(kind(node))
    own = op.shape if op and op.lists(node) else None
    for function in (facts.custom_ops.get(kind(node)), own, infer_standard):
        try:
            if function is not None:
                found = function(node, facts)
                return [found] if isinstance(found, Fact) else list(found)
        except _UNKNOWABLE:
            continue
    return []


def _with_data(node: ir.Node, results: list[Fact], facts: Facts) -> list[Fact]:
    for fact in results:
        shape = fixed(fact.shape) if fact.dtype in INDEX_TYPES and fact.data is None else None
        if shape is None or math.prod(shape) > MAX_DATA:
            return results
    try:
        data = follow(node, results, facts) if results and node.inputs else None
    except _UNKNOWABLE:
        return results
    if data is None:
        return results
    return [replace(fact, data=each) for fact, each in zip(results, data, strict=True)]
