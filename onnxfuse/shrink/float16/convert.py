"""Turns the chosen nodes to float16, and casts where types meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.rule import Replacement, rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph.cuts import cheapest_side
from onnxfuse.graph.facts import Fact, dims_of, lazy, tensor_of
from onnxfuse.graph.nodes import kind, operands
from onnxfuse.ops import MASK_INPUTS
from onnxfuse.shrink.float16.policy import Policy, Role
from onnxfuse.shrink.items import Copies

# Half of float16's lowest number, so that adding a score cannot overflow to −inf.
MASK_FLOOR = -32768.0


def narrow_nodes(policy: Policy, kept_wide: Container[ir.Node]) -> list[ir.Node]:
    """The nodes that compute in float16."""

    def member(node: ir.Node | None) -> Hashable:
        role = Role.WIDE if node is None or node in kept_wide else policy.roles[node]
        return role if role in (Role.WIDE, Role.NARROW) else node

    nets: dict[ir.Value, dict[Hashable, None]] = defaultdict(dict)
    for node in policy.roles:
        for value in (*(value for _, value in policy.operands(node)), *policy.results(node)):
            if tensor_of(value) is None:  # a constant is stored in the type that it is read in
                touching = [
                    member(node),
                    member(value.producer()),
                    *[Role.WIDE] * value.is_graph_output(),
                ]
                nets[value].update(dict.fromkeys(touching))
    # A value needs one Cast if the nodes that touch it differ in type. In a tie a node is narrow.
    wide = cheapest_side(((net, 1) for net in nets.values()), Role.WIDE, Role.NARROW)
    return [node for node in policy.roles if member(node) not in wide]


def convert(policy: Policy, narrow: list[ir.Node], workspace: Workspace, copies: Copies) -> None:
    """Each node gets Casts around it, and those between two narrow nodes are never built."""
    slots = {(copies[node], index) for node in narrow for index, _ in policy.operands(node)}
    # A weight that a wide node reads too is stored once, and cast at load.
    shared = {
        value
        for node, index in slots
        if (value := node.inputs[index]) is not None and not slots.issuperset(value.uses())
    }
    halves: dict[ir.Value, ir.Value] = {}
    weights: dict[tuple[ir.Value, bool], ir.Value] = {}

    def half(value: ir.Value, build: Builder, *, is_mask: bool) -> ir.Value:
        tensor = tensor_of(value)
        if value in halves:
            return halves[value]
        if tensor is None or (value in shared and tensor.size > 1):
            return build.cast(clamped(value, build) if is_mask else value, ir.DataType.FLOAT16)
        if (value, is_mask) not in weights:
            floor = np.float32(MASK_FLOOR if is_mask else -np.inf)
            stored = lazy(
                lambda: np.maximum(tensor.numpy(), floor), ir.DataType.FLOAT16, dims_of(tensor)
            )
            weights[value, is_mask] = build.stored(stored, f"{value.name}_fp16")
        return weights[value, is_mask]

    def in_half(node: ir.Node, build: Builder) -> Replacement:
        mask = MASK_INPUTS.get(kind(node))
        inputs = [
            half(value, build, is_mask=index == mask) if value and (node, index) in slots else value
            for index, value in enumerate(node.inputs)
        ]
        replaced = dict(zip(node.outputs, build.copy(node, inputs).outputs, strict=True))
        for old, new in replaced.items():
            if build.facts.dtype(old) == ir.DataType.FLOAT:
                build.facts[new] = Fact(ir.DataType.FLOAT16, build.facts.shape(old))
                halves[old], replaced[old] = new, build.cast(new, ir.DataType.FLOAT)
        return replaced

    def shape_of_half(node: ir.Node, build: Builder) -> Replacement:
        source = halves.get(operands(node)[0])
        return source and build.copy(node, [source]).outputs[0]

    for node in narrow:
        driver.edit(copies[node], in_half, workspace)
    driver.run(workspace, [rule("mixed-fp16", "Shape Size", role="lowering")(shape_of_half)])


def clamped(mask: ir.Value, build: Builder) -> ir.Value:
    return build.op("Max", mask, build.const(MASK_FLOOR, ir.DataType.FLOAT))
