"""Finds the first place where a candidate departs from the original.

Values are paired by their contents, so names may differ and whole regions may be fused. From the
wrong output, the search walks back through the values that have no equal in the other model. The
fault is at the earliest of them that does have a counterpart.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.report.parity import Divergence
from onnxfuse.verify.graphs import SHAPE_READERS, node_label, values_read
from onnxfuse.verify.judge import Finding
from onnxfuse.verify.matching import Matcher, distance
from onnxfuse.verify.original import Original
from onnxfuse.verify.runner import Runner
from onnxfuse.verify.tolerance import RELATIVE
from onnxfuse.verify.trace import Trace, inline_taken_branches, trace

DEEPEST_BRANCH = 4
RECOGNISABLE = 0.5  # the relative distance up to which a value is taken for a damaged copy
Pair = tuple[ir.Value, ir.Value]


def locate_divergence(
    original: Original, candidate: Path, mismatch: Finding, runner: Runner
) -> Divergence | None:
    models = original.load_seeded(original.path), original.load_seeded(candidate)
    feed = mismatch.case.feed
    tolerance = max(RELATIVE[original.narrowest_float] / 2, mismatch.noise_share / 4)
    found = None
    for _ in range(DEEPEST_BRANCH + 1):
        old, new = (trace(model, feed, runner) for model in models)
        if not (old and new and (pair := _first_departure(old, new, mismatch, tolerance))):
            break
        found = _describe(pair, old, new)
        if not any(_node(value).op_type == "If" for value in pair):
            break
        opened = [
            inline_taken_branches(m, run, feed) for m, run in zip(models, (old, new), strict=True)
        ]
        if not any(opened):
            break
    return found


def _first_departure(old: Trace, new: Trace, mismatch: Finding, tolerance: float) -> Pair | None:
    matcher = Matcher(tolerance, mismatch.case.feed)
    # Padded positions come last: a rewrite that skips them is right to differ there.
    for real_only in (True, False) if matcher.has_padding else (False,):
        old_equal, new_equal = matcher.match(old, new, real_only=real_only)
        for strict in (True, False):
            old_suspects = _suspects(old, old_equal, mismatch.name, strict)
            new_suspects = _suspects(new, new_equal, mismatch.name, strict)
            if pair := _earliest_pair(old, new, old_suspects, new_suspects):
                return pair
    return _first_other_shape(old, new)


def _suspects(run: Trace, equal: set[ir.Value], output: str, strict: bool) -> list[ir.Value]:
    """The values without an equal that the wrong output is made from, in the order of the nodes.

    `strict` also clears those that a right value is made from, such as a mask in another form.
    """
    found = _sources([value for value in run.graph.outputs if value.name == output], equal)
    if strict:
        witnesses = [value for value in equal if _vouches_for_inputs(value, run)]
        found -= _sources((read for each in witnesses for read in values_read(_node(each))), equal)
    return [value for value in run.sketches if value in found]


def _sources(values: Iterable[ir.Value], stop: set[ir.Value]) -> set[ir.Value]:
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value not in found and value not in stop:
            found.add(value)
            node = value.producer()
            if node is not None and node.op_type not in SHAPE_READERS:
                pending += values_read(node)
    return found


def _vouches_for_inputs(value: ir.Value, run: Trace) -> bool:
    """A mean, a slice or a comparison can be right although its input is wrong."""
    op_type = _node(value).op_type
    partial = op_type.startswith(("Reduce", "Gather", "Slice", "Split", "Random", "Constant"))
    return run.sketches[value].kind == "f" and not partial and op_type != "DynamicQuantizeLinear"


def _earliest_pair(
    old: Trace, new: Trace, old_suspects: list[ir.Value], new_suspects: list[ir.Value]
) -> Pair | None:
    names = {value.name for value in old.sketches}
    names_kept = 2 * sum(value.name in names for value in new.sketches) > len(new.sketches)
    for suspect in new_suspects:
        sketch = new.sketches[suspect]
        distances = {
            value: distance(old.sketches[value], sketch)
            for value in old_suspects
            if old.sketches[value].kind == sketch.kind
        }
        comparable = [value for value, far in distances.items() if far < math.inf]
        if namesake := next((value for value in comparable if value.name == suspect.name), None):
            return namesake, suspect
        if not comparable:
            continue
        nearest = min(comparable, key=distances.__getitem__)
        if distances[nearest] <= RECOGNISABLE:
            return nearest, suspect
        if not names_kept and sketch.kind == "f":
            # Beyond recognition, and no name to go by: the same op in the same shape will do.
            op_type = _node(suspect).op_type
            if twin := next((v for v in comparable if _node(v).op_type == op_type), None):
                return twin, suspect
    return None


def _first_other_shape(old: Trace, new: Trace) -> Pair | None:
    namesakes = {value.name: value for value in new.sketches}
    for value, sketch in old.sketches.items():
        other = namesakes.get(value.name)
        if other is not None and new.sketches[other].shape != sketch.shape:
            return value, other
    return None


def _describe(pair: Pair, old: Trace, new: Trace) -> Divergence:
    want, got = old.sketches[pair[0]], new.sketches[pair[1]]
    far = distance(want, got)
    if want.shape != got.shape and not 0 < far < math.inf:
        detail = f"has shape {list(got.shape)}, expected {list(want.shape)}"
    else:
        detail = f"differs by about {100 * far:.2g}%" if far < 1 else "differs entirely"
        if want.rows.shape == got.rows.shape and len(want.rows) > 1:
            gaps = np.abs(want.rows - got.rows).max(axis=1)
            detail += f", in {np.count_nonzero(gaps > gaps.max() / 100)} of {len(gaps)} rows"
    node = _node(pair[0])
    return Divergence(
        node_label(node), node.op_type, pair[0].name or "", node_label(_node(pair[1])), detail
    )


def _node(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None, "only the outputs of nodes are traced"
    return node
