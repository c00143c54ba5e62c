"""The conditions that every rewrite must meet, whatever its rule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.graph import links
from onnxfuse.graph.facts import Facts
from onnxfuse.graph.nodes import PRIVATE, kind, label, made_by, operands
from onnxfuse.ops import DEQUANTIZE, OPS, QUANTIZE, DeclinedError, unhandled_part

# onnxruntime joins these with the DequantizeLinear before them, whatever follows.
_QUANTIZED_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose"})
# The key under which a private node keeps what was known of its inputs when it was made.
OPERAND_FACTS = "operand_facts"


def release_interior(build: Builder, replaced: dict[ir.Value, ir.Value]) -> None:
    """Decline if anything outside needs a claimed value. Readers of its shape are served anew."""
    fresh = set(build.nodes)
    interior = [v for node in build.claimed for v in node.outputs if v not in replaced]
    for value in interior:
        if value.is_graph_output():
            raise DeclinedError(f"'{value.name}' is a graph output")
        for reader in list(links.readers(value)):
            if reader in build.claimed or reader in fresh or reader.outputs[0] in replaced:
                continue
            dims = build.facts.dims(reader.outputs[0]) if kind(reader) == "Shape" else None
            if dims is None or reader.graph is not build.graph:
                raise DeclinedError(_another_consumer(value, reader))
            near = [
                v for n in build.claimed for v in operands(n) if v.producer() not in build.claimed
            ]
            replaced[reader.outputs[0]] = build.dims(dims, *near)


def _another_consumer(value: ir.Value, reader: ir.Node) -> str:
    reason = f"'{value.name}' has another consumer, {reader.op_type} '{label(reader)}'"
    if "Grad" in reader.op_type or "training" in reader.domain:
        return f"{reason}: a gradient op, which needs the pre-activation"
    return reason


def know_every_part(nodes: Iterable[ir.Node], opset: int) -> None:
    for node in nodes:
        if part := unhandled_part(node, opset):
            raise DeclinedError(f"{node.op_type} '{label(node)}' is not understood: {part}")


def keep_expandable(build: Builder) -> None:
    """Decline unless each new private op can go back to its parts, which is its last lowering."""
    for node in build.nodes:
        op = OPS.get(kind(node)) if node.domain == PRIVATE else None
        if op is None or op.expansion is None:
            continue
        trial = Builder(build.workspace, build.graph)
        try:
            op.expansion(node, trial)
            keep_expandable(trial)
        finally:
            trial.abandon()
        node.meta[OPERAND_FACTS] = [build.facts[value] for value in node.inputs]


def keep_quantized_groups(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        if in_quantized_group(node):
            raise DeclinedError(
                f"{node.op_type} '{label(node)}' is in a quantized group that onnxruntime fuses"
            )


def in_quantized_group(node: ir.Node) -> bool:
    if not any(made_by(value, *DEQUANTIZE) for value in node.inputs):
        return False
    readers = (reader for value in node.outputs for reader in links.readers(value))
    return kind(node) in _QUANTIZED_PRODUCTS or any(kind(reader) in QUANTIZE for reader in readers)


def keep_types(replaced: Mapping[ir.Value, ir.Value], facts: Facts) -> None:
    for old, new in replaced.items():
        before, after = facts[old], facts[new]
        if before.dtype and after.dtype and before.dtype != after.dtype:
            raise DeclinedError(f"the type of '{old.name}' would change")
        if before.shape is None or after.shape is None:
            continue
        if len(before.shape) != len(after.shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(before.shape, after.shape, strict=True)
        ):
            raise DeclinedError(f"an operand broadcasts '{old.name}' to a larger shape")


def keep_group_norms(replaced: Iterable[ir.Value]) -> None:
    """The Reshapes around an InstanceNormalization stay with the last one's target."""
    for value in replaced:
        for node in filter(None, (value.producer(), *links.readers(value))):
            closes = kind(node) == "Reshape" and made_by(node.inputs[0], "InstanceNormalization")
            if closes or (kind(node) == "InstanceNormalization" and made_by(value, "Reshape")):
                raise DeclinedError(f"'{value.name}' is in a GroupNorm that the runtime fuses")
