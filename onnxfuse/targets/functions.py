"""Model-local functions, which let stock onnxruntime run an op that it has no kernel for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Fact
from onnxfuse.graph.nodes import kind, split_kind

# Marks a function as ours, so that a later run may trust its name. The number is the format.
SIGNATURE = "onnxfuse function, format 1"

Body = Callable[..., ir.Value | Sequence[ir.Value]]


def call_function(
    build: Builder, op: str, inputs: dict[str, ir.Value | None], body: Body, **attributes: Any
) -> Sequence[ir.Value]:
    """Call `op`, and define it as what `body(builder, *formal inputs)` builds.

    A body may depend on the ranks and fixed sizes of its inputs. Each distinct one is an overload.
    """
    present = {name: value for name, value in inputs.items() if value is not None}
    names: dict[Dim, str] = {}
    formals = {name: _formal(name, build.facts[value], names) for name, value in present.items()}
    graph = ir.Graph(list(formals.values()), [], nodes=[], opset_imports={"": build.facts.opset})
    inner = Builder(Workspace(ir.Model(graph, ir_version=10), build.target), graph)
    results = body(inner, *(formals.get(name) for name in inputs))
    graph.outputs.extend([results] if isinstance(results, ir.Value) else results)
    graph.extend(inner.nodes)
    inner.workspace.remove_dead(graph)
    inner.workspace.tidy(reorder=False)

    settings = ir.convenience.convert_attributes(attributes)
    _refer_to_attributes(graph, settings)
    domain, op_type = split_kind(op)
    key = (op, len(formals), *map(_describe, graph))
    if key not in build.workspace.bodies:
        count = sum(other[0] == op for other in build.workspace.bodies)  # type: ignore[index]
        declared = [ir.Attr(each.name, ir.AttributeType.UNDEFINED, None) for each in settings]
        graph.doc_string = SIGNATURE
        build.workspace.bodies[key] = ir.Function(
            domain, op_type, f"v{count + 1}" if count else "", graph=graph, attributes=declared
        )
    build.workspace.defined.add(op)
    overload = build.workspace.bodies[key].overload
    return build.node(op, inputs.values(), settings, len(graph.outputs), overload).outputs


def _formal(name: str, fact: Fact, names: dict[Dim, str]) -> ir.Value:
    dims = [
        dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
        for dim in fact.shape or ()
    ]
    dtype = None if fact.dtype is None else ir.TensorType(fact.dtype)
    return ir.Value(name=name, type=dtype, shape=None if fact.shape is None else ir.Shape(dims))


def _refer_to_attributes(graph: ir.Graph, settings: Sequence[ir.Attr]) -> None:
    """Let the kernel in a body take the call's attributes, so that one body serves all values."""
    for node in graph:
        if node.op_type.endswith(("Attention", "Normalization")):
            for each in settings:
                if each.name in node.attributes and node.attributes[each.name].value == each.value:
                    node.attributes[each.name] = ir.RefAttr(each.name, each.name, each.type)


def _describe(node: ir.Node) -> tuple[object, ...]:
    inputs = tuple(
        value and (value.name if value.const_value is None else repr(value.const_value.numpy()))
        for value in node.inputs
    )
    settings = tuple((name, repr(each.value)) for name, each in node.attributes.items())
    return kind(node), inputs, settings
