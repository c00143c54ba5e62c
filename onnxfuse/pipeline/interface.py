"""The changes to a model's inputs and outputs that a caller can ask for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.dims import ENDLESS
from onnxfuse.graph.interface import matching
from onnxfuse.graph.nodes import graphs_in, kind, subgraphs
from onnxfuse.options import InterfaceOptions

_SLICE_INPUTS_SINCE = 10


def narrow_interface(
    model: ir.Model, options: InterfaceOptions, position_axes: Mapping[str, int]
) -> list[str]:
    """Returns the notes for the summary. `position_axes` has the outputs that keep one position."""
    graph, notes = model.graph, []
    if options.freeze_initializers:
        freeze_initializers(graph)
    if options.outputs:
        _keep_outputs(graph, options.outputs)
    for value in [each for each in graph.outputs if each.name in position_axes]:
        axis = position_axes[value.name or ""]
        dim = list(value.shape or ())[axis]
        along = f"'{dim}'" if _name(dim) else f"axis {axis}"
        notes.append(f"{value.name} has only the last position along {along}; pad on the left.")
        _keep_last_position(value, axis, model.opset_imports.get("", 0))
    fix_dims(graph, options.fix_dims)
    return notes


def freeze_initializers(graph: ir.Graph) -> None:
    kept = [value for value in graph.inputs if value.const_value is None]
    graph.inputs.clear()
    graph.inputs.extend(kept)


def declare_output_sizes(workspace: Workspace) -> None:
    """Each size of an output that has become a number is declared as that."""
    for value in (each for graph in graphs_in(workspace.graph) for each in graph.outputs):
        known = workspace.facts.shape(value)
        if known is not None and value.shape is not None and len(known) == len(value.shape):
            pairs = zip(known, value.shape, strict=True)
            value.shape = ir.Shape([new if isinstance(new, int) else old for new, old in pairs])


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "none"


def _keep_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    present = [value.name for value in graph.outputs]
    for name in names:
        if not matching(name, present):
            raise InputError(
                f"--outputs: the model has no output '{name}'; it has {_listed(present)}"
            )
    wanted = {each for name in names for each in matching(name, present)}
    kept = [value for value in graph.outputs if value.name in wanted]
    graph.outputs.clear()
    graph.outputs.extend(kept)


def _keep_last_position(output: ir.Value, axis: int, opset: int) -> None:
    """A Slice at the end of each branch that makes the output. Pruning moves it on from there."""
    graph, node, name = output.graph, output.producer(), output.name
    assert isinstance(graph, ir.Graph)
    shape = list(output.shape or ())
    last = ir.Shape([*shape[:axis], 1, *shape[axis + 1 :]]) if len(shape) == 3 else None
    if node and kind(node) == "If" and not output.uses():
        results = [body.outputs[output.index() or 0] for body in subgraphs(node)]
        if all(each.producer() and list(each.graph.outputs).count(each) == 1 for each in results):  # type: ignore[union-attr]
            for each in results:
                _keep_last_position(each, axis, opset)
            output.shape = last
            return
    output.name, cut = (
        f"{name}_of_every_position",
        {"starts": [-1], "ends": [ENDLESS], "axes": [axis]},
    )
    constants = [
        ir.node("Constant", [], {"value": ir.tensor(numbers)}, outputs=[ir.val(f"{name}_{key}")])
        for key, numbers in (cut.items() if opset >= _SLICE_INPUTS_SINCE else ())
    ]
    inputs = [output, *(each.outputs[0] for each in constants)]
    result = ir.Value(name=name, type=output.type, shape=last)
    graph.extend([*constants, ir.node("Slice", inputs, {} if constants else cut, outputs=[result])])
    graph.outputs[graph.outputs.index(output)] = result


def _name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value


def fix_dims(graph: ir.Graph, sizes: Mapping[str, int]) -> None:
    if not sizes:
        return
    present = dict.fromkeys(filter(None, (_name(d) for v in graph.inputs for d in v.shape or ())))
    for name, size in sizes.items():
        if name not in present:
            raise InputError(
                f"--fix-dim: no input has a dimension '{name}'; there are {_listed(present)}"
            )
        if size < 0:
            raise InputError(f"--fix-dim: '{name}' cannot be {size}")
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(_name(dim) or "", dim) for dim in value.shape])
