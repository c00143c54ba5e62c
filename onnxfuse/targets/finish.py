"""Makes a lowered graph a valid model: its opset, its functions and its IR version."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.rule import Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import MICROSOFT, ONNXFUSE, PRIVATE, walk
from onnxfuse.ops.inference import infer_model
from onnxfuse.report.optimization import version_note
from onnxfuse.runtimes.target import Target
from onnxfuse.targets import LOWERINGS, chains, functions, opset
from onnxfuse.targets.shapes import name_inputs_apart, read_broadcast_size, restate_shapes

# Below this, every weight must also be a graph input.
_IR_WITH_CONSTANTS = 4
_IR_WITH_FUNCTIONS = 8
_IR_WITH_OVERLOADS = 10
# The IR version that brought each run of element types, by the number of its first.
_IR_WITH_TYPE = {17: 9, 21: 10, 23: 11, 24: 12, 25: 13, 27: 14}


def reopen(model: ir.Model, target: Target) -> Workspace:
    """A workspace on a finished model, with our functions as the ops that they were."""
    functions.take_out(model)
    workspace = Workspace(model, target)
    chains.adopt(workspace)
    infer_model(model.graph, workspace.facts)
    opset.hold(workspace)
    return workspace


def finish(workspace: Workspace, cleanup: Sequence[Rule] = ()) -> ir.Model:
    """`cleanup` runs around a call that is replaced by its kernels."""
    model = workspace.model
    opset.fit(workspace)
    defined = functions.define(workspace, cleanup)
    driver.run(workspace, [read_broadcast_size])
    name_inputs_apart(workspace)
    restate_shapes(workspace)
    defined += chains.define(workspace)
    model.functions.update({function.identifier(): function for function in defined})
    if not model.functions:
        for domain in (MICROSOFT, ONNXFUSE):
            if all(node.domain != domain for node in walk(model.graph)):
                model.opset_imports.pop(domain, None)
    for graph in (model.graph, *(function.graph for function in defined)):
        for node in walk(graph):
            if node.domain == PRIVATE:
                raise RuntimeError(f"no lowering took the private op {node.op_type}")
            version = model.opset_imports.setdefault(
                node.domain, 1 if node.domain else workspace.facts.opset
            )
            graph.opset_imports[node.domain] = version
    _raise_ir_version(workspace, defined)
    _lower_ir_version(workspace)
    return model


def finished(workspace: Workspace) -> ir.Model:
    """The same for a graph that was edited since it was lowered."""
    workspace.tidy(reorder=True)
    driver.run(workspace, LOWERINGS)
    return finish(workspace)


def _raise_ir_version(workspace: Workspace, defined: list[ir.Function]) -> None:
    model = workspace.model
    standard = onnx.helper.make_opsetid("", workspace.facts.opset)
    raised = workspace.facts.opset > workspace.first_opset
    needs = {
        "constant weights": _IR_WITH_CONSTANTS,
        "the opset": onnx.helper.find_min_ir_version_for([standard]) if raised else 0,
        "local functions": _IR_WITH_FUNCTIONS if defined else 0,
        "function overloads": _IR_WITH_OVERLOADS if any(f.overload for f in defined) else 0,
    }
    cause = max(needs, key=needs.__getitem__)
    if needs[cause] > model.ir_version:
        workspace.journal.notes.append(
            version_note("IR version", model.ir_version, needs[cause], cause)
        )
        model.ir_version = needs[cause]


def _lower_ir_version(workspace: Workspace) -> None:
    model = workspace.model
    for profile in workspace.target.binding:
        if model.ir_version <= profile.ir_version:
            continue
        for value in (*model.graph.inputs, *model.graph.initializers.values()):
            dtype = workspace.facts.dtype(value) or ir.DataType.UNDEFINED
            if any(dtype >= first and n > profile.ir_version for first, n in _IR_WITH_TYPE.items()):
                raise InputError(
                    f"{profile} cannot read '{value.name}', which is {dtype.name.lower()}"
                )
        note = version_note("IR version", model.ir_version, profile.ir_version, str(profile))
        workspace.journal.notes.append(note)
        model.ir_version = profile.ir_version
