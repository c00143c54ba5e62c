"""`--input-shape`, and the shapes to declare for the tensors that a cut lays open."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph.dims import Dim
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import graphs_in
from onnxfuse.pipeline.interface import fix_dims
from onnxfuse.pipeline.phases import Plan, simplified
from onnxfuse.pipeline.surgery.following import Sizes, require_following
from onnxfuse.verify import list_names


def checked_shapes(
    shapes: Mapping[str, Sequence[int | str]], inputs: Sequence[ir.Value]
) -> dict[str | None, Sizes]:
    """-1 and "?" are dynamic axes that need a name."""
    names = [value.name or "" for value in inputs]
    checked: dict[str | None, Sizes] = {}
    for name, dims in shapes.items():
        if name not in names:
            known = list_names(names)
            raise InputError(f"--input-shape: the model has no input '{name}'; it has {known}")
        sizes = checked[name] = []
        for axis, dim in enumerate([dims] if isinstance(dims, str) else dims):
            if dim in (-1, "?"):
                sizes.append(f"{name}_dim_{axis}")
            elif isinstance(dim, numbers.Integral) and 0 <= int(dim) < 2**31:
                sizes.append(int(dim))
            elif isinstance(dim, str) and dim[:1].isidentifier():
                sizes.append(dim)
            else:
                raise InputError(f"--input-shape {name}: '{dim}' is neither a size nor a name")
    return checked


def with_fixed_dims(
    shapes: Mapping[str | None, Sizes], sizes: Mapping[str, int], graph: ir.Graph
) -> dict[str | None, Sizes]:
    """Apply `--fix-dim` to the model, and to the shapes that are still to be set."""
    for value in (each for each in graph.inputs if each.name in shapes):
        for old, new in zip(value.shape or (), shapes[value.name], strict=False):
            if (size := sizes.get(str(old))) is not None and sizes.get(str(new), new) != size:
                raise InputError(f"--fix-dim {old}={size} and --input-shape {value.name} disagree")
    given = {dim for dims in shapes.values() for dim in dims}
    own = {str(dim) for value in graph.inputs for dim in value.shape or ()}
    fix_dims(graph, {name: n for name, n in sizes.items() if name in own or name not in given})
    return {name: [sizes.get(str(dim), dim) for dim in dims] for name, dims in shapes.items()}


def set_shapes(
    model: ir.Model, shapes: Mapping[str | None, Sizes], plan: Plan, home: Path | None
) -> dict[str, int]:
    """Set those of the inputs, and declare those of the outputs anew.

    Returns the sizes that named axes got, which the other inputs must be fed with.
    """
    graph, unchanged, fixed = model.graph, model.clone(), {}
    inputs = {value: shapes[value.name] for value in graph.inputs if value.name in shapes}
    changed: dict[tuple[str, int], int] = {}
    for value, sizes in inputs.items():
        _require_settable(value, sizes)
        for axis, (old, new) in enumerate(zip(value.shape or (), sizes, strict=False)):
            if isinstance(old, int) and old >= 0 and old != new:
                changed[value.name or "", axis] = old
            elif not isinstance(old, int) and old.value and isinstance(new, int):
                fixed[old.value] = new
        value.shape = ir.Shape(sizes)
    if changed:
        _forget_sizes(graph)
    _declare_outputs(model, plan)
    left = {str(dim) for value in graph.inputs for dim in value.shape or ()}
    fixed = {name: size for name, size in fixed.items() if name in left}
    if inputs:
        options = replace(plan.options, dims={**fixed, **plan.options.dims})
        require_following(model, unchanged, changed, options, home)
    return fixed


def _require_settable(value: ir.Value, sizes: Sizes) -> None:
    flag = f"--input-shape {value.name}"
    if not isinstance(value.type, ir.TensorType) or value.is_initializer():
        raise InputError(f"{flag}: only a plain tensor with no default can be given a shape")
    if value.shape is not None and len(value.shape) != len(sizes):
        raise InputError(
            f"{flag}: it has the {len(value.shape)} axes {value.shape}, and not {len(sizes)}"
        )


def _forget_sizes(graph: ir.Graph) -> None:
    """Runtimes would hold the stored shapes against the new ones."""
    for each in graphs_in(graph):
        own = () if each is graph else each.inputs
        for value in (*own, *(value for node in each for value in node.outputs)):
            is_output = each is graph and value.is_graph_output()
            if value.shape is not None:
                keeps_names = (None if isinstance(dim, int) else dim for dim in value.shape)
                value.shape = ir.Shape(keeps_names if is_output else [None] * len(value.shape))


def _declare_outputs(model: ir.Model, plan: Plan) -> None:
    """Simplifying shows more sizes than inference alone."""
    workspace = simplified(model.clone(), plan)
    facts, names = workspace.facts, dict[Dim, str]()
    for value, twin in zip(model.graph.outputs, workspace.graph.outputs, strict=True):
        fact = facts[twin]
        if value.is_graph_input() or not isinstance(value.type, ir.TensorType | None):
            continue
        if value.type is None and fact.dtype is None:
            raise InputError(
                f"the model cannot be cut at '{value.name}', which is no tensor of a known type"
            )
        value.type = value.type or ir.TensorType(fact.dtype or ir.DataType.UNDEFINED)
        old, name = list(value.shape or ()), plan.options.renames.get(value.name or "", value.name)
        if fact.shape is not None:
            old = old if len(old) == len(fact.shape) else [ir.SymbolicDim(None)] * len(fact.shape)
            value.shape = ir.Shape(
                _declared(dim, was, f"{name}_dim_{axis}", names, facts)
                for axis, (dim, was) in enumerate(zip(fact.shape, old, strict=True))
            )


def _declared(
    dim: Dim, was: int | ir.SymbolicDim, spare: str, names: dict[Dim, str], facts: Facts
) -> int | str:
    if isinstance(dim, int):
        return dim
    name = facts.symbols.declared.get(str(dim), str(dim))
    if name in facts.sources and "#" not in name:
        return name
    return was if isinstance(was, int) else names.setdefault(dim, was.value or spare)
