"""The first step of every edit: it takes away defaults, sizes and outputs, and runs nothing."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.graph.interface import list_names
from onnxfuse.options import InterfaceOptions
from onnxfuse.pipeline.surgery import cutting
from onnxfuse.pipeline.surgery.following import Sizes


@dataclass(frozen=True)
class Restricted:
    """What is left for the later steps."""

    # The tensors that are to become inputs. For now they are outputs.
    starts: list[str | None]
    shapes: dict[str | None, Sizes]
    is_cut: bool


def restrict(graph: ir.Graph, edits: InterfaceOptions) -> Restricted:
    starts = cutting.inner_tensors("--start-at", edits.start_at, graph)
    outputs = cutting.wanted_outputs(edits.outputs, graph)
    if both := next((value for value in starts if value in outputs), None):
        raise InputError(f"--start-at: '{both.name}' is an output too; --outputs can leave it out")
    if edits.freeze_initializers:
        inputs = [value for value in graph.inputs if value.const_value is None]
        graph.inputs.clear()
        graph.inputs.extend(inputs)
    shapes = _checked_shapes(edits.input_shapes, [*graph.inputs, *starts])
    if edits.fix_dims:
        _fix_dims(graph, edits.fix_dims, shapes)
    is_cut = bool(edits.start_at) or not all(v.is_graph_output() for v in outputs)
    if is_cut or edits.outputs:
        cutting.end_at([*outputs, *starts], graph, drop_inputs=is_cut)
    return Restricted([value.name for value in starts], shapes, is_cut)


def _checked_shapes(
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


def _fix_dims(
    graph: ir.Graph, sizes: Mapping[str, int], shapes: Mapping[str | None, Sizes]
) -> None:
    """A name may also be in the shapes that are still to be set."""
    for value in (each for each in graph.inputs if each.name in shapes):
        for old, new in zip(value.shape or (), shapes[value.name], strict=False):
            if (size := sizes.get(str(old))) is not None and sizes.get(str(new), new) != size:
                raise InputError(f"--fix-dim {old}={size} and --input-shape {value.name} disagree")
    given = {dim for dims in shapes.values() for dim in dims}
    own = dict.fromkeys(filter(None, (_name(d) for v in graph.inputs for d in v.shape or ())))
    sizes = {name: size for name, size in sizes.items() if name in own or name not in given}
    for name, size in sizes.items():
        if name not in own:
            known = ", ".join(own) or "none"
            raise InputError(f"--fix-dim: no input has a dimension '{name}'; there are {known}")
        if size < 0:
            raise InputError(f"--fix-dim: '{name}' cannot be {size}")
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(_name(dim), dim) for dim in value.shape])


def _name(dim: int | ir.SymbolicDim) -> str:
    return "" if isinstance(dim, int) else dim.value or ""
