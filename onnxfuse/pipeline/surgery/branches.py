"""Removes the branch of an If that cannot run at the new sizes, as for another sample rate.

onnxruntime infers the shapes in both branches when it loads a model, and refuses the whole of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import ParityError
from onnxfuse.graph import links
from onnxfuse.graph.dataflow import data_values
from onnxfuse.graph.nodes import attribute, kind, label, operands, subgraphs, walk
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.pipeline.surgery.following import declare, forget_sizes
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Feed, compare
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions

_MOST_CHOICES = 8


def has_choices(model: ir.Model) -> bool:
    bodies = (function.graph for function in model.functions.values())
    return any(kind(node) == "If" for graph in (model.graph, *bodies) for node in walk(graph))


def without_unfit(model: ir.Model, experimenter: Experimenter) -> tuple[ir.Model, list[str]]:
    """The model as it is, unless a default session refuses it for a branch that no input runs."""
    if not has_choices(model) or experimenter.load_failure(model) is None:
        return model, []
    result, notes = model.clone(), []
    inline_functions(result)
    workspace = Workspace(result, Target())  # It gives each value a name of its own.
    loose, dims = _with_open_sizes(result)
    pinned = replace(experimenter.options, dims={**experimenter.options.dims, **dims})
    runs = replace(experimenter, options=pinned).runs(loose)
    feeds = [feed for feed, _ in runs]
    for name in list(islice(_choices(result), _MOST_CHOICES)) if runs else ():
        fails = {
            side: _always_fails(loose, name, side, feeds, experimenter) for side in (True, False)
        }
        if fails[True] != fails[False]:
            node = _node_of(result, name)
            dead = "then" if fails[True] else "else"
            notes.append(
                f"The {dead} branch of If '{label(node)}' cannot run at these sizes, so it is "
                "gone; an input that would take it still fails."
            )
            _keep_branch(node, Builder(workspace, result.graph), side=fails[False])
    if not notes:
        return model, []
    for (_, want), got in zip(runs, experimenter.results(result, feeds), strict=True):
        if isinstance(got, Failure):
            return model, []
        if not all(compare(want[name], got[name], rtol=1e-5, atol=1e-5).passed for name in got):
            raise ParityError("Parity failed: without the branch that cannot run, results differ")
    return result, notes


def _with_open_sizes(model: ir.Model) -> tuple[ir.Model, dict[str, int]]:
    """A copy that loads, since it shows no size, and the sizes that it is to be fed."""
    loose, dims = model.clone(), dict[str, int]()
    for value in (v for v in loose.graph.inputs if v.shape and not v.is_initializer()):
        name, shape = value.name or "", list(value.shape or ())
        dims |= {f"{name}:{axis}": dim for axis, dim in enumerate(shape) if isinstance(dim, int)}
        declare(loose, {name: [None if isinstance(dim, int) else dim.value for dim in shape]})
    forget_sizes(loose.graph)
    return loose, dims


def _choices(model: ir.Model) -> Iterator[str]:
    """The first result of each If that the inputs' values decide."""
    data = data_values(model.graph)
    for node in model.graph:
        if kind(node) == "If" and node.inputs[0] in data:
            yield node.outputs[0].name or ""


def _node_of(model: ir.Model, result: str) -> ir.Node:
    return next(node for node in model.graph if any(v.name == result for v in node.outputs))


def _always_fails(
    model: ir.Model, result: str, side: bool, feeds: list[Feed], experimenter: Experimenter
) -> bool:
    """Whether no input runs if the condition is forced, for all that read it."""
    model = model.clone()
    condition = operands(_node_of(model, result))[0]
    stem = f"{condition.name}_forced"
    opposite = ir.node("Not", [condition], outputs=[ir.val(f"{stem}_not")])
    forced = ir.node(
        "Or" if side else "And", [condition, *opposite.outputs], outputs=[ir.val(stem)]
    )
    links.redirect(condition, forced.outputs[0], sparing={opposite, forced})
    model.graph.extend([opposite, forced])
    model.graph.sort()
    return all(isinstance(each, Failure) for each in experimenter.results(model, feeds))


def _keep_branch(node: ir.Node, build: Builder, *, side: bool) -> None:
    """The other condition becomes an index that is out of range, so it never passes unnoticed."""
    graph, body = build.graph, attribute(node, "then_branch" if side else "else_branch")
    results, nodes = list(body.outputs), list(body)
    body.outputs.clear()
    body.remove(nodes)
    condition = operands(node)[0]
    wrong = build.cast(build.op("Not", condition) if side else condition, ir.DataType.INT64)
    row = build.op("Reshape", wrong, build.const([]))
    for index, (own, value) in enumerate(zip(results, node.outputs, strict=True)):
        if index or not isinstance(value.type or own.type, ir.TensorType | None):
            kept = build.op("Identity", own)
        else:
            kept = build.op("Gather", build.unsqueeze(own, 0), row)
        links.swap_producers(value, kept)
    graph.insert_before(node, [*nodes, *build.nodes])
    for each in (*(n for body in subgraphs(node) for n in walk(body)), node):
        links.detach(each)
    graph.remove(node)
