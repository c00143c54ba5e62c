"""With every input's size fixed, the grids, masks and tables made from sizes become constants.

They are larger than what they are made from, so `constant-folding` alone would leave them.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts, fixed, tensor_of
from onnxfuse.graph.nodes import kind, operands
from onnxfuse.rules.simplify.constants import constant_folding, folded, may_be_folded, output_bytes

_SPREADING = ("Range", "Expand", "Tile", "ConstantOfShape", "EyeLike")
# How much the file may grow: a share of its weights, or this much if the user fixed the sizes.
_SHARE, _ASKED_BYTES = 0.02, 4 << 20
_MAX_STEP_BYTES = 64 << 20


def has_fixed_sizes(workspace: Workspace) -> bool:
    return all(fixed(workspace.facts.shape(value)) is not None for value in workspace.graph.inputs)


def fold_grids(workspace: Workspace, *, asked: bool) -> bool:
    """All that are small enough are folded or none is, so that a second run finds nothing new."""
    graph, facts = workspace.graph, workspace.facts
    if not has_fixed_sizes(workspace):
        return False
    weights = sum(facts.nbytes(value) or 0 for value in graph.initializers.values())
    allowed = max(_SHARE * weights, _ASKED_BYTES * asked)
    nodes, stored = _made_from_sizes(graph, facts), 0
    for node in reversed(list(nodes)):
        size = sum(facts.nbytes(v) or 0 for v in node.outputs if _is_read_outside(v, nodes))
        if size > allowed:
            del nodes[node]
        else:
            stored += size
    if not nodes or stored > allowed:
        return False
    folding = replace(constant_folding, rewrite=lambda n, b: folded(n, b) if n in nodes else None)
    return driver.run(workspace, [folding])


def _made_from_sizes(graph: ir.Graph, facts: Facts) -> dict[ir.Node, None]:
    nodes: dict[ir.Node, None] = {}
    for node in graph:
        computed = [value for value in operands(node) if tensor_of(value) is None]
        is_static = all(v.producer() in nodes for v in computed) and may_be_folded(node, facts)
        is_small = is_static and (output_bytes(node, facts) or 0) <= _MAX_STEP_BYTES
        if is_small and (computed or kind(node) in _SPREADING):
            nodes[node] = None
    return nodes


def _is_read_outside(value: ir.Value, nodes: dict[ir.Node, None]) -> bool:
    return value.is_graph_output() or any(each not in nodes for each in links.readers(value))
