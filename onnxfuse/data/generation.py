"""Lets a decoder with a cache generate: a prompt, and then steps on its best tokens."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.data.case import Case
from onnxfuse.data.invented.inventor import Trial
from onnxfuse.data.stepping import next_cache
from onnxfuse.graph.interface import Interface, read_interface
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Array, Feed, Outputs, has_rows, is_float
from onnxfuse.signature.geometry import cache_axis
from onnxfuse.signature.inputs import Input

STEPS = 8
_TENSES = re.compile("(?<![a-z])(past|present)(_key_values?)?(?![a-z])")


def is_named_as_cache(name: str) -> bool:
    return bool(_TENSES.search(name))


def has_cache(model: ir.Model) -> bool:
    interface = read_interface(model)
    ports = interface.inputs
    fed = ((value, ports.get(value.name or "")) for value in model.graph.inputs)
    is_extended = any(port and cache_axis(value, port.shape or ()) for value, port in fed)
    return is_extended or bool(_named_pairs(ports, interface.outputs))


def _named_pairs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    by_stem = {_TENSES.sub("", name): name for name in outputs if is_named_as_cache(name)}
    stems = {name: _TENSES.sub("", name) for name in inputs if is_named_as_cache(name)}
    return {name: by_stem[stem] for name, stem in stems.items() if stem in by_stem}


def cache_pairs(inputs: Sequence[Input], interface: Interface) -> dict[str, str]:
    """The output that renews each input of the cache. A wrong pair only weakens the check."""
    if pairs := _named_pairs((item.name for item in inputs), interface.outputs):
        return pairs
    caches = [item for item in inputs if item.cache_axis]
    ends = {(*item.shape[-1:], len(item.shape)) for item in caches if item.shape}
    ports = interface.outputs.values()
    outputs = [p.name for p in ports if p.shape and (*p.shape[-1:], len(p.shape)) in ends]
    if len(outputs) != len(caches):
        return {}
    return dict(zip((item.name for item in caches), outputs, strict=True))


def _best_tokens(scores: Array) -> Array:
    return np.asarray(scores.reshape(len(scores), -1, scores.shape[-1])[:, -1:].argmax(axis=-1))


class Generation:
    """Every model is given the original's tokens, so the comparison goes on if one differs."""

    def __init__(
        self, inputs: Sequence[Input], interface: Interface, scores: Sequence[str]
    ) -> None:
        self._inputs, self._pairs = inputs, cache_pairs(inputs, interface)
        self._scores = [name for name in scores if name not in self._pairs.values()]
        self.is_for_a_decoder = bool(self._pairs and self._scores)
        indices = (i for i in inputs if i.role.kind == "index" and len(i.shape or ()) == 2)
        self._tokens = max(indices, key=lambda item: item.role.limit or 0, default=None)
        # A mask over the encoder's positions does not grow.
        states = (i for i in inputs if i.name not in self._pairs and len(i.shape or ()) == 3)
        others = {(i.shape or ())[1] for i in states if i.port.dtype and is_float(i.port.dtype)}
        masks = (i for i in inputs if i.role.kind == "mask" and len(i.shape or ()) == 2)
        self._masks = [i.name for i in masks if (i.shape or ())[1] not in others - {None}]

    def trials(self, start: Case, execute: Callable[[Feed], Outputs | Failure]) -> Iterator[Trial]:
        """Nothing, if the model is no such decoder. It ends where the model refuses a step."""
        if not (self._pairs and self._tokens and self._scores):
            return
        if any(start.feed.get(n) is None for n in (self._tokens.name, *self._masks, *self._pairs)):
            return  # It is optional, and this case does without it.
        before, feed = None, self._prompt(start.feed)
        if isinstance(result := execute(feed), Failure):
            # It has no branch for a prompt, so it goes on from the cache that it was given.
            result = execute(feed := dict(start.feed))
        for step in range(STEPS + 1):
            if isinstance(result, Failure):
                return
            if not (has_rows(scores := result[self._scores[0]]) and scores.size):
                return
            label = f"step {step} of generating" if step else "a prompt"
            before = Case(f"{label} from {start.label}", feed, after=before, cache=self._pairs)
            yield before, result
            if step < STEPS:
                best = _best_tokens(scores)
                feed = {**feed, **next_cache(self._pairs, feed, result)}
                feed = self._fed(feed, best % (self._tokens.role.limit or 1), is_step=True)
                result = execute(feed)

    def _prompt(self, feed: Feed) -> dict[str, Any]:
        """The tokens of a case at the positions where no row is padded, with an empty cache."""
        assert self._tokens
        tokens = feed[self._tokens.name]
        for name in self._masks:
            real = feed[name][:, -tokens.shape[1] :].all(axis=0)
            tokens = tokens[:, real] if real.shape == tokens.shape[1:] and real.any() else tokens
        caches = (item for item in self._inputs if item.cache_axis and item.name in feed)
        empty = {item.name: feed[item.name].take([], item.cache_axis) for item in caches}
        return self._fed({**feed, **empty}, tokens, is_step=False)

    def _fed(self, feed: Mapping[str, Any], tokens: Array, *, is_step: bool) -> dict[str, Any]:
        given, (batch, count) = [i for i in self._inputs if i.name in feed], tokens.shape
        past = next((feed[i.name].shape[i.cache_axis] for i in given if i.cache_axis), 0)
        positions, fed = np.arange(past, past + count), dict(feed)
        for item in given:
            old, role = np.asarray(feed[item.name]), item.role.kind
            new: Any = old
            if item is self._tokens:
                new = tokens
            elif item.name in self._masks:
                new = np.ones((batch, past + count))
            elif role == "position":
                new = np.broadcast_to(positions, (*old.shape[:-1], count))
            elif role in ("last", "total"):
                new = np.full(old.shape, past + count - (role == "last"))
            elif role == "index" and old.shape == np.shape(feed[self._tokens.name]):  # type: ignore[union-attr]
                new = np.repeat(old[:, -1:], count, axis=1)
            elif old.dtype == bool and old.size == 1:
                new = np.full(old.shape, is_step)  # It picks the branch of a merged decoder.
            fed[item.name] = feed[item.name] if new is old else np.array(new, old.dtype)
        return fed
