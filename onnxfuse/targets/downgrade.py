"""Respells a model at a lower opset, for a runtime that reads no higher."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import REDUCTIONS, attribute, label, operand, walk
from onnxfuse.graph.schemas import schema_at
from onnxfuse.targets.opset import CHANGED_MEANING, set_inputs

# Below this, too many ops change their meaning.
LOWEST = 13
# These only matter for types that an older opset does not have.
_IGNORABLE = ("saturate", "round_mode")
# Values that an attribute got later than the attribute itself came, with their first opset.
_LATE_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{
        (op, "reduction", how): 18
        for op in ("ScatterElements", "ScatterND")
        for how in ("max", "min")
    },
}


def lower_to(workspace: Workspace, opset: int) -> None:
    """Respell every node in place. Raises InputError for one that has no older form."""
    old = workspace.facts.opset
    if opset < LOWEST or workspace.model.functions:
        cause = (
            f"onnxfuse goes no lower than {LOWEST}"
            if opset < LOWEST
            else "its functions cannot be inlined"
        )
        raise InputError(f"--opset {opset} is below the model's own opset, {old}, and {cause}")
    for node in list(walk(workspace.graph)):
        workspace.ensure_facts(node)
        if not node.domain and (obstacle := _respell(node, opset, workspace)):
            raise InputError(
                f"--opset {opset} is below the model's own opset, {old}, "
                f"and {node.op_type} '{label(node)}' {obstacle}"
            )
    workspace.tidy(reorder=False)
    workspace.model.opset_imports[""] = workspace.facts.opset = opset
    workspace.journal.notes.append(f"The opset was lowered from {old} to {opset}.")


def _respell(node: ir.Node, opset: int, workspace: Workspace) -> str | None:
    facts, op, settings = workspace.facts, node.op_type, node.attributes
    before, after = schema_at(op, facts.opset), schema_at(op, opset)
    if before is None or after is None:
        return "does not exist there"
    if opset < CHANGED_MEANING.get(op, 0) <= facts.opset:
        return "has another meaning there"
    for (late_op, name, late), since in _LATE_VALUES.items():
        if op == late_op and opset < since and attribute(node, name) == late:
            return f"needs {name}={late}"
    if op in REDUCTIONS and after.max_input == 1 and before.max_input > 1:
        axes = facts.setting(node, "axes", 1)
        if axes is None or (not axes and attribute(node, "noop_with_empty_axes")):
            return "needs its axes as an input"
        set_inputs(node, [node.inputs[0]])
        settings.pop("noop_with_empty_axes", None)
        settings.update({"axes": ir.AttrInt64s("axes", axes)} if axes else {})
    if op == "Split" and "num_outputs" in settings and "num_outputs" not in after.attributes:
        sizes = [(facts.shape(part) or [None])[attribute(node, "axis", 0)] for part in node.outputs]
        if not all(isinstance(size, int) for size in sizes):
            return "splits an axis of unknown size"
        set_inputs(node, [node.inputs[0], Builder(workspace, workspace.graph).const(sizes)])
        del settings["num_outputs"]
    for name in [name for name in settings if name not in after.attributes]:
        default = before.attributes[name].default_value if name in before.attributes else None
        plain = (
            default is not None
            and default.name
            and ir.serde.deserialize_attribute(default).value == settings[name].value
        )
        # A target without a literal 0 means the same, unless the tensor is empty.
        harmless = name == "allowzero" and 0 not in (facts.dims(operand(node, 1)) or [0])
        if not (plain or harmless or name in _IGNORABLE):
            return f"needs its attribute {name}"
        del settings[name]
    if any(value is not None for value in node.inputs[after.max_input :]):
        return "has an input that is not there"
    allowed = {each.type_param_str: each.allowed_type_strs for each in after.type_constraints}
    for formal, value in zip(after.inputs, node.inputs, strict=False):
        dtype = facts.dtype(value)
        if dtype and f"tensor({dtype.name.lower()})" not in allowed.get(
            formal.type_str, [formal.type_str]
        ):
            return f"does not take {dtype.name.lower()} there"
    return None
