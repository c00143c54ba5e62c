"""Finds the items whose error reaches an op that turns a small change into a jump."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxfuse.graph.nodes import captured, kind, operands, walk
from onnxfuse.shrink.items import Item

_JUMPS = frozenset({"Ceil", "Floor", "Round", "ArgMax", "ArgMin", "TopK", "NonMaxSuppression"})


def items_before_jumps(model: ir.Model, items: Sequence[Item]) -> set[Item]:
    pending = [node for node in walk(model.graph) if kind(node) in _JUMPS]
    upstream = set(pending)
    while pending:
        node = pending.pop()
        for value in (*operands(node), *captured(node)):
            source = value.producer()
            if (
                source is not None
                and source not in upstream
                and kind(source) not in ("Shape", "Size")
            ):
                upstream.add(source)
                pending.append(source)
    return {item for item in items if not upstream.isdisjoint(item.readers)}
