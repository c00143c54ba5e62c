"""Attends within each row's own tokens, where padding removal reads only those of the result."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.driver import attempt
from onnxfuse.engine.rule import Replacement, Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.graph import links
from onnxfuse.graph.bounds import bounds
from onnxfuse.graph.dims import Shape, padded, product
from onnxfuse.graph.facts import Facts, fixed
from onnxfuse.graph.movement import LAYOUT, RESHAPES
from onnxfuse.graph.nodes import attribute, kind, made_by, operand, operands
from onnxfuse.graph.views import compose, view_of
from onnxfuse.ops import DeclinedError, unhandled_part
from onnxfuse.ops.attention import standard_attention
from onnxfuse.ops.heads import merged, repeat_heads
from onnxfuse.ops.positions import is_plain_attention
from onnxfuse.rules.attention.scores import HIDING
from onnxfuse.rules.skip.padding import HIDES_BELOW
from onnxfuse.rules.skip.row_plan import Layout, plan_rows
from onnxfuse.rules.skip.score_bound import before_heads
from onnxfuse.rules.skip.stretch import unstretched
from onnxfuse.targets import opset
from onnxfuse.targets.attention import MULTI_HEAD
from onnxfuse.targets.attention_operands import HEADS_FIRST
from onnxfuse.targets.attention_rows import FLOAT, Rows, Tokens, attend

NAME = "row-attention"
SUMMARY = "Attention over packed tokens runs on each row's real tokens alone, in a Loop."
OFFER = "--runtime onnxruntime lets attention skip padded tokens too, in a Loop for the CPU only."

# If and Loop pass a sequence on from 13, and Identity from 14.
_FIRST_OPSET = 14


@dataclass(frozen=True)
class _Packed:
    """The way from an attention to the Gather that packs its result."""

    steps: list[ir.Node]
    gather: ir.Node


def _packing_of(attention: ir.Node, facts: Facts) -> _Packed | None:
    if not is_plain_attention(attention) or operand(attention, 3) is None:
        return None
    value, steps = attention.outputs[0], list[ir.Node]()
    shape, *inputs = (facts.shape(each) or () for each in (value, *attention.inputs[:3]))
    if any(len(each) != 4 or not fixed(each[1::2]) for each in (shape, *inputs)):
        return None
    if facts.dtype(value) != FLOAT or inputs[2][2] != shape[2]:
        return None
    while (node := links.only_reader(value)) and node.graph is attention.graph:
        if unhandled_part(node) or not _keeps_tokens(node, value, steps, facts):
            break
        steps.append(node)
        value = node.outputs[0]
    if node is None or kind(node) != "Gather" or node.graph is not attention.graph:
        return None
    tokens, moves = product(shape[::2]), [each for each in steps if kind(each) in LAYOUT]
    is_flat = node.inputs[0] is value and facts.shape(value) == (tokens, product(shape[1::2]))
    if not (is_flat and moves) or compose(moves, facts) != view_of(shape, ((shape, HEADS_FIRST),)):
        return None
    listed = made_by(node.inputs[1], *RESHAPES) if facts.rank(node.inputs[1]) == 1 else None
    found = listed and made_by(listed.inputs[0], "NonZero")
    # The positions of a vector come in order, so each row's are together.
    is_in_order = found and facts.rank(found.inputs[0]) == 1
    return _Packed(steps, node) if is_in_order and attribute(node, "axis", 0) % 2 == 0 else None


def _keeps_tokens(node: ir.Node, value: ir.Value, before: list[ir.Node], facts: Facts) -> bool:
    """Whether packing can come first. A Mul clears the rows that are hidden whole."""
    if kind(node) != "Mul":
        return kind(node) in (*LAYOUT, "Cast") and node.inputs[0] is value
    factors = [facts.shape(each) for each in operands(node) if each is not value]
    if before or len(factors) != 1 or facts.shape(node.outputs[0]) != facts.shape(value):
        return False
    return factors[0] is not None and padded(factors[0], 4)[1::2] == (1, 1)


def _tokens_of(x: ir.Value, heads: int, grid: Shape, build: Builder) -> Tokens:
    facts, own_heads = build.facts, build.shape(x)[1]
    assert isinstance(own_heads, int)
    spread = made_by(before_heads(x, facts), "Gather") if own_heads == heads else None
    if spread and [*map(facts.rank, spread.inputs)] == [2, 2] and not attribute(spread, "axis", 0):
        table, index = operands(spread)
        return Tokens(build.cast(table, FLOAT), build.expand(index, grid, x))
    whole = merged(repeat_heads(build, x, heads // own_heads), build)
    own = build.shape(whole)[:2]
    index = build.reshape(build.arange(0, product(own), whole), own, whole)
    table, spanned = build.op("Flatten", whole, axis=2), build.expand(index, grid, whole)
    return Tokens(table, spanned, whole if spanned is index else None)


def _opened(attention: ir.Node, build: Builder) -> tuple[ir.Node, list[ir.Node]]:
    """The private op, and the Mul behind it by which the standard one clears hidden rows."""
    if kind(attention) != "Attention":
        return attention, []
    results = standard_attention(attention, build)
    clearing = made_by(results if isinstance(results, ir.Value) else results[0], "Mul")
    inner = clearing and made_by(clearing.inputs[0], "private.Attention")
    if not (clearing and inner):
        raise DeclinedError("its Softmax is in a wider type")
    return inner, [clearing]


def _packed_factor(mul: ir.Node, attended: ir.Value, layout: Layout, build: Builder) -> ir.Value:
    (factor,) = (each for each in operands(mul) if each is not attended)
    factor = build.squeeze(build.with_rank(unstretched(factor, -2, build), 4), 1)
    factor = build.expand(factor, (*layout.tokens, 1), *layout.indices)
    return build.op("Gather", build.op("Flatten", factor, axis=2), layout.kept, axis=0)


def _rewrite(
    packed: _Packed, plans: dict[Layout, Rows], root: ir.Node, build: Builder
) -> Replacement:
    build.target.choose(FLOAT, MULTI_HEAD)
    build.can_use_opset(_FIRST_OPSET, "a Loop over rows")
    build.claim(root, *packed.steps)
    attention, clearing = _opened(root, build)
    *inputs, mask = operands(attention)
    mask, hiding = unstretched(mask, -2, build), root.meta.get(HIDES_BELOW, HIDING)
    if padded(build.shape(unstretched(mask, -1, build)), 1)[-1] == 1:
        raise DeclinedError("its mask is the same for every key")
    if bounds(mask, build.facts)[0] > hiding:
        raise DeclinedError("its mask is not shown to outweigh every score")

    batch, heads, length, size = build.shape(root.outputs[0])
    assert isinstance(heads, int) and isinstance(size, int)
    qkv = [_tokens_of(x, heads, (batch, length), build) for x in inputs]
    indices, kept = tuple(each.index for each in qkv), operands(packed.gather)[1]
    mask = build.with_rank(mask, 4)
    layout = Layout(mask, hiding, kept, indices, (batch, length), heads, heads * size)
    rows = plans.get(layout)
    if rows is None or not build.workspace.is_alive(rows.is_by_row.producer() or root):
        rows = plans[layout] = plan_rows(layout, build)

    result = attend(qkv, rows, heads, attribute(attention, "scale"), build)
    for step in (*clearing, *packed.steps):
        if kind(step) == "Cast":
            result = build.copy(step, [result]).outputs[0]
        elif kind(step) == "Mul":
            attended = (attention if step in clearing else root).outputs[0]
            result = build.op("Mul", result, _packed_factor(step, attended, layout, build))
    return {packed.gather.outputs[0]: result}


def could_attend_by_row(workspace: Workspace) -> bool:
    is_allowed = NAME not in workspace.disabled and workspace.target.ceiling >= _FIRST_OPSET
    return is_allowed and any(_packing_of(node, workspace.facts) for node in workspace.graph)


def attend_by_row(workspace: Workspace) -> bool:
    if workspace.facts.opset < _FIRST_OPSET and could_attend_by_row(workspace):
        opset.raise_to(workspace, _FIRST_OPSET, "a Loop over rows")
    plans, changed = dict[Layout, Rows](), False
    for node in list(workspace.graph):
        if packed := _packing_of(node, workspace.facts):
            rule = Rule(NAME, SUMMARY, frozenset(), partial(_rewrite, packed, plans), "skipping")
            changed |= attempt(rule, node, workspace) is not None
    if changed:
        workspace.tidy(reorder=True)
        workspace.journal.notes.append(
            f"Attention runs row by row in a Loop, which suits only the CPU (--disable {NAME})."
        )
    return changed
