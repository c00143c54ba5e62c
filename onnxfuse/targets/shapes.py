"""Declares the types and shapes of a finished model's values."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.files.names import reads_names
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import STANDARD_DOMAINS, captured, subgraphs, walk


def restate_shapes(workspace: Workspace) -> None:
    """Stored shapes may be stale, so only what we know is written. Opaque ops keep theirs.

    A branch that no input takes may not fit its shapes, so there only a contrib op gets them:
    onnx's inference stops at one.
    """
    facts, names = workspace.facts, _axis_names(workspace.facts)

    namesakes: dict[Dim, str] = {}

    def declared(dim: Dim) -> int | str | None:
        if isinstance(dim, int) or str(dim) in names:
            return dim if isinstance(dim, int) else str(dim)
        # Left open, it would get the shared name from the runtime's own inference.
        if (name := facts.symbols.nominal(dim)) != dim and str(name) in facts.sources:
            return namesakes.setdefault(dim, f"{name}#{len(namesakes) + 2}")
        return None

    for node in walk(workspace.graph):
        _declare_results(node, facts)
        for value in captured(node) if reads_names(node) else ():
            if value.type is None and (dtype := facts.dtype(value)):
                value.type = ir.TensorType(dtype)
        for value in node.outputs if workspace.is_understood(node) else ():
            fact = facts[value]
            if value.is_graph_output() or not isinstance(value.type, ir.TensorType | None):
                continue
            is_shown = node.graph is workspace.graph and fact.dtype and fact.shape is not None
            if node.domain in STANDARD_DOMAINS and not is_shown:
                value.type = value.shape = None
            elif fact.dtype is not None:
                value.type = ir.TensorType(fact.dtype)
                value.shape = None if fact.shape is None else ir.Shape(map(declared, fact.shape))


def _axis_names(facts: Facts) -> set[str]:
    """Those that mean one size. onnxruntime shares buffers between shapes that read alike."""
    repeated = {name for own, name in facts.symbols.declared.items() if own in facts.sources}
    return {name for name in facts.sources if "#" not in name} - repeated


def _declare_results(node: ir.Node, facts: Facts) -> None:
    """A subgraph need not declare its results' types, but onnx cannot infer past a contrib op."""
    for body in subgraphs(node):
        for index, value in enumerate(body.outputs):
            dtype = facts.dtype(value) or (
                node.op_type == "If" and facts.dtype(node.outputs[index])
            )
            if value.type is None and dtype:
                value.type = ir.TensorType(dtype)
