"""Symbolic shape inference, one node at a time. It claims only what holds on every input."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from onnxfuse.graph.dims import unwieldy
from onnxfuse.graph.facts import INDEX_TYPES, MAX_DATA, Fact, Facts, fixed, tensor_of
from onnxfuse.graph.nodes import kind, subgraphs
from onnxfuse.graph.shapes import compute, control, layout  # noqa: F401 - they register themselves
from onnxfuse.graph.shapes.data import follow
from onnxfuse.graph.shapes.registry import SHAPE_FUNCTIONS, NotInferableError
from onnxfuse.graph.shapes.standard import infer_standard

# A branch that no input takes may hold nodes that are invalid for the shapes that reach them.
_UNKNOWABLE = (NotInferableError, IndexError, ValueError, TypeError, ZeroDivisionError)


def infer_model(graph: ir.Graph, facts: Facts) -> None:
    control.declare_inputs(graph, facts)
    for node in graph:
        infer(node, facts)


def infer(node: ir.Node, facts: Facts) -> None:
    """Record the facts of a node's outputs and of its subgraphs, unless they are known."""
    if not node.outputs or node.outputs[0] in facts:
        return
    for body in subgraphs(node):
        control.declare_body_inputs(body, node, facts)
        for inner in body:
            infer(inner, facts)
    results = _with_data(node, _results(node, facts), facts)
    for index, value in enumerate(node.outputs):
        if tensor_of(value) is not None:
            continue
        fact = results[index] if index < len(results) else Fact()
        if fact.dtype is None:
            stated = control.declared(value, facts)
            fact = Fact(stated.dtype, stated.shape if fact.shape is None else fact.shape)
        if fact.shape and any(_unusable(dim) for dim in fact.shape):
            shape = tuple(facts.symbols.unknown() if _unusable(d) else d for d in fact.shape)
            fact = Fact(fact.dtype, shape)
        facts[value] = fact


def _unusable(dim: object) -> bool:
    return not 0 <= dim < 2**63 if isinstance(dim, int) else unwieldy(dim)  # type: ignore[arg-type]


def _results(node: ir.Node, facts: Facts) -> list[Fact]:
    op = kind(node)
    for function in (facts.custom_ops.get(op), SHAPE_FUNCTIONS.get(op), infer_standard):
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
