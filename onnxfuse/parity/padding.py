"""Confirms, by running the original, which tokens `--skip-padding` may return as zeros."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.original import Original
from onnxfuse.errors import InputError
from onnxfuse.graph.dataflow import inline_functions, weight_shape
from onnxfuse.parity.baseline import Padding
from onnxfuse.run.failure import Failure
from onnxfuse.run.runner import Runner
from onnxfuse.run.session import Session
from onnxfuse.run.values import Array, Outputs, compare, is_float, scale_of

_RESHAPING = frozenset({"Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze", "Flatten"})
_LAYOUTS = ("right", "left", "scattered")
_ENOUGH_TOKENS = 10
# A hidden key gets a weight of exactly 0, so any change is a leak.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class _PaddedRun:
    """What the original gives for a case, and with its padded or its real tokens changed."""

    case: Case
    real: Array
    plain: Outputs
    other_padding: Outputs
    other_tokens: Outputs


def confirm_padding(original: Original, runner: Runner, padding: Padding) -> list[Case]:
    """Returns the inputs that showed it. Raises InputError if the original does not agree."""
    accepted = original.accepted
    if not accepted.cases:
        cause = f": {accepted.failure.message}" if accepted.failure else ""
        raise _refusal(padding, f"the original cannot be run{cause}")
    lengths = {case: _length(case, padding) for case in accepted.cases}
    base = max(lengths, key=lambda case: min(lengths[case], _ENOUGH_TOKENS))
    if lengths[base] < 2:
        raise _refusal(padding, "no input has two tokens and their mask; --inputs gives others")
    model = original.load_seeded(original.path)
    inline_functions(model)
    lookups = _detach_lookups(model.graph, padding.tokens)
    trials, cause, session = [], "", Session(runner, model)
    for layout in _LAYOUTS:
        case, real = _padded(base, layout, padding, holds_ids=padding.mask in lookups)
        feeds = (_changed(case, at, padding, lookups) for at in (real & ~real, ~real, real))
        results = list(map(session.run, feeds))
        ran = [each for each in results if not isinstance(each, Failure)]
        trials += [_PaddedRun(case, real, *ran)] if len(ran) == len(results) else []
        cause = next((each.message for each in results if isinstance(each, Failure)), cause)
    if not trials:
        raise _refusal(padding, f"the original does not run on a padded input: {cause}")
    for name in padding.outputs:
        if objection := _objection(name, trials):
            raise _refusal(padding, objection)
    return [trial.case for trial in trials]


def _length(case: Case, padding: Padding) -> int:
    """The number of tokens in each row, or 0 unless all inputs agree with the mask."""
    mask, *tokens = (np.shape(case.feed.get(x, 0)) for x in (padding.mask, *padding.tokens))
    agree = mask and mask[0] and all(each[:2] == (mask[0], mask[-1]) for each in tokens)
    return mask[-1] if agree else 0


def _refusal(padding: Padding, cause: str) -> InputError:
    return InputError(f"--skip-padding cannot confirm that {padding} marks padding: {cause}")


def _objection(name: str, trials: list[_PaddedRun]) -> str | None:
    if any(np.shape(each.plain[name])[:2] != each.real.shape for each in trials):
        return f"'{name}' does not have a row for each token"
    if any(_moves(name, each, each.other_padding, each.real) for each in trials):
        return f"changing a padded token changes real positions of '{name}'"
    if not any(_moves(name, each, each.other_tokens, each.real) for each in trials):
        return f"no change of the tokens reaches '{name}', so running the original shows nothing"
    zero_already = not any(each.plain[name][~each.real].any() for each in trials)
    if zero_already or any(_moves(name, each, each.other_padding, ~each.real) for each in trials):
        return None
    return f"the rows of '{name}' do not follow the padded tokens"


def _moves(name: str, trial: _PaddedRun, changed: Outputs, where: Array) -> bool:
    before, after = trial.plain[name][where], changed[name][where]
    return not compare(before, after, rtol=_ROUNDING, atol=_ROUNDING * scale_of(before)).passed


def _padded(base: Case, layout: str, padding: Padding, *, holds_ids: bool) -> tuple[Case, Array]:
    """The case with both real and padded tokens in each row, and which are real."""
    old = np.asarray(base.feed[padding.mask])
    rows, length = old.shape[0], old.shape[-1]
    counts = np.resize([0.6, 0.3, 0.8], rows) * length
    real = np.arange(length) < counts.astype(int).clip(1, length - 1)[:, None]
    if layout == "left":
        real = real[:, ::-1]
    if layout == "scattered":
        real = np.random.default_rng(0).permuted(real, axis=1)
    tokens = np.where(old == padding.pad, padding.real, old) if holds_ids else padding.real
    mask = np.where(real.reshape(rows, *[1] * (old.ndim - 2), length), tokens, padding.pad)
    feed = {**base.feed, padding.mask: np.broadcast_to(mask, old.shape).astype(old.dtype, "C")}
    return Case(f"an input with {layout} padding in '{padding.mask}'", feed), real


def _changed(
    case: Case, where: Array, padding: Padding, lookups: Mapping[str, str]
) -> dict[str, Any]:
    """The feed with other tokens at these positions, and with the same mask."""
    feed = dict(case.feed)
    for name in padding.tokens:
        if name in lookups or name != padding.mask:
            tokens = np.array(feed[name], np.int64 if name in lookups else None)
            tokens[where] = _others(tokens)[where]
            feed[lookups.get(name, name)] = tokens
    return feed


def _others(tokens: Array) -> Array:
    if is_float(tokens.dtype):
        return np.asarray(tokens * np.random.default_rng(0).uniform(0.1, 0.9, tokens.shape))
    # Values that the model has accepted are sure to be in its tables.
    seen = np.unique(tokens)
    return np.asarray(np.roll(seen, -1)[np.searchsorted(seen, tokens)])


def _detach_lookups(graph: ir.Graph, names: Sequence[str]) -> dict[str, str]:
    """Give the embeddings of each input an input of their own, and return its name.

    So a token can change while a mask or a position that is made from its id stays.
    """
    detached = {}
    for value in [each for each in graph.inputs if each.name in names]:
        if lookups := list(_lookups(value)):
            detached[str(value.name)] = name = f"{value.name}/looked up"
            graph.inputs.append(ids := ir.val(name, ir.DataType.INT64))
        for index, node in enumerate(lookups):
            shape = ir.node("Shape", [node.inputs[1]], outputs=[ir.val(f"{name}/shape {index}")])
            own = ir.node("Reshape", [ids, *shape.outputs], outputs=[ir.val(f"{name}/{index}")])
            node.prepend([shape, own])
            node.replace_input_with(1, own.outputs[0])
    return detached


def _lookups(ids: ir.Value) -> Iterator[ir.Node]:
    for node, slot in ids.uses():
        if slot == 0 and node.op_type in _RESHAPING:
            yield from _lookups(node.outputs[0])
        elif (node.op_type, slot) == ("Gather", 1) and len(weight_shape(node.inputs[0]) or ()) > 1:
            yield node
