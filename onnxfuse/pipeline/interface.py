"""The changes to a model's inputs and outputs that a caller can ask for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxfuse.errors import InputError
from onnxfuse.options import Options


def narrow_interface(model: ir.Model, options: Options) -> None:
    graph = model.graph
    if options.freeze_initializers:
        kept = [value for value in graph.inputs if value.const_value is None]
        graph.inputs.clear()
        graph.inputs.extend(kept)
    if options.outputs:
        _keep_outputs(graph, options.outputs)
    if options.fix_dims:
        _fix_dims(graph, options.fix_dims)


def _listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names)) or "none"


def _keep_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    present = [value.name for value in graph.outputs]
    for name in names:
        if name not in present:
            raise InputError(
                f"--outputs: the model has no output '{name}'; it has {_listed(present)}"
            )
    kept = [value for value in graph.outputs if value.name in names]
    graph.outputs.clear()
    graph.outputs.extend(kept)


def _name(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value


def _fix_dims(graph: ir.Graph, sizes: Mapping[str, int]) -> None:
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
