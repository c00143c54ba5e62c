"""Removes the outputs of an If or a Loop that nothing reads, so that their work is dead too."""

from __future__ import annotations

from collections.abc import MutableSequence, Sequence

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.nodes import captured, kind, operands, subgraphs, walk
from onnxfuse.ops import unhandled_part


def remove_unread_results(workspace: Workspace, *, even_opaque: bool = False) -> bool:
    """`even_opaque` lets unknown ops go too, which may do more than compute their outputs."""
    changed = False
    while _sweep(workspace, even_opaque):
        workspace.tidy(reorder=False)
        changed = True
    return changed


def _sweep(workspace: Workspace, even_opaque: bool) -> bool:
    changed = False
    for node in reversed(dict.fromkeys(workspace.owners.values())):
        if kind(node) not in ("If", "Loop") or not workspace.is_alive(node) or unhandled_part(node):
            continue
        read = [index for index, value in enumerate(node.outputs) if links.is_used(value)]
        if len(read) in (0, len(node.outputs)):
            continue
        inner = dict.fromkeys(each for body in subgraphs(node) for each in walk(body))
        opaque = [] if even_opaque else [n for n in inner if not workspace.is_understood(n)]
        # Before opset 11, a Loop must carry a value.
        read += [0] if kind(node) == "Loop" and workspace.facts.opset < 11 else []
        kept = _with_carried(node, read, opaque) if kind(node) == "Loop" else read
        if len(kept) < len(node.outputs):
            producers = [each for value in operands(node) if (each := value.producer())]
            _keep(node, kept, workspace)
            workspace.remove_dead([*producers, *inner], even_opaque=inner if even_opaque else ())
            changed = True
    return changed


def _with_carried(loop: ir.Node, read: Sequence[int], opaque: Sequence[ir.Node]) -> list[int]:
    """A carried value stays if a later turn needs it for anything that stays."""
    (body,) = subgraphs(loop)
    carried = {value: index for index, value in enumerate(body.inputs[2:])}
    kept, seen = set(read), set[ir.Value]()
    pending = [body.outputs[0], *(body.outputs[1 + index] for index in read)]
    pending += (value for node in opaque for value in operands(node))
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in carried:
            kept.add(carried[value])
            pending.append(body.outputs[1 + carried[value]])
        elif (node := value.producer()) and node.graph is body:
            pending += [*operands(node), *captured(node)]
    return sorted(kept)


def _keep(node: ir.Node, kept: Sequence[int], workspace: Workspace) -> None:
    first, inputs = int(kind(node) == "Loop"), list(node.inputs)
    for body in subgraphs(node):
        _set(body.outputs, [*body.outputs[:first], *(body.outputs[first + i] for i in kept)])
        if first:
            slots = [0, 1, *(2 + index for index in kept if 2 + index < len(inputs))]
            inputs = [inputs[slot] for slot in slots if slot < len(inputs)]
            _set(body.inputs, [body.inputs[slot] for slot in slots])
    links.rewire(node, inputs, [node.outputs[index] for index in kept])
    workspace.sizes.clear()


def _set(values: MutableSequence[ir.Value], kept: Sequence[ir.Value]) -> None:
    values.clear()
    values.extend(kept)
