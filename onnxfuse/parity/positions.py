"""Finds which axis of a decoder's logits holds the positions, by changing one token."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case, Recipe
from onnxfuse.data.expected import with_inputs_of_expected
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError
from onnxfuse.files import stage_model
from onnxfuse.options import RunOptions
from onnxfuse.parity.variants.unrounded import unround
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.values import Array, is_float
from onnxfuse.signature.axis_names import names_a_batch, names_positions
from onnxfuse.signature.inputs import Input

_CHANGE = 1e-5  # of a usual score; less is rounding
_SIZES = (3, 4)  # of the batch and the length
_RECIPES = (Recipe(1, *_SIZES), Recipe(0, *_SIZES, past=2), Recipe(0, 1, 4), Recipe(1, 1, 4))


@dataclass(frozen=True)
class Moves:
    """Which scores change with the first token of the first row, and with the last of the last."""

    by_first: Array
    by_last: Array
    fed: tuple[int | str | None, ...]  # the declared shape of those tokens
    fed_sizes: tuple[int, ...]


def find_moves(
    model: ir.Model, path: Path, options: RunOptions, home: Path | None
) -> dict[str, Moves]:
    """For each output of three axes. There are none if the model does not run."""
    with Runner(options) as runner, ExitStack() as stack:
        # A quantizer's step, which all rows share, would carry a change from one to the next.
        path = stack.enter_context(stage_model(model, None)).path if unround(model) else path
        own = replace(options, inputs=(), expect=(), dims={})
        original = Original(path, own, runner, stack, {}, home)
        cases = [trial[0] for trial in islice(filter(None, map(original.example, _RECIPES)), 1)]
        if not cases:
            original = Original(path, with_inputs_of_expected(options), runner, stack, {}, home)
            cases = original.accepted.cases[:1]
        inputs = [
            i
            for i in original.signature.inputs
            if i.role.kind in ("index", "data") and not i.cache_axis
        ]
        inputs.sort(key=lambda item: item.role.kind != "index")
        found = (_moves_by(item, case, original) for case in cases for item in inputs)
        return next(filter(None, found), {})


def _moves_by(item: Input, case: Case, original: Original) -> dict[str, Moves]:
    tokens = case.feed.get(item.name)
    if not isinstance(tokens, np.ndarray) or tokens.ndim < 2 or not tokens.size:
        return {}
    if tokens.dtype.kind not in "fiu":
        return {}
    feeds = ({**case.feed, item.name: _changed(tokens, end, item.role.limit)} for end in (0, -1))
    results = original.results([case, *(Case(case.label, feed) for feed in feeds)])
    runs = [each for each in results if not isinstance(each, Failure)]
    moves = {}
    for name in runs[0] if len(runs) == len(results) else ():
        before, *after = (run[name] for run in runs)
        if not isinstance(before, np.ndarray) or before.ndim != 3 or not is_float(before.dtype):
            continue
        if before.size and all(each.shape == before.shape for each in after):
            first, last = (_moved(before, each) for each in after)
            moves[name] = Moves(first, last, item.port.shape or (), tokens.shape)
    return moves


def _changed(tokens: Array, end: int, limit: int | None) -> Array:
    tokens = tokens.copy()
    if limit:
        tokens[end, end] = (tokens[end, end] + limit // 2) % limit
    else:
        tokens[end, end] = 1 - tokens[end, end] if is_float(tokens.dtype) else tokens[end, end] ^ 1
    return tokens


def _moved(before: Array, after: Array) -> Array:
    old, new = (
        np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (before, after)
    )
    # The largest may be that of a token which is ruled out.
    return np.asarray(np.abs(new - old) > _CHANGE * np.median(np.abs(old)))


def position_axis(name: str, shape: list[int | ir.SymbolicDim], moves: Moves | None) -> int:
    """A token acts on the later positions of its own row, and never on another row."""
    reached: list[int] = []
    if moves is not None:
        first, last = moves.by_first, moves.by_last
        reached = [axis for axis in (0, 1) if np.moveaxis(first, axis, 0)[1:].any()]
        if last[..., -1].any() and last.shape[2] > 1 and not last[..., :-1].any():
            raise InputError(f"--last-token: {name} has its positions last, and not its scores")
        if min(fed := moves.fed_sizes[:2]) > 1 and fed[0] * fed[1] in first.shape[:2]:
            raise InputError(f"--last-token: {name} has the positions of all rows on one axis")
        if len(reached) == 1:
            return reached[0]
    # Where no position reads another, or only one was run, what is declared is all there is.
    axis = declared_axis(shape)
    if moves is not None and not reached:
        sizes, fed = moves.by_first.shape[:2], moves.fed_sizes[:2]
        if 1 in shape[:2] and min(fed) > 1:
            return shape.index(1)  # It has been cut already.
        if (
            sizes in (fed, fed[::-1])
            and fed[0] != fed[1]
            and (own := declared_axis(moves.fed)) is not None
        ):
            axis = sizes.index(fed[own]) if axis is None or 1 not in shape[:2] else axis
    if axis is None and shape[1] == 1 and not reached:
        return 1
    if axis is None or reached:
        raise InputError(
            f"--last-token: changing a token does not show which axis of {name} holds the "
            "positions and which the batch" + ("" if reached else ", nor do their names")
        )
    return axis


def declared_axis(shape: Sequence[object]) -> int | None:
    """Which of the first two axes is named as the positions, or is not named as the batch."""
    names = [str(dim) for dim in shape[:2]]
    # Elsewhere N counts points or boxes as often, but logits have only rows and positions.
    batches = [axis for axis, name in enumerate(names) if names_a_batch(name) or name in ("n", "N")]
    lengths = [axis for axis, name in enumerate(names) if names_positions(name)]
    found = {1 - axis for axis in batches} or set(lengths)
    return found.pop() if len(found) == 1 else None
