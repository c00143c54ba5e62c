"""Decides how far the opset can move, and moves it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.rule import Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, array_of
from onnxfuse.graph.nodes import attribute, kind, label, operand, walk
from onnxfuse.graph.schemas import first_opset, schema_at
from onnxfuse.ops import FUNCTIONS, DeclinedError
from onnxfuse.ops.namesakes import opset_for
from onnxfuse.report.optimization import version_note
from onnxfuse.runtimes.runtime import typed_input
from onnxfuse.runtimes.target import HIGHEST_OPSET, Target
from onnxfuse.targets import history, respelling

NAME = "opset"
# Below this, too many ops change their meaning.
_LOWEST = 13


def _is_upsampling(node: ir.Node) -> bool:
    """Old Resize and Upsample nodes that enlarge round as the new Resize can be told to."""
    scales = attribute(node, "scales") or array_of(operand(node, 1))
    return scales is not None and bool(np.all(np.array(scales) >= 1))


def _stops_at(node: ir.Node, version: int, facts: Facts) -> bool:
    """Whether this node is one of those that a known version of its op does not carry."""
    match node.op_type, version:
        case "Dropout", 10 | 12:  # Its mask changes type, and then value.
            return any(map(links.is_used, node.outputs[1:]))
        case ("Upsample", 10) | ("Resize", 11):
            return not _is_upsampling(node)
        case "BatchNormalization", 9 | 14:
            return len(node.outputs) > 1 or not attribute(node, "spatial", 1)
        case "Resize", 13:
            return bool(attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn")
        case "Clip" | "Pad", 11:
            return facts.dtype(node.inputs[0]) is None
    return respelling.computes_otherwise(node, version, facts)


def _barrier(node: ir.Node, opset: int, workspace: Workspace) -> int | None:
    """The first opset above `opset` that this node cannot be carried to."""
    op, facts, first = node.op_type, workspace.facts, first_opset(node.op_type, opset)
    if first is None:
        dropped = max(10, opset + 1) if op in history.DROPPED_AT_10 else opset + 1
        return None if op in history.UNVERSIONED else dropped
    if first > opset:
        return None  # A lowering chose this op, or will replace it.
    ends = None
    if op != "Upsample":  # It becomes a Resize.
        ends = workspace.target.kernel_ends(op, opset, facts.dtype(typed_input(node)))
    for version in history.versions(op, opset, ends or HIGHEST_OPSET):
        if (
            not history.is_known(op, version)
            or _stops_at(node, version, facts)
            or respelling.refused_type(
                node, node.inputs, schema_at(op, version), facts, first_only=True
            )
        ):
            return version
    return ends


def hold(workspace: Workspace, body: Workspace | None = None) -> None:
    """Keep the ceiling below what a node of the graph, or of this body, cannot be carried to."""
    opset, target, inner = workspace.facts.opset, workspace.target, body or workspace
    if workspace.model.functions:
        target = target.held_at(opset, "a local function that cannot be inlined")
    for node in walk(inner.graph) if opset < target.ceiling else ():
        barrier = None if node.domain else _barrier(node, opset, inner)
        # One body serves all calls, whatever their inputs.
        if body and not node.domain and respelling.changes_at(node.op_type) > opset:
            barrier = min(barrier or HIGHEST_OPSET, respelling.changes_at(node.op_type))
        if barrier is not None:
            target = target.held_at(barrier - 1, f"the model's {node.op_type} node")
    workspace.target, workspace.is_ceiling_settled = target, True


def fit(workspace: Workspace) -> None:
    """Raise the opset as far as the new nodes need, or lower it to the ceiling."""
    old, target = workspace.facts.opset, workspace.target
    if target.ceiling < old:
        _lower(workspace)
        return
    # A function that is named after a standard op holds that op, where the target runs it.
    in_body = replace(target, widening=True)
    ops = {
        node.op_type
        for node in walk(workspace.graph)
        if not node.domain
        or (
            kind(node) in FUNCTIONS
            and in_body.runs(node.op_type, workspace.facts.dtype(node.inputs[0]))
        )
    }
    needs = {
        op: first for op in ops if old < (first := first_opset(op, old) or 0) <= target.ceiling
    }
    for node in (each for each in walk(workspace.graph) if not each.domain):
        if old < (first := opset_for(node, workspace.facts)) <= target.ceiling:
            needs[node.op_type] = max(first, needs.get(node.op_type, 0))
    if needs:
        new = max(needs.values())
        raise_to(workspace, new, " and ".join(sorted(op for op in needs if needs[op] == new)))


def raise_to(workspace: Workspace, opset: int, cause: str) -> None:
    old = workspace.facts.opset
    change(workspace, opset)
    workspace.journal.notes.append(version_note("opset", old, opset, cause))


def _lower(workspace: Workspace) -> None:
    old, new = workspace.facts.opset, workspace.target.ceiling
    if new < _LOWEST:
        raise _too_low(workspace.target, old, f"onnxfuse goes no lower than {_LOWEST}")
    if workspace.model.functions:
        raise _too_low(workspace.target, old, "its functions cannot be inlined")
    change(workspace, new)
    workspace.journal.notes.append(version_note("opset", old, new))


def _too_low(target: Target, old: int, cause: str) -> InputError:
    limit = f"--opset {target.ceiling} is"
    if target.ceiling_cause != "--opset":
        limit = f"{target.ceiling_cause} reads up to opset {target.ceiling}, which is"
    return InputError(f"{limit} below the model's own opset, {old}, and {cause}")


def change(workspace: Workspace, opset: int) -> None:
    """Respell every node. Raises InputError for one that has no older form."""
    old, nodes = workspace.facts.opset, list(walk(workspace.graph))
    rewrite = partial(respelling.raised, range(old + 1, opset + 1))
    rewrite = rewrite if opset > old else partial(respelling.lowered, old)
    respell = Rule(NAME, "", frozenset(), rewrite, "lowering", verbatim=True)
    for node in nodes:
        workspace.ensure_facts(node)
    with workspace.respelling(opset):
        for node in (each for each in nodes if not each.domain and workspace.is_alive(each)):
            try:
                driver.apply(respell, node, workspace)
            except DeclinedError as reason:
                subject = f"{node.op_type} '{label(node)}'"
                raise _too_low(workspace.target, old, f"{subject} {reason}") from reason
