"""`--input-shape`, and the shapes to declare for the tensors that a cut lays open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.interface import read_interface
from onnxfuse.graph.nodes import graphs_in
from onnxfuse.parity.edits.experiments import Experimenter
from onnxfuse.parity.edits.new_batch import NewBatch
from onnxfuse.pipeline.phases import Plan, simplified
from onnxfuse.pipeline.surgery import batching, branches, cutting
from onnxfuse.pipeline.surgery.following import Sizes, declare, forget_sizes, require_following


@dataclass(frozen=True)
class Resized:
    model: ir.Model
    # The sizes that named axes got, which the other inputs must be fed with.
    hints: dict[str, int]
    batches: list[NewBatch]
    notes: list[str]


def with_fixed_dims(shapes: Mapping[str, Sizes], sizes: Mapping[str, int]) -> dict[str, Sizes]:
    return {name: [sizes.get(str(dim), dim) for dim in dims] for name, dims in shapes.items()}


def set_shapes(
    model: ir.Model, shapes: Mapping[str | None, Sizes], plan: Plan, experimenter: Experimenter
) -> Resized:
    """Set those of the inputs, and declare those of the outputs anew."""
    stated = {v.name or "": shapes[v.name] for v in model.graph.inputs if v.name in shapes}
    inputs = with_fixed_dims(stated, plan.options.fix_dims)
    changed: dict[tuple[str, int], int] = {}
    fixed: dict[str, int] = {}
    for value in (each for each in model.graph.inputs if each.name in inputs):
        _require_settable(value, sizes := inputs[value.name or ""])
        for axis, (old, new) in enumerate(zip(value.shape or (), sizes, strict=False)):
            if isinstance(old, int) and old >= 0 and old != new:
                changed[value.name or "", axis] = old
            elif not isinstance(old, int) and old.value and isinstance(new, int):
                fixed[old.value] = new
    unchanged, notes = model.clone(), list[str]()
    # The batch comes last, so that its rows can be run alone at their new sizes.
    batches = batching.find_batches(unchanged, stated, changed, experimenter, plan.options.fix_dims)
    waiting = {(name, axis): each.old for each in batches for name, axis in each.axes.items()}
    declare(
        model, {n: [waiting.get((n, a), d) for a, d in enumerate(s)] for n, s in inputs.items()}
    )
    changed = {axis: size for axis, size in changed.items() if axis not in waiting}
    if changed:
        forget_sizes(model.graph)
    left = {str(dim) for value in model.graph.inputs for dim in value.shape or ()}
    fixed = {name: size for name, size in fixed.items() if name in left}
    experimenter = replace(
        experimenter,
        options=replace(experimenter.options, dims={**fixed, **experimenter.options.dims}),
    )
    is_resized = read_interface(model).inputs != read_interface(unchanged).inputs
    # A branch that ran at the old fixed sizes goes only if the user's inputs do without it.
    if (is_resized or plan.options.fix_dims) and (
        not changed or experimenter.given or experimenter.options.ranges
    ):
        model, notes = branches.without_unfit(model, experimenter)
    if is_resized:
        require_following(model, unchanged, changed, experimenter)
    for batch in batches:
        model, remarks = batching.rebatched(model, batch, experimenter, checks=plan.options.verify)
        notes += remarks
    if not batches:
        model, remarks = batching.truly_dynamic(model, inputs, experimenter)
        notes += remarks
    _declare_outputs(model, plan, experimenter)
    return Resized(model, fixed, batches, notes)


def declare_output_sizes(workspace: Workspace) -> None:
    """Each size of an output that has become a number is declared as that."""
    for value in (each for graph in graphs_in(workspace.graph) for each in graph.outputs):
        known = workspace.facts.shape(value)
        if known is not None and value.shape is not None and len(known) == len(value.shape):
            pairs = zip(known, value.shape, strict=True)
            value.shape = ir.Shape([new if isinstance(new, int) else old for new, old in pairs])


def _require_settable(value: ir.Value, sizes: Sizes) -> None:
    flag = f"--input-shape {value.name}"
    if not isinstance(value.type, ir.TensorType) or value.is_initializer():
        raise InputError(f"{flag}: only a plain tensor with no default can be given a shape")
    if value.shape is not None and len(value.shape) != len(sizes):
        raise InputError(
            f"{flag}: it has the {len(value.shape)} axes {value.shape}, and not {len(sizes)}"
        )


def _declare_outputs(model: ir.Model, plan: Plan, experimenter: Experimenter) -> None:
    """Simplifying shows more sizes than inference alone."""
    workspace = simplified(model.clone(), plan)
    facts, names = workspace.facts, dict[Dim, str]()
    for value, twin in zip(model.graph.outputs, workspace.graph.outputs, strict=True):
        fact = facts[twin]
        if value.is_graph_input() or not isinstance(value.type, ir.TensorType | None):
            continue
        value.type = value.type or (ir.TensorType(fact.dtype) if fact.dtype else None)
        old, name = list(value.shape or ()), plan.options.renames.get(value.name or "", value.name)
        if fact.shape is not None:
            old = old if len(old) == len(fact.shape) else [ir.SymbolicDim(None)] * len(fact.shape)
            value.shape = ir.Shape(
                _declared(dim, was, f"{name}_dim_{axis}", names, facts)
                for axis, (dim, was) in enumerate(zip(fact.shape, old, strict=True))
            )
    cutting.declare_from_runs(model, experimenter, plan.options.renames)


def _declared(
    dim: Dim, was: int | ir.SymbolicDim, spare: str, names: dict[Dim, str], facts: Facts
) -> int | str:
    if isinstance(dim, int):
        return dim
    name = facts.symbols.declared.get(str(dim), str(dim))
    if name in facts.sources and "#" not in name:
        return name
    return was if isinstance(was, int) else names.setdefault(dim, was.value or spare)
