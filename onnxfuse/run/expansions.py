"""Spells the ops that only other providers run in ops that the CPU runs.

Each follows the formula in onnxruntime's schema, and shares no code with the rewrites.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxfuse.graph.dataflow import inline_functions
from onnxfuse.graph.nodes import MICROSOFT, attribute, operands, root_graphs, walk


class _Parts:
    """Adds nodes before the one that they replace."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self._node, self._opset = node, opset

    def op(self, op_type: str, *inputs: ir.Value, domain: str = "", **settings: Any) -> ir.Value:
        return self._added(ir.node(op_type, inputs, settings, domain=domain))[0]

    def halves(self, x: ir.Value) -> tuple[ir.Value, ...]:
        settings = {"axis": -1} | ({"num_outputs": 2} if self._opset >= 18 else {})
        return self._added(ir.node("Split", [x], settings, num_outputs=2))

    def _added(self, new: ir.Node) -> tuple[ir.Value, ...]:
        self._node.prepend(new)
        return tuple(new.outputs)


def _split_gelu(node: ir.Node, parts: _Parts) -> ir.Value:
    left, right = parts.halves(parts.op("Add", *operands(node)))
    return parts.op("Mul", left, parts.op("Gelu", right, domain=MICROSOFT))


def _swiglu(node: ir.Node, parts: _Parts) -> ir.Value | None:
    if attribute(node, "limit", 0) > 0 or attribute(node, "activation_beta", 0):
        return None
    inputs = operands(node)
    gate, up = inputs if len(inputs) == 2 else parts.halves(inputs[0])
    alpha = float(attribute(node, "activation_alpha", 1))
    return parts.op("Mul", parts.op("QuickGelu", gate, domain=MICROSOFT, alpha=alpha), up)


def _bias_add(node: ir.Node, parts: _Parts) -> ir.Value:
    x, bias, skip = operands(node)
    return parts.op("Add", parts.op("Add", x, bias), skip)


_EXPANSIONS: dict[str, Callable[[ir.Node, _Parts], ir.Value | None]] = {
    "BiasSplitGelu": _split_gelu,
    "SwiGLU": _swiglu,
    "BiasAdd": _bias_add,
}


def expand_provider_ops(model: ir.Model) -> set[str]:
    """Edits the model in place, and returns the ops that were replaced."""
    inline_functions(model)
    expanded = set()
    for node in [each for graph in root_graphs(model) for each in walk(graph)]:
        expansion = _EXPANSIONS.get(node.op_type) if node.domain == MICROSOFT else None
        result = expansion and expansion(node, _Parts(node, model.opset_imports.setdefault("", 17)))
        if result and node.graph is not None:
            old = node.outputs[0]
            result.name, result.type, result.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            node.graph.remove(node, safe=True)
            expanded.add(node.op_type)
    return expanded
