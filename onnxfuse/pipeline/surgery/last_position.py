"""`--last-token`: cuts the logits down to their last position."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfuse.graph.dims import ENDLESS
from onnxfuse.graph.nodes import kind, subgraphs

_SLICE_INPUTS_SINCE = 10


def keep_last_positions(model: ir.Model, axes: Mapping[str, int]) -> list[str]:
    """`axes` has the outputs to cut. Returns the notes for the summary."""
    notes = []
    for value in [each for each in model.graph.outputs if each.name in axes]:
        axis = axes[value.name or ""]
        dim = list(value.shape or ())[axis]
        along = f"axis {axis}" if isinstance(dim, int) or not dim.value else f"'{dim}'"
        notes.append(f"{value.name} has only the last position along {along}; pad on the left.")
        _keep_last_position(value, axis, model.opset_imports.get("", 0))
    return notes


def _keep_last_position(output: ir.Value, axis: int, opset: int) -> None:
    """A Slice at the end of each branch that makes the output. `unread-rows` moves it on."""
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
