"""Takes an op apart, by the expansion in its definition."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.engine.rule import Replacement, Rule, in_place_of, rule
from onnxfuse.graph.nodes import kind
from onnxfuse.graph.schemas import schema_at
from onnxfuse.ops import FUNCTIONS, OPS, DeclinedError, unhandled_part

_EXPANDABLE = [name for name, op in OPS.items() if op.expansion]
# On the CPU these kernels are several times slower than their parts.
_SLOW = ("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")


def parts_of(node: ir.Node, build: Builder) -> Replacement:
    expansion = OPS[kind(node)].expansion
    assert expansion is not None
    if part := unhandled_part(node):
        raise DeclinedError(part)
    return in_place_of(node, expansion(node, build))


def expanding(*ops: str) -> Rule:
    return rule("expand", ops, role="lowering")(parts_of)


private = expanding(*(op for op in _EXPANDABLE if op.startswith("private.")))


@rule(DECOMPOSE, (op for op in _EXPANDABLE if op not in private.roots), role="lowering")
def unwanted(node: ir.Node, build: Builder) -> Replacement:
    """A fused op that the runtimes lack, or have a better form for, is taken apart."""
    op, target, facts = kind(node), build.target, build.facts
    if op in FUNCTIONS:
        goes = node.op_identifier() not in build.workspace.model.functions
    elif op == "SimplifiedLayerNormalization":
        goes = target.runs("RMSNormalization", facts.dtype(node.outputs[0]))
    elif op == "LayerNormalization":
        # onnxruntime runs it below opset 17, but no checker or other runtime accepts that.
        goes = schema_at(op, facts.opset) is None
    else:
        goes = op in _SLOW and target.is_tuned_for_cpu
    return parts_of(node, build) if goes or target.misfit(node, facts) else None
