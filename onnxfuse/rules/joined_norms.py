"""Finds the LayerNorms that runtimes turn into their own kernel at load.

Older kernels lose digits on rows whose mean is far above their spread. Where the runtime would have
used that kernel for the original too, fusing changes nothing. Any other norm is centred first.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfuse.engine.structure import anything, constant, first_match, result_of
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, walk

_JOINED = "joined at load"

_ROWS, _SCALE, _BIAS = anything(), anything(), anything()
_MEAN = result_of("ReduceMean", _ROWS)
# The mean may be subtracted once or twice.
_CENTRED, _CENTRED_AGAIN = (result_of("Sub", _ROWS, _MEAN) for _ in range(2))
_VARIANCE = result_of("ReduceMean", result_of("Pow", _CENTRED, constant(2)))
_NORMED = result_of(
    "Div", _CENTRED_AGAIN, result_of("Sqrt", result_of("Add", _VARIANCE, constant()))
)
_NORM = result_of("Add", result_of("Mul", _NORMED, _SCALE), _BIAS)


def mark_joined_norms(workspace: Workspace) -> None:
    """Call it before any rule runs, since simplifying brings other spellings to this one."""
    facts = workspace.facts
    for node in walk(workspace.graph):
        found = first_match(_NORM, node.outputs[0]) if kind(node) == "Add" else None
        if found is None:
            continue
        inner = set(found.nodes) - {node}
        is_alone = all(
            not value.is_graph_output() and {*links.readers(value)} <= {*inner, node}
            for each in inner
            for value in each.outputs
        )
        parameters = found[_SCALE], found[_BIAS]
        is_stored = all(tensor_of(x) is not None or x.is_graph_input() for x in parameters)
        if is_alone and is_stored and all(facts.rank(x) == 1 for x in parameters):
            found.node(_NORMED).meta[_JOINED] = True


def is_joined(nodes: Iterable[ir.Node], axes: tuple[int, ...], dtype: ir.DataType | None) -> bool:
    """Whether these nodes of a norm over `axes` had been marked. float16 is left alone."""
    is_wide = dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    nodes = list(nodes)
    is_plain = is_wide and axes == (-1,) and all(kind(node) != "Cast" for node in nodes)
    return is_plain and any(node.meta.get(_JOINED) for node in nodes)
