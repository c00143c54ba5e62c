"""Takes an op apart, by the expansion in its definition."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.guards import OPERAND_FACTS
from onnxfuse.engine.journal import DECOMPOSE
from onnxfuse.engine.rule import Replacement, Rule, in_place_of, rule
from onnxfuse.graph.facts import Fact
from onnxfuse.graph.nodes import kind
from onnxfuse.graph.schemas import schema_at
from onnxfuse.ops import FUNCTIONS, OPS, DeclinedError, unhandled_part
from onnxfuse.ops.namesakes import opset_for
from onnxfuse.ops.norms import GROUP_NORM_SINCE

_EXPANDABLE = [name for name, op in OPS.items() if op.expansion]
_NAMESAKES = "ms.QuantizeLinear ms.DequantizeLinear ms.Trilu ms.GatherND"
# On the CPU these kernels are several times slower than their parts.
_SLOW = ("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")


def parts_of(node: ir.Node, build: Builder) -> Replacement:
    expansion = OPS[kind(node)].expansion
    assert expansion is not None
    if part := unhandled_part(node, build.facts.opset):
        raise DeclinedError(part)
    return in_place_of(node, expansion(node, build))


def expanding(*ops: str) -> Rule:
    return rule("expand", ops, role="lowering")(parts_of)


@rule("expand", (op for op in _EXPANDABLE if op.startswith("private.")), role="lowering")
def private(node: ir.Node, build: Builder) -> Replacement:
    # The node that told an operand's type or rank may have been simplified away since.
    for value, then in zip(node.inputs, node.meta.get(OPERAND_FACTS, ()), strict=False):
        now = build.facts[value]
        if value is not None and None in (now.dtype, now.shape):
            shape = then.shape if now.shape is None else now.shape
            build.facts[value] = Fact(now.dtype or then.dtype, shape)
    return parts_of(node, build)


@rule(DECOMPOSE, _NAMESAKES, role="lowering")
def namesake(node: ir.Node, build: Builder) -> Replacement:
    """It may need a higher opset, so it waits for the lowerings, when the ceiling is settled."""
    target, since = build.target, opset_for(node, build.facts)
    if not target.misfit(node, build.facts):
        return None
    if since > target.ceiling:
        held = f"{target.ceiling_cause} holds it at {target.ceiling}"
        raise DeclinedError(f"its standard form needs opset {since}, and {held}")
    return parts_of(node, build)


@rule("expand", FUNCTIONS, role="lowering")
def own_call(node: ir.Node, build: Builder) -> Replacement:
    """A call that onnxfuse wrote, whose function was taken out, is lowered afresh."""
    is_ours = node.op_identifier() not in build.workspace.model.functions
    return parts_of(node, build) if is_ours or build.target.misfit(node, build.facts) else None


@rule(
    DECOMPOSE, set(_EXPANDABLE) - private.roots - namesake.roots - own_call.roots, role="lowering"
)
def unwanted(node: ir.Node, build: Builder) -> Replacement:
    """A fused op that the runtimes lack, or have a better form for, is taken apart."""
    op, target, facts = kind(node), build.target, build.facts
    if op == "SimplifiedLayerNormalization":
        goes = target.runs("RMSNormalization", facts.dtype(node.outputs[0]))
    elif op == "LayerNormalization":
        # onnxruntime runs it below opset 17, but no checker or other runtime accepts that.
        goes = schema_at(op, facts.opset) is None
    elif op == "GroupNormalization":
        goes = target.ceiling < GROUP_NORM_SINCE or target.is_tuned_for_cpu
        if facts.opset < GROUP_NORM_SINCE:
            return None
    else:
        goes = (op in _SLOW and target.is_tuned_for_cpu) or target.hands_off(node)
    return parts_of(node, build) if goes or target.misfit(node, facts) else None


# What is done to the input's own fused ops, before any other rule runs.
OPENING = (own_call, unwanted)
