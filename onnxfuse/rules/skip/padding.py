"""Runs position-wise work on the real tokens alone.

Which tokens count is worked out at run time, from the very masks that the graph uses. A token is
kept if any query can attend to it, or if the head reads it. So no layout of padding is assumed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.driver import attempt
from onnxfuse.engine.guards import in_quantized_group
from onnxfuse.engine.rule import Replacement, Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph import links
from onnxfuse.graph.dims import Shape, padded
from onnxfuse.graph.nodes import attribute, kind, operands
from onnxfuse.ops import ELEMENTWISE, NORMS, WEIGHT_PRODUCTS
from onnxfuse.parity.baseline import Padding
from onnxfuse.rules.skip import witness
from onnxfuse.rules.skip.masks import PaddingMask, masking_inputs, padding_mask
from onnxfuse.rules.skip.reads import TOKENS, Read, Reads, find_reads, weight_work
from onnxfuse.rules.skip.token_axis import key_origins, token_inputs, token_outputs
from onnxfuse.rules.skip.tokens import TokenReaders

NAME = "padding"
SUMMARY = "Position-wise work runs on the real tokens alone, where no output can change."
# The key under which an attention keeps how far down its mask is shown to hide a key.
HIDES_BELOW = "hides_below"

_PACKABLE = ELEMENTWISE | NORMS | {"MatMul", "ms.MatMulNBits", "Split"}
# Below this share of the weights, packing and spreading cost about what they save.
_MIN_SHARE = 1 / 3
_ONE_SCALE = ("DynamicQuantizeLinear", "ms.DynamicQuantizeMatMul")
_BY_TOKEN = Read((0, 1), TOKENS)


@dataclass
class _PackedRegion:
    mask: PaddingMask
    readers: TokenReaders
    reads: Reads
    zeroed: list[ir.Value]
    packed: dict[ir.Node, None] = field(default_factory=dict)


def _is_packable(node: ir.Node, region: _PackedRegion, workspace: Workspace) -> bool:
    facts, op = workspace.facts, kind(node)
    shape = facts.shape(node.outputs[0]) or ()
    if (
        op not in _PACKABLE
        or len(shape) != 3
        or shape[:2] != region.mask.tokens
        or in_quantized_group(node)
    ):
        return False
    return op != "MatMul" or facts.rank(node.inputs[1]) == 2


def _packed_region(
    mask: PaddingMask, zeroed: list[ir.Value], workspace: Workspace, *, skip: bool
) -> _PackedRegion | None:
    graph, facts = workspace.graph, workspace.facts
    readers = TokenReaders(mask, facts, trusting=skip)
    region = _PackedRegion(
        mask,
        readers,
        find_reads(graph, facts, readers.seeds, dict.fromkeys(zeroed, _BY_TOKEN)),
        zeroed,
    )
    for node, read in region.reads.nodes.items():
        if (
            read == _BY_TOKEN
            and node not in readers.nodes
            and _is_packable(node, region, workspace)
        ):
            # Elementwise work gains only on tokens that are packed already.
            follows = any(value.producer() in region.packed for value in operands(node))
            if follows or kind(node) in WEIGHT_PRODUCTS or kind(node) in NORMS:
                region.packed[node] = None
    work = weight_work(region.packed)
    return region if work and work >= _MIN_SHARE * weight_work(graph) else None


class _Packing:
    """Moves values between [batch, length, ...] and [kept tokens, ...]."""

    def __init__(self, keep: ir.Value, tokens: Shape, build: Builder) -> None:
        self.build, self.tokens = build, tokens
        flat = build.reshape(keep, (tokens[0] * tokens[1],))
        self.kept = build.squeeze(build.op("NonZero", flat), 0)
        # A dropped token takes the nearest kept one before it: any finite value will do there.
        counts = build.op("CumSum", build.cast(flat, ir.DataType.INT64), build.const(0))
        self.nearest = build.reshape(build.op("Sub", counts, build.const(1)), tokens)

    def pack(self, x: ir.Value) -> ir.Value:
        build = self.build
        shape = padded(build.shape(x), 3)
        if shape[:2] == (1, 1):
            return build.reshape(x, build.shape(x)[-1:])
        full = build.expand(x, (*self.tokens, 1))
        return build.op("Gather", build.op("Flatten", full, axis=2), self.kept, axis=0)

    def spread(self, x: ir.Value) -> ir.Value:
        return self.build.op("Gather", x, self.nearest, axis=0)


def _rewrite(region: _PackedRegion, _root: ir.Node, build: Builder) -> Replacement:
    kept = region.readers.kept(build, real_too=bool(region.zeroed))
    packing = _Packing(kept, region.mask.tokens, build)
    packed: dict[ir.Value, ir.Value] = {}
    for node in region.packed:
        varying = 1 if kind(node) in (*WEIGHT_PRODUCTS, "Split") else len(node.inputs)
        inputs = [
            value and (packed.get(value) or (packing.pack(value) if index < varying else value))
            for index, value in enumerate(node.inputs)
        ]
        axis = attribute(node, "axis")
        copy = build.copy(node, inputs, **({} if axis is None else {"axis": -1}))
        packed |= zip(node.outputs, copy.outputs, strict=True)

    replaced = {
        value: packing.spread(rows)
        for value, rows in packed.items()
        if value.is_graph_output()
        or any(r.graph and r not in region.packed for r in value.consumers())
    }
    for value in region.zeroed:
        real = build.unsqueeze(region.mask.is_real(build), 2)
        # The Identity keeps this Where apart from an equal one that the model has already.
        whole = build.op("Identity", replaced.get(value, value))
        replaced[value] = build.op("Where", real, whole, build.like(0, value))
    _observe(region, kept, replaced, build)
    return replaced


def _observe(
    region: _PackedRegion, kept: ir.Value, replaced: dict[ir.Value, ir.Value], build: Builder
) -> None:
    mask, nodes = region.mask, witness.first_layers(region.packed)
    build.rely_on(*nodes, *region.readers.nodes)
    build.samples[mask.input] = (mask.pad, mask.real)
    build.observed = witness.unmoved_readers(region.readers, kept, build)
    for old in (value for node in nodes for value in node.outputs if value in replaced):
        if old in region.zeroed:
            new = build.cast(replaced[old], ir.DataType.FLOAT)
            build.observed[witness.at(mask.is_real(build), old, build)] = new
        else:
            build.observed[witness.at(kept, old, build)] = witness.at(kept, replaced[old], build)


def _find_mask(workspace: Workspace, *, skip: bool) -> tuple[PaddingMask, list[ir.Node]] | None:
    """The first input that is shown to mark padding, and the attentions that it masks."""
    graph, facts = workspace.graph, workspace.facts
    candidates = masking_inputs(graph, facts)
    for (source, tokens), attentions in candidates.items():
        mask = padding_mask(source, tokens, attentions, facts)
        # An input that is added to the scores may be any bias, unless the user speaks of padding.
        if mask and (skip or (facts.rank(source) == 2 and not mask.additive)):
            return mask, attentions
    for (source, tokens), attentions in candidates.items() if skip else ():
        if token_outputs(graph, source, tokens, key_origins(attentions, facts), facts):
            raise InputError(
                f"--skip-padding cannot tell which tokens are real: '{source.name}' goes into the "
                "attention mask, but none of its values is shown to hide the token at its position"
            )
    return None


def _say_why_not(
    mask: PaddingMask, attention: ir.Node, outputs: list[ir.Value], workspace: Workspace
) -> None:
    journal = workspace.journal
    if _packed_region(mask, outputs, workspace, skip=True):
        zeros = ", and return zeros for them" if outputs else ""
        journal.suggestions.append(f"--skip-padding would skip the work on padded tokens{zeros}.")
        if not outputs:
            journal.decline(NAME, attention, "its mask is not shown to outweigh every score")
    elif not outputs and any(kind(node) in _ONE_SCALE for node in workspace.graph):
        cause = (
            "padded tokens help to set the one scale of a quantized input, so they change results"
        )
        journal.decline(NAME, attention, cause)


def remove_padding(workspace: Workspace, *, skip: bool) -> Padding | None:
    """Apply the rewrite. If it zeroes outputs, returns what the original must confirm."""
    journal, graph, facts = workspace.journal, workspace.graph, workspace.facts
    region, found = None, _find_mask(workspace, skip=skip and NAME not in workspace.disabled)
    if found:
        mask, keys = found[0], key_origins(found[1], facts)
        outputs = token_outputs(graph, mask.input, mask.tokens, keys, facts)
        region = _packed_region(mask, outputs if skip else [], workspace, skip=skip)
        if not (region or skip):
            _say_why_not(mask, found[1][0], outputs, workspace)
    if region is None:
        if skip:
            journal.notes.append("--skip-padding changed nothing: no padded work could be removed.")
        return None
    rule = Rule(NAME, SUMMARY, frozenset(), partial(_rewrite, region), "skipping")
    if attempt(rule, next(iter(region.packed)), workspace) is None:
        return None
    for attention in region.readers.attentions:
        attention.meta[HIDES_BELOW] = mask.hiding
    for value in region.zeroed:
        # Only the caller gets the zeros. A pooler may read a padded position of the same value.
        zeroing = value.producer()
        assert zeroing is not None
        links.redirect(value, operands(zeroing)[1])
    workspace.tidy(reorder=True)
    journal.notes.append(
        "Padded tokens are skipped, so inner shapes depend on the data (--disable padding)."
    )
    if not region.zeroed:
        return None
    fed = token_inputs(graph, mask.tokens, keys, facts)
    zeroed, tokens = (tuple(str(v.name) for v in each) for each in (region.zeroed, fed))
    padding = Padding(str(mask.input.name), mask.pad, mask.real, mask.additive, tokens, zeroed)
    journal.notes.append(
        f"Padded positions of {', '.join(zeroed)} come back as zeros; {padding} marks them."
    )
    return padding
