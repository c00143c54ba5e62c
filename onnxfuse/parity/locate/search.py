"""Finds the first place where a candidate departs from the original.

Values are paired by their contents, so names may differ and whole regions may be fused. From the
wrong output, the search walks back through the values that have no equal in the other model. The
fault is at the earliest of them that does have a counterpart.
"""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.original import Original
from onnxfuse.graph.dataflow import node_label, sources_of, values_read
from onnxfuse.parity.finding import Finding
from onnxfuse.parity.locate.matching import Matcher, distance
from onnxfuse.parity.locate.trace import Sketch, Trace, cut_before, inline_taken_branches, trace
from onnxfuse.report.parity import Divergence
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Feed
from onnxfuse.signature.precision import RELATIVE

DEEPEST_BRANCH = 4
RECOGNISABLE = 0.5  # the relative distance up to which a value is taken for a damaged copy
_PARTIAL_READERS = ("Reduce", "Gather", "Slice", "Split", "Softmax", "Random", "Constant")
Pair = tuple[ir.Value, ir.Value]


def locate_mismatch(
    original: Original, candidate: ir.Model, mismatch: Finding, runner: Runner
) -> Divergence | None:
    models = original.load_seeded(original.path), candidate
    feed = mismatch.case.feed
    narrowest = original.outputs[mismatch.name].precision.narrowest
    tolerance = max(RELATIVE[narrowest], mismatch.noise_share / 4)
    # The verdict is in, so a guess at the padding will do.
    masks = original.signature.real_tokens(feed, or_guessed=True)
    found, real = None, next((each for _, each in masks if not each.all()), None)
    for _ in range(DEEPEST_BRANCH + 1):
        old, new = (trace(model, feed, runner) for model in models)
        if not (old and new):
            break
        pair = _first_departure(old, new, mismatch.name, Matcher(tolerance, real))
        if not (pair := pair or _first_other_shape(old, new)):
            break
        found = _describe(pair, old, new)
        if not any(_node(value).op_type == "If" for value in pair):
            break
        opened = inline_taken_branches(models[0], old, feed)
        if not (inline_taken_branches(models[1], new, feed) or opened):
            break
    return found


def locate_breakdown(
    original: Original, candidate: Path, node_name: str, feed: Feed, runner: Runner
) -> Divergence | None:
    """A node that raises an error is often the victim of a wrong shape further up."""
    model = original.load_seeded(candidate)
    if not cut_before(model, node_name):
        return None
    new = trace(model, feed, runner)
    old = new and trace(original.load_seeded(original.path), feed, runner)
    if old and new and (pair := _first_other_shape(old, new)):
        return _describe(pair, old, new)
    return None


def _first_departure(old: Trace, new: Trace, output: str, matcher: Matcher) -> Pair | None:
    # Padded positions come last: a rewrite that skips them is right to differ there.
    for real_only in (True, False) if matcher.has_padding else (False,):
        matches = matcher.match(old, new, real_only=real_only)
        for strict in (True, False):
            old_suspects = _suspects(old, matches.old_equal, output, strict)
            new_suspects = _suspects(new, matches.new_equal, output, strict)
            if pair := _earliest_pair(
                {value: old.sketches[value] for value in old_suspects},
                {value: new.sketches[value] for value in new_suspects},
                matches.namesakes,
            ):
                return pair
    return None


def _suspects(run: Trace, equal: set[ir.Value], output: str, strict: bool) -> list[ir.Value]:
    """The values without an equal that the wrong output is made from, in the order of the nodes.

    `strict` also clears those that a right value is made from, such as a mask in another form.
    """
    found = sources_of([value for value in run.graph.outputs if value.name == output], equal)
    if strict:
        witnesses = [value for value in equal if _vouches_for_inputs(value, run)]
        found -= sources_of(
            (read for each in witnesses for read in values_read(_node(each))), equal
        )
    return [value for value in run.sketches if value in found]


def _vouches_for_inputs(value: ir.Value, run: Trace) -> bool:
    """A mean, a slice, a comparison or a product with zero can be right on a wrong input."""
    sketch = run.sketches[value]
    has_rows = sketch.kind == "f" and sketch.shape[-1:] > (1,) and bool(sketch.rows.any())
    return has_rows and not _node(value).op_type.startswith(_PARTIAL_READERS)


def _earliest_pair(
    old: dict[ir.Value, Sketch], new: dict[ir.Value, Sketch], namesakes: dict[ir.Value, ir.Value]
) -> Pair | None:
    """The candidate's first suspect that has a counterpart among the original's."""
    nameless = 2 * sum(value in namesakes for value in new) < len(new)
    for suspect, sketch in new.items():
        namesake = namesakes.get(suspect)
        if namesake in old and distance(old[namesake], sketch) < math.inf:
            return namesake, suspect
        distances = {
            value: far
            for value, other in old.items()
            if (other.kind, other.rows.shape) == (sketch.kind, sketch.rows.shape)
            and (far := distance(other, sketch)) < math.inf
        }
        if distances and min(distances.values()) <= RECOGNISABLE:
            return min(distances, key=distances.__getitem__), suspect
        if distances and nameless and sketch.kind == "f":
            # Beyond recognition, and no name to go by: the same shape has to do.
            op_type = _node(suspect).op_type
            return min(distances, key=lambda value: _node(value).op_type != op_type), suspect
    return None


def _first_other_shape(old: Trace, new: Trace) -> Pair | None:
    """Of the same rank, since another rank is more likely another layout than a fault."""
    namesakes = {value.name: value for value in new.sketches}
    for value, sketch in old.sketches.items():
        if (other := namesakes.get(value.name)) is not None:
            shape = new.sketches[other].shape
            if shape != sketch.shape and len(shape) == len(sketch.shape):
                return value, other
    return None


def _describe(pair: Pair, old: Trace, new: Trace) -> Divergence:
    want, got = old.sketches[pair[0]], new.sketches[pair[1]]
    far = distance(want, got)
    if want.shape != got.shape and not 0 < far < math.inf:
        detail = f"has shape {list(got.shape)}, expected {list(want.shape)}"
    else:
        detail = f"differs by about {100 * far:.2g}%" if far < 0.9 else "differs entirely"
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
