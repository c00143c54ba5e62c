"""Takes apart the fused kernels that exist for float32 only."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.target import CPU, Target
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.nodes import kind, walk
from onnxfuse.targets import primitives
from onnxfuse.targets.decompose import simple

_FLOAT32_ONLY = ("ms.FusedConv", "ms.FusedGemm")


def unfuse_float32_kernels(model: ir.Model) -> None:
    """In place. onnxruntime fuses again at load those that stay float32."""
    if any(kind(node) in _FLOAT32_ONLY for node in walk(model.graph)):
        workspace = Workspace(model, Target("onnx", CPU, model.opset_imports[""]))
        driver.run(workspace, [simple.product, primitives.expand])
