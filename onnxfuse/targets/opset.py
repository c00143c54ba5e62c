"""Raises a graph's opset, for the ops that a fusion needs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.target import CPU, kernel_types
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import array_of, tensor_of
from onnxfuse.graph.nodes import REDUCTIONS, attribute, operand, operands, walk
from onnxfuse.graph.schemas import first_opset, schema_at

# The newest opset that a lowering asks for.
HIGHEST = 23
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")

# From this opset on, these attributes are inputs, in this order. "" is an input with no attribute.
_MOVED: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(REDUCTIONS, (18, ("axes",))),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    "Split": (13, ("split",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Dropout": (12, ("ratio",)),
}
# At this opset an attribute's default changed. The old one is written out.
_DEFAULTS = {"RoiAlign": (16, "coordinate_transformation_mode", "output_half_pixel")}
# At these opsets the op changed in a way that is not carried over here.
_BARRIERS = {
    "Scan": 9,
    "Scatter": 11,
    "DFT": 20,
    "GroupNormalization": 21,
    "Upsample": 10,
    "Resize": 11,
}
# From these opsets on, the same attributes and inputs mean something else.
CHANGED_MEANING = {"RoiAlign": 16, "DFT": 20, "GridSample": 20, "GroupNormalization": 21}
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _is_upsampling(node: ir.Node) -> bool:
    """Old Resize and Upsample nodes that enlarge round as the new Resize can be told to."""
    scales = attribute(node, "scales") or array_of(operand(node, 1))
    return scales is not None and bool(np.all(np.array(scales) >= 1))


def _barrier(node: ir.Node, opset: int, workspace: Workspace) -> int | None:
    """The first opset above `opset` that this node cannot be carried to."""
    op, dtype = node.op_type, workspace.facts.dtype(operand(node, 0))
    if schema_at(op, opset) is None:
        return None  # A lowering chose this op, or will replace it.
    if op == "Dropout" and opset < 12 and any(map(links.is_used, node.outputs[1:])):
        return 10 if opset < 10 else 12  # Its mask changes type, and then value.
    if op == "AveragePool" and opset < 19 and attribute(node, "ceil_mode"):
        return 19  # onnxruntime's newer kernel weighs the last window differently.
    if op in ("Upsample", "Resize") and opset < 11 and _is_upsampling(node):
        return None
    if opset < _BARRIERS.get(op, 0):
        return _BARRIERS[op]
    if (
        op == "BatchNormalization"
        and opset < 14
        and (len(node.outputs) > 1 or not attribute(node, "spatial", 1))
    ):
        return opset + 1
    if (
        op == "Resize"
        and opset < 13
        and attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    ):
        return 13
    if op in ("Clip", "Pad") and opset < 11 and dtype is None:
        return 11
    had = kernel_types(CPU, "", op, opset)
    lost = (
        n
        for n in range(opset + 1, HIGHEST + 1)
        if dtype in had and dtype not in kernel_types(CPU, "", op, n)
    )
    return next(lost, None)


def reachable(workspace: Workspace) -> tuple[int, str]:
    """The highest opset that the model can be raised to, and what stands in the way of more."""
    opset, best = workspace.facts.opset, (max(HIGHEST, workspace.facts.opset), "")
    if opset < HIGHEST and workspace.model.functions:
        return opset, "a local function that cannot be inlined"
    for node in walk(workspace.graph) if opset < HIGHEST else ():
        barrier = None if node.domain else _barrier(node, opset, workspace)
        if barrier is not None and barrier <= best[0]:
            best = barrier - 1, f"the model's {node.op_type} node"
    return best


def needed(graph: ir.Graph, opset: int) -> dict[str, int]:
    """The standard ops in the graph that are newer than `opset`, each with its first opset."""
    found = {
        node.op_type: first_opset(node.op_type, opset) for node in walk(graph) if not node.domain
    }
    return {op: first for op, first in found.items() if first is not None and first > opset}


def called_functions(workspace: Workspace) -> list[ir.Function]:
    called = {node.op_identifier() for node in walk(workspace.graph)}
    return [each for each in workspace.bodies.values() if each.identifier() in called]


def with_bodies(workspace: Workspace) -> list[Workspace]:
    """The workspace, and one for the body of each function that its graph calls."""
    models = (ir.Model(each.graph, ir_version=10) for each in called_functions(workspace))
    return [workspace, *(Workspace(model, workspace.target) for model in models)]


def raise_as_needed(workspace: Workspace) -> None:
    old = workspace.facts.opset
    graphs = [workspace.graph, *(each.graph for each in called_functions(workspace))]
    needs = {op: first for graph in graphs for op, first in needed(graph, old).items()}
    new = min(max(needs.values(), default=old), workspace.target.ceiling)
    if new > old:
        for each in with_bodies(workspace):
            raise_to(each, new)
        causes = " and ".join(sorted(op for op, first in needs.items() if first == new))
        workspace.journal.notes.append(f"The opset was raised from {old} to {new}, for {causes}.")


@rule("softmax-axis", _SOFTMAXES, role="lowering")
def softmax_over_last_axis(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 13 these ops flatten from their axis on; after it they take that axis alone."""
    x, axis = operands(node)[0], attribute(node, "axis", 1)
    rank = build.facts.rank(x)
    if axis == -1 or (rank is not None and axis == rank - 1):
        return None
    flat = build.op(node.op_type, build.op("Flatten", x, axis=axis), axis=-1)
    return build.op("Reshape", flat, build.op("Shape", x))


def raise_to(workspace: Workspace, opset: int) -> None:
    """Respell every node in place."""
    old = workspace.facts.opset
    if old < 13 <= opset:
        driver.run(workspace, [softmax_over_last_axis])
    for node in walk(workspace.graph):
        if not node.domain:
            _convert(node, range(old + 1, opset + 1), workspace)
    workspace.tidy(reorder=False)
    workspace.model.opset_imports[""] = workspace.facts.opset = opset


def set_inputs(node: ir.Node, values: list[ir.Value | None]) -> None:
    while values[-1] is None:
        values.pop()
    node.resize_inputs(0)
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def _convert(node: ir.Node, crossed: range, workspace: Workspace) -> None:
    op, settings = node.op_type, node.attributes
    assert isinstance(node.graph, ir.Graph)
    build = Builder(workspace, node.graph)

    def moved(name: str) -> ir.Value | None:
        if name not in settings:
            return None
        value = settings.pop(name).value
        if not isinstance(value, float):
            return build.const(np.reshape(value, -1))
        return (
            build.const(value, ir.DataType.FLOAT)
            if op == "Dropout"
            else build.like(value, operands(node)[0])
        )

    since, names = _MOVED.get(op, (0, ()))
    if since in crossed:
        set_inputs(node, [node.inputs[0], *map(moved, names)])
    since, name, default = _DEFAULTS.get(op, (0, "", ""))
    if since in crossed and name not in settings:
        settings[name] = ir.AttrString(name, default)
    if op == "Split" and 18 in crossed and operand(node, 1) is None:
        settings["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
    elif op in _SOFTMAXES and 13 in crossed:
        settings["axis"] = ir.AttrInt64("axis", -1)
    elif op == "BatchNormalization" and 9 in crossed:
        settings.pop("spatial", None)
    elif op == "GridSample" and 20 in crossed and (mode := attribute(node, "mode")):
        settings["mode"] = ir.AttrString("mode", _GRID_MODES.get(mode, mode))
    elif op in ("Upsample", "Resize"):
        _convert_resize(node, crossed, build)


def _convert_resize(node: ir.Node, crossed: range, build: Builder) -> None:
    if 10 in crossed and node.op_type == "Upsample":
        scales = node.attributes.pop("scales", None)
        node.op_type = "Resize"
        if scales is not None:
            set_inputs(node, [node.inputs[0], build.const(scales.value, ir.DataType.FLOAT)])
    if 11 in crossed:
        set_inputs(node, [node.inputs[0], build.const([], ir.DataType.FLOAT), node.inputs[1]])
        for name, value in (
            ("coordinate_transformation_mode", "asymmetric"),
            ("nearest_mode", "floor"),
        ):
            node.attributes[name] = ir.AttrString(name, value)
    if 13 in crossed:
        empty = [
            (tensor := tensor_of(value)) is not None and not tensor.size for value in node.inputs
        ]
        rest = [None if gone else value for value, gone in zip(node.inputs, empty, strict=True)]
        set_inputs(node, [node.inputs[0], *rest[1:]])
