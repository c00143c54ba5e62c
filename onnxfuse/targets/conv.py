"""Lowers a convolution with its activation."""

from __future__ import annotations

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.runtimes.features import Feature


@rule("lower-conv", "private.ActivatedConv", role="lowering")
def lower(node: ir.Node, build: Builder) -> Replacement:
    settings = {name: found.value for name, found in node.attributes.items()}
    if settings["activation"] != "HardSwish" or build.target.allows(Feature.CONV_HARD_SWISH):
        return build.op("ms.FusedConv", *node.inputs, **settings)
    build.workspace.journal.only_wrapped(node)
    if not build.target.functions:
        return None
    del settings["activation"], settings["activation_params"]
    return build.op("onnxfuse.ConvHardSwish", *node.inputs, **settings)
