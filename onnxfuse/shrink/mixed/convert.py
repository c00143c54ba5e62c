"""Turns the chosen nodes to float16, and casts where types meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable

import numpy as np
import onnx_ir as ir

from onnxfuse.graph import links
from onnxfuse.graph.facts import tensor_of
from onnxfuse.graph.nodes import kind, walk
from onnxfuse.shrink.editing import Cursor, Editor, dims_of, lazy
from onnxfuse.shrink.mixed.cut import NARROW, WIDE, wide_side
from onnxfuse.shrink.mixed.policy import MASK_OPERANDS, Policy, Role

# Half of float16's lowest number, so that adding a score cannot overflow to −inf.
MASK_FLOOR = -32768.0

Slot = tuple[ir.Node, int]


def narrow_nodes(policy: Policy, kept_wide: Container[ir.Node]) -> list[ir.Node]:
    """The nodes that compute in float16."""

    def member(node: ir.Node | None) -> Hashable:
        role = Role.WIDE if node is None or node in kept_wide else policy.roles[node]
        return {Role.WIDE: WIDE, Role.NARROW: NARROW}.get(role, node)

    nets: dict[ir.Value, dict[Hashable, None]] = defaultdict(dict)
    for node in policy.roles:
        for value in (*(value for _, value in policy.operands(node)), *policy.results(node)):
            if tensor_of(value) is None:  # a constant is stored in the type that it is read in
                touching = [
                    member(node),
                    member(value.producer()),
                    *[WIDE] * value.is_graph_output(),
                ]
                nets[value].update(dict.fromkeys(touching))
    wide = wide_side(nets.values())
    return [node for node in policy.roles if member(node) not in wide]


def convert(model: ir.Model, policy: Policy, narrow: list[ir.Node]) -> ir.Model:
    editor = Editor(model.clone())
    copies = dict(zip(walk(model.graph), walk(editor.graph), strict=True))
    slots = {(copies[node], index): None for node in narrow for index, _ in policy.operands(node)}
    made = {
        copies[node].outputs[v.index() or 0]: None for node in narrow for v in policy.results(node)
    }
    for value in made:
        _widen_for_other_readers(value, slots, editor)
    wanted: dict[tuple[ir.Value, bool], list[Slot]] = defaultdict(list)
    for node, index in slots:
        operand = node.inputs[index]
        if operand is not None and operand not in made:
            wanted[operand, index == MASK_OPERANDS.get(kind(node))].append((node, index))
    for (value, is_mask), readers in wanted.items():
        half = _narrowed(
            value, editor, is_mask=is_mask, shared=len(readers) < links.use_count(value)
        )
        for node, index in readers:
            links.set_input(node, index, half)
    editor.drop_unused_weights()
    return editor.model


def clamped(mask: ir.Value, at: Cursor) -> ir.Value:
    return at.op("Max", mask, at.editor.constant(np.float32(MASK_FLOOR), "mask_floor"))


def _narrowed(value: ir.Value, editor: Editor, *, is_mask: bool, shared: bool) -> ir.Value:
    tensor = tensor_of(value)
    # A weight that a wide node reads too is stored once, and cast at load.
    if tensor is not None and (not shared or tensor.size == 1):
        floor = np.float32(MASK_FLOOR if is_mask else -np.inf)
        stored = lazy(
            lambda: np.maximum(tensor.numpy(), floor), ir.DataType.FLOAT16, dims_of(tensor)
        )
        return editor.constant(stored, f"{value.name}_fp16")
    at = editor.after(value)
    return at.cast(clamped(value, at) if is_mask else value, ir.DataType.FLOAT16)


def _widen_for_other_readers(value: ir.Value, slots: Container[Slot], editor: Editor) -> None:
    others = [
        (node, index)
        for node, index in value.uses()
        if (node, index) not in slots and kind(node) not in ("Shape", "Size")
    ]
    if others or value.is_graph_output():
        wide = editor.after(value).cast(value, ir.DataType.FLOAT)
        for node, index in others:
            links.set_input(node, index, wide)
        if value.is_graph_output():
            _take_place_in_interface(value, wide)
    value.type = value.shape = None


def _take_place_in_interface(old: ir.Value, new: ir.Value) -> None:
    assert isinstance(old.graph, ir.Graph)
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    outputs = old.graph.outputs
    for index in [index for index, value in enumerate(outputs) if value is old]:
        outputs[index] = new
