"""The body of a model-local function: building one, comparing two, and writing it down."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

import onnx
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Fact
from onnxfuse.graph.nodes import kind, operands, split_kind
from onnxfuse.ops.control import declare_axes
from onnxfuse.ops.definition import Results
from onnxfuse.runtimes.target import Target

# Marks a function as ours, so that a later run may trust its name. The number is the format.
SIGNATURE = "onnxfuse function, format 1"
# The one input that a call may leave out. onnxruntime crashes on a missing bias.
OPTIONAL = "mask"


def formals(names: Iterable[str], facts: Iterable[Fact]) -> list[ir.Value]:
    """Inputs with these types and fixed sizes. Axes that are sure to be equal share a name."""
    dims: dict[Dim, str] = {}
    values = []
    for name, fact in zip(names, facts, strict=False):
        sizes = [
            d if isinstance(d, int) else dims.setdefault(d, f"d{len(dims)}")
            for d in fact.shape or ()
        ]
        values.append(ir.val(name, fact.dtype, None if fact.shape is None else sizes))
    return values


def build_body(inputs: list[ir.Value], fill: Callable[..., Results], outer: Workspace) -> Workspace:
    """A graph whose outputs are what `fill(builder, *inputs)` builds."""
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": outer.facts.opset})
    inner = Builder(workspace_of(graph, replace(outer.target, widening=True)), graph)
    # These names are the caller's symbols, so equal ones are equal sizes.
    declare_axes(graph, inner.facts, inner.facts.symbols.declared)
    results = fill(inner, *inputs)
    graph.outputs.extend([results] if isinstance(results, ir.Value) else filter(None, results))
    graph.extend(inner.nodes)
    inner.workspace.remove_dead(graph)
    inner.workspace.tidy(reorder=False)
    return inner.workspace


def workspace_of(graph: ir.Graph, target: Target) -> Workspace:
    return Workspace(ir.Model(graph, ir_version=onnx.IR_VERSION), target)


def embed_constants(graph: ir.Graph) -> None:
    """A function has no initializers. Each use gets a Constant of its own, so that bodies align."""
    count = 0
    for node in list(graph):
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer():
                constant = ir.node("Constant", [], {"value": value.const_value})
                constant.outputs[0].name = f"constant_{(count := count + 1)}"
                graph.insert_before(node, constant)
                links.set_input(node, index, constant.outputs[0])
    graph.initializers.clear()


def structure(graph: ir.Graph) -> str:
    """Equal for bodies that differ only in their attributes, and in the optional input."""
    places = {value: value.name for value in graph.inputs}
    steps = []
    for number, node in enumerate(graph):
        read = [places[value] for value in operands(node) if places[value] != OPTIONAL]
        places |= {value: f"{number}.{index}" for index, value in enumerate(node.outputs)}
        steps.append((kind(node), read, len(node.outputs)))
    return repr((steps, [places[value] for value in graph.outputs]))


def setting(node: ir.Node, name: str) -> Hashable:
    """An attribute in a form that can be compared."""
    found = node.attributes.get(name)
    if found is None or found.is_ref():
        return found and found.ref_attr_name
    if found.type is ir.AttributeType.TENSOR:
        return found.value.dtype, str(found.value.shape), bytes(found.value.tobytes())
    return repr(found.value)


def description(graph: ir.Graph) -> Hashable:
    """Equal for bodies that compute the same."""
    settings = ((name, setting(node, name)) for node in graph for name in sorted(node.attributes))
    present = (tuple(value is None for value in node.inputs) for node in graph)
    return structure(graph), *present, *settings


def as_function(
    op: str, graph: ir.Graph, attributes: Iterable[str], overload: str = ""
) -> ir.Function:
    for value in graph.inputs:
        value.type = value.shape = None
    graph.doc_string = SIGNATURE
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    return ir.Function(*split_kind(op), overload, graph=graph, attributes=declared)
