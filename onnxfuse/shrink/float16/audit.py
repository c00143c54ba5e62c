"""Checks a converted model against the policy, from its own types alone."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.graph.facts import FLOATS
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.runtimes.target import Target
from onnxfuse.shrink.float16.policy import (
    ARITHMETIC,
    MOVEMENT,
    PRODUCTS,
    STATISTICS,
    typed_operands,
)
from onnxfuse.targets.finish import reopen


def disagreements(model: ir.Model, target: Target) -> dict[str, str]:
    """Each node that breaks the policy, and how."""
    workspace, found = reopen(model.clone(), target), {}
    facts = workspace.facts
    for node in walk(workspace.graph):
        op = kind(node)
        dtypes = {facts.dtype(value) for _, value in typed_operands(node)} & set(FLOATS)
        if op in STATISTICS and ir.DataType.FLOAT16 in dtypes:
            found[label(node)] = f"{node.op_type} computes in float16"
        elif op in PRODUCTS | ARITHMETIC | MOVEMENT and len(dtypes) > 1:
            found[label(node)] = f"{node.op_type} has operands of different types"
    return found
