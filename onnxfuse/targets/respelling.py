"""One node in the spelling of a higher or a lower opset."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, in_place_of
from onnxfuse.graph.dims import copies_another_size, nonnegative
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import attribute, operand, operands
from onnxfuse.graph.schemas import schema_at
from onnxfuse.ops import REDUCTIONS, DeclinedError
from onnxfuse.targets import history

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
_DEFAULTS: dict[str, tuple[int, str, object]] = {
    "RoiAlign": (16, "coordinate_transformation_mode", "output_half_pixel"),
    # This default stays, but onnx's check of the newer op fails without it.
    "MeanVarianceNormalization": (13, "axes", [0, 2, 3]),
}
# Respelled on the way up only.
_ONE_WAY = {("RoiAlign", 16), ("GridSample", 20)}
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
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


def changes_at(op: str) -> int:
    """The opset from which this op's spelling depends on its inputs, if there is one."""
    if op in (*_SOFTMAXES, "Resize", "Upsample"):
        return 10 if op == "Upsample" else 13
    since, names = _MOVED.get(op, (0, ()))
    return 0 if names in (("axes",), ("split",)) else since


def computes_otherwise(node: ir.Node, version: int, facts: Facts) -> bool:
    """Whether onnxruntime's kernels on the two sides of a harmless version differ for this node."""
    if (node.op_type, version) != ("AveragePool", 19):
        return False
    # They weigh a window that reaches past the padded input differently.
    if attribute(node, "ceil_mode"):
        return True
    if not attribute(node, "count_include_pad"):
        return False
    if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return False
    kernel, sizes = attribute(node, "kernel_shape"), facts.shape(node.inputs[0])
    pads = attribute(node, "pads", [0] * 2 * len(kernel))
    return sizes is None or not all(
        nonnegative(size + pads[i] + pads[i + len(kernel)] - width) or width == 1
        for i, (size, width) in enumerate(zip(sizes[2:], kernel, strict=False))
    )


def refused_type(
    node: ir.Node,
    inputs: Sequence[ir.Value | None],
    schema: onnx.defs.OpSchema | None,
    facts: Facts,
    *,
    first_only: bool = False,
) -> str | None:
    """An element type of the node that this version of its op does not take."""
    if schema is None:
        return None
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    typed = [
        *zip(schema.inputs, inputs, strict=False),
        *zip(schema.outputs, node.outputs, strict=False),
    ]
    bound: dict[str, str] = {}
    for formal, value in typed[: 1 if first_only else None]:
        if (dtype := facts.dtype(value)) is None:
            continue
        name = dtype.name.lower()
        mixed = formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name
        if mixed or f"tensor({name})" not in allowed.get(formal.type_str, formal.type_str):
            return name
    return None


def raised(crossed: range, node: ir.Node, build: Builder) -> Replacement:
    op, inputs = node.op_type, list(node.inputs)
    changes: dict[str, object] = {}

    def moved(name: str) -> ir.Value | None:
        held, changes[name] = attribute(node, name), None
        if not isinstance(held, float):
            return None if held is None else build.const(np.reshape(held, -1))
        return build.const(
            held, ir.DataType.FLOAT if op == "Dropout" else build.facts.dtype(inputs[0])
        )

    since, names = _MOVED.get(op, (0, ()))
    if since in crossed and any(name in node.attributes for name in names):
        inputs = [inputs[0], *map(moved, names)]
    since, name, default = _DEFAULTS.get(op, (0, "", ""))
    if since in crossed and name not in node.attributes:
        changes[name] = default
    if op == "Split" and 18 in crossed and (*inputs, None)[1] is None:
        changes["num_outputs"] = len(node.outputs)
    elif op == "BatchNormalization" and 9 in crossed and "spatial" in node.attributes:
        changes["spatial"] = None
    elif op == "GridSample" and 20 in crossed and attribute(node, "mode") in _GRID_MODES:
        changes["mode"] = _GRID_MODES[attribute(node, "mode")]
    elif op in _SOFTMAXES and 13 in crossed:
        return _over_last_axis(node, build)
    elif op in ("Upsample", "Resize"):
        return _resize(crossed, node, build)
    return in_place_of(node, build.copy(node, inputs, **changes).outputs) if changes else None


def _over_last_axis(node: ir.Node, build: Builder) -> Replacement:
    """Before opset 13 these ops flatten from their axis on; after it they take that axis alone."""
    x, axis = operands(node)[0], attribute(node, "axis", 1)
    if axis in (-1, (build.facts.rank(x) or 0) - 1):
        return None
    flat = build.copy(node, [build.op("Flatten", x, axis=axis)], axis=-1).outputs[0]
    literal = 1 if build.facts.opset >= 14 else None
    return build.op("Reshape", flat, build.op("Shape", x), allowzero=literal)


def _resize(crossed: range, node: ir.Node, build: Builder) -> Replacement:
    x, *rest = node.inputs
    settings = {name: found.value for name, found in node.attributes.items()}
    if "scales" in settings:
        rest = [build.const(settings.pop("scales"), ir.DataType.FLOAT)]
    if 11 in crossed:
        rest.insert(0, build.const([], ir.DataType.FLOAT))
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if 13 in crossed:
        rest = [None if 0 in (build.facts.shape(each) or ()) else each for each in rest]
    op = "Resize" if crossed.stop > 10 else "Upsample"
    same = op == node.op_type and [x, *rest] == list(node.inputs)
    return None if same else build.op(op, x, *rest, **settings)


def lowered(old: int, node: ir.Node, build: Builder) -> Replacement:
    """Declines a node that has no older form."""
    facts, op, inputs = build.facts, node.op_type, list(node.inputs)
    before, after = schema_at(op, old), schema_at(op, facts.opset)
    if before is None or after is None:
        raise DeclinedError("does not exist there")
    for version in history.versions(op, facts.opset, old):
        known = history.is_known(op, version) and (op, version) not in _ONE_WAY
        if not known or computes_otherwise(node, version, facts):
            raise DeclinedError("has another meaning there")
    for (late_op, name, late), since in _LATE_VALUES.items():
        if op == late_op and facts.opset < since and attribute(node, name) == late:
            raise DeclinedError(f"needs {name}={late}")
    if op == "Shape" and node.attributes and not after.attributes:
        whole = build.op("Shape", inputs[0])
        return build.slice(whole, 0, attribute(node, "start", 0), attribute(node, "end", 2**31))
    changes: dict[str, object] = {}
    if op in REDUCTIONS and after.max_input == 1 and before.max_input > 1:
        axes = facts.setting(node, "axes", 1)
        if axes is None or (not axes and attribute(node, "noop_with_empty_axes")):
            raise DeclinedError("needs its axes as an input")
        inputs, changes = inputs[:1], {"noop_with_empty_axes": None, "axes": axes or None}
    if op == "Split" and "num_outputs" in node.attributes and "num_outputs" not in after.attributes:
        sizes = [(facts.shape(part) or [None])[attribute(node, "axis", 0)] for part in node.outputs]
        if not all(isinstance(size, int) for size in sizes):
            raise DeclinedError("splits an axis of unknown size")
        inputs, changes = [inputs[0], build.const(sizes)], {"num_outputs": None}
    for name in node.attributes:
        if name not in after.attributes and name not in changes:
            if not _is_droppable(node, name, before, facts):
                raise DeclinedError(f"needs its attribute {name}")
            changes[name] = None
    if any(inputs[after.max_input :]):
        raise DeclinedError("has an input that is not there")
    if refused := refused_type(node, inputs, after, facts):
        raise DeclinedError(f"does not take {refused} there")
    same = not changes and len(inputs) <= after.max_input
    return None if same else in_place_of(node, build.copy(node, inputs, **changes).outputs)


def _is_droppable(node: ir.Node, name: str, schema: onnx.defs.OpSchema, facts: Facts) -> bool:
    if name == "allowzero" and attribute(node, name):
        target, source = tuple(facts.dims(operand(node, 1)) or [0]), facts.shape(node.inputs[0])
        if 0 in target or source is None:
            return False
        # Without it, a computed 0 copies a size: at worst the Reshape then refuses an empty tensor.
        return facts.has_attention or not any(
            copies_another_size(axis, target, source) for axis in range(len(target))
        )
    default = schema.attributes[name].default_value if name in schema.attributes else None
    if name in _IGNORABLE or default is None or not default.name:
        return name in _IGNORABLE
    return bool(ir.serde.deserialize_attribute(default).value == attribute(node, name))
