"""Takes apart the fused ops that a model already has, so that they can be lowered anew."""

from __future__ import annotations

from onnxfuse.engine.rule import Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.schemas import schema_at
from onnxfuse.targets.decompose import attention, recent, simple


def rules_for(workspace: Workspace) -> list[Rule]:
    target = workspace.target
    rules = [simple.contract]
    if target.name == "onnx":
        rules += [simple.activation, simple.product, simple.embedding, *attention.RULES]
    if target.name == "onnx" or target.is_cpu_runtime:
        # On the CPU the Skip kernels are several times slower than their parts.
        rules.append(simple.skip_norm)
    if target.name == "onnx" or target.ceiling >= 23:
        rules.append(simple.simplified_norm)
    if schema_at("LayerNormalization", workspace.facts.opset) is None:
        rules.append(simple.early_norm)
    if target.ceiling < workspace.facts.opset:
        rules += recent.rules_above(target.ceiling)
    return rules
