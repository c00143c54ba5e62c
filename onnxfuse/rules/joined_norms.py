"""Finds the LayerNorms that runtimes turn into their own kernel at load.

Older kernels lose digits on rows whose mean is far above their spread. Where the runtime would have
used that kernel for the original too, fusing changes nothing. Any other norm is centred first.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.engine.rule import Replacement
from onnxfuse.engine.structure import (
    Found,
    anything,
    constant,
    first_match,
    result_of,
    structure_rule,
)
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, tensor_of
from onnxfuse.graph.nodes import kind, made_by, walk
from onnxfuse.targets.norm import loses_digits

_JOINED = "joined at load"

_ROWS, _SCALE, _BIAS = anything(), anything(), anything()
_MEAN = result_of("ReduceMean", _ROWS)
# The mean may be subtracted once or twice.
_CENTRED, _CENTRED_AGAIN = (result_of("Sub", _ROWS, _MEAN) for _ in range(2))
_TWO = constant(2)
_SQUARES = result_of("Pow", _CENTRED, _TWO)
_VARIANCE = result_of("ReduceMean", _SQUARES)
_NORMED = result_of(
    "Div", _CENTRED_AGAIN, result_of("Sqrt", result_of("Add", _VARIANCE, constant()))
)
_NORM = result_of("Add", result_of("Mul", _NORMED, _SCALE), _BIAS)


def mark_joined_norms(workspace: Workspace) -> None:
    """Call it before any node is removed, since simplifying brings other spellings to this one."""
    for node in walk(workspace.graph):
        found = first_match(_NORM, node.outputs[0]) if kind(node) == "Add" else None
        if found is not None and _is_alone(found) and _has_usual_operands(found, workspace.facts):
            found.node(_NORMED).meta[_JOINED] = True


def _is_alone(found: Found) -> bool:
    """Nothing else reads its steps, and no other norm has the same mean."""
    nodes, result = set(found.nodes), found[_NORM]
    inner = (value for node in nodes for value in node.outputs if value is not result)
    means = [node for node in links.readers(found[_ROWS]) if kind(node) == "ReduceMean"]
    return len(means) == 1 and all(
        not value.is_graph_output() and {*links.readers(value)} <= nodes for value in inner
    )


def _has_usual_operands(found: Found, facts: Facts) -> bool:
    parameters = found[_SCALE], found[_BIAS]
    return (
        all(tensor_of(x) is not None or x.is_graph_input() for x in parameters)
        and all(facts.rank(x) == 1 and facts.shape(x) != (1,) for x in parameters)
        and facts.dtype(found[_TWO]) == facts.dtype(found[_SCALE])
        and not made_by(found[_ROWS], "Cast")
    )


def is_joined(nodes: Iterable[ir.Node], axes: tuple[int, ...], dtype: ir.DataType | None) -> bool:
    """Whether these nodes of a norm over `axes` had been marked. float16 is left alone."""
    is_wide = dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return is_wide and axes == (-1,) and any(node.meta.get(_JOINED) for node in nodes)


@structure_rule(DECOMPOSE, _NORM, role="lowering")
def keep_apart(found: Found, build: Builder) -> Replacement:
    """A norm that stays in its parts is not left in a spelling that only simplifying gave it."""
    if found.node(_NORMED).meta.get(_JOINED) or not loses_digits(build.target):
        return None
    if not (_is_alone(found) and _has_usual_operands(found, build.facts)):
        return None
    return {found[_SQUARES]: build.op("Mul", found[_CENTRED], found[_CENTRED])}
