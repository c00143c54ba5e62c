"""Declares the types and shapes of a finished model's values."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from itertools import count

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files.names import reads_names
from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import STANDARD_DOMAINS, captured, kind, subgraphs, walk
from onnxfuse.ops import FUNCTIONS
from onnxfuse.runtimes.features import Feature

_NUMBER = "#"


@rule("shape-arithmetic", "Shape", role="lowering")
def read_broadcast_size(node: ir.Node, build: Builder) -> Replacement:
    """A size that was worked out from several inputs is read from a value that has it anyway.

    That saves nodes, and comes last, since such a reader would stand in the way of other rules.
    """
    facts, sizes = build.facts, build.facts.dims(node.outputs[0]) or ()
    if len(sizes) != 1 or (facts.symbols.recipe(str(sizes[0])) or ("",))[0] != "Expand":
        return None
    later = _depending_on(node, build.workspace)
    for other in (each for each in build.graph if each not in later and each.outputs):
        shape = facts.shape(other.outputs[0]) or ()
        if len(shape) > 1 and sizes[0] in shape and build.workspace.is_alive(other):
            axis = build.const([shape.index(sizes[0])])
            return build.op("Gather", build.op("Shape", other.outputs[0]), axis, axis=0)
    return None


def _depending_on(node: ir.Node, workspace: Workspace) -> set[ir.Node]:
    found, pending = {node}, [node]
    for each in pending:
        owner = workspace.owners.get(each.graph) if isinstance(each.graph, ir.Graph) else None
        new = {*each.successors(), *filter(None, [owner])} - found
        found |= new
        pending += new
    return found


def name_inputs_apart(workspace: Workspace) -> None:
    """Puts a Reshape that copies nothing behind some inputs, whose result can have its own names.

    onnxruntime takes two shapes that read alike for one. It then shares buffers between them inside
    a function, and before 1.20 it reads one of the shapes in place of the other.
    """
    facts, merges = workspace.facts, not workspace.target.is_sure_of(Feature.OWN_SHAPES)
    read: dict[Shape | None, set[Shape | None]] = defaultdict(set)
    for node in (each for each in walk(workspace.graph) if kind(each) == "Shape" and merges):
        workspace.ensure_facts(node)
        read[facts.nominal(node.inputs[0])].add(facts.shape(node.inputs[0]))
    for value in dict.fromkeys(source for source, _ in facts.sources.values()):
        shape, ops = facts.shape(value), {kind(reader) for reader in value.consumers()}
        is_mistaken = ops & FUNCTIONS or ("Shape" in ops and len(read[facts.nominal(value)]) > 1)
        if shape and shape != facts.nominal(value) and is_mistaken and not value.is_graph_output():
            driver.recompute(value, partial(_alias, value), workspace)


def _alias(x: ir.Value, build: Builder) -> ir.Value:
    return build.op("Reshape", x, build.const([0] * len(build.shape(x))))


def has_own_names(value: ir.Value) -> bool:
    """Whether its declared shape keeps it apart from another, and so must stay in the file."""
    return any(_NUMBER in str(dim) for dim in value.shape or ())


def restate_shapes(workspace: Workspace) -> None:
    """Stored shapes may be stale, so only what we know is written. Opaque ops keep theirs.

    A branch that no input takes may not fit its shapes, so there only a contrib op gets them:
    onnx's inference stops at one.
    """
    facts, names, numbers = workspace.facts, _axis_names(workspace.facts), count(2)

    def declared(dim: Dim) -> int | str | None:
        if isinstance(dim, int) or str(dim) in names:
            return dim if isinstance(dim, int) else str(dim)
        # Left open, it would get the shared name from the runtime's own inference. Each value gets
        # another: sharing buffers by name costs onnxruntime up to 1.5% on short inputs.
        if (name := facts.symbols.nominal(dim)) != dim and str(name) in facts.sources:
            return f"{name}{_NUMBER}{next(numbers)}"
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
