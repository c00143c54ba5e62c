"""Lets a decoder with a cache generate: a prompt, and then steps on its best tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.invented.inventor import CaseResult
from onnxfuse.data.stepping import next_cache
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Array, Feed, Outputs, has_rows, is_float
from onnxfuse.signature.signature import Signature

STEPS = 8


def best_tokens(scores: Array) -> Array:
    return np.asarray(scores.reshape(len(scores), -1, scores.shape[-1])[:, -1:].argmax(axis=-1))


class Generation:
    """Every model is given the original's tokens, so the comparison goes on if one differs."""

    def __init__(self, signature: Signature) -> None:
        self._inputs = inputs = signature.inputs
        self._pairs, self._scores = signature.cache.value, signature.token_scores
        self.is_for_a_decoder = bool(self._pairs and self._scores)
        indices = (i for i in inputs if i.role.kind == "index" and len(i.shape or ()) == 2)
        self.tokens = max(indices, key=lambda item: item.role.limit or 0, default=None)
        # A mask over the encoder's positions does not grow.
        states = (i for i in inputs if i.name not in self._pairs and len(i.shape or ()) == 3)
        others = {(i.shape or ())[1] for i in states if i.port.dtype and is_float(i.port.dtype)}
        masks = (i for i in inputs if i.role.kind == "mask" and len(i.shape or ()) == 2)
        self._masks = [i.name for i in masks if (i.shape or ())[1] not in others - {None}]

    def trials(
        self, start: Case, execute: Callable[[Feed], Outputs | Failure]
    ) -> Iterator[CaseResult]:
        """Nothing, if the model is no such decoder. It ends where the model refuses a step."""
        if not (self._pairs and self.tokens and self._scores):
            return
        if any(start.feed.get(n) is None for n in (self.tokens.name, *self._masks, *self._pairs)):
            return  # It is optional, and this case does without it.
        before, feed = None, self.prompt(start.feed)
        if isinstance(result := execute(feed), Failure):
            # It has no branch for a prompt, so it goes on from the cache that it was given.
            result = execute(feed := dict(start.feed))
        for step in range(STEPS + 1):
            if isinstance(result, Failure):
                return
            if not (has_rows(scores := result[self._scores[0]]) and scores.size):
                return
            label = f"step {step} of generating" if step else "a prompt"
            label = f"{label} from {start.label}"
            before = Case(label, feed, after=before, cache=self._pairs, is_given=start.is_given)
            yield before, result
            if step < STEPS:
                result = execute(feed := self.step(feed, result))

    def step(self, feed: Feed, result: Outputs) -> dict[str, Any]:
        """The feed that follows this one, with its cache and its best tokens."""
        assert self.tokens
        best = best_tokens(result[self._scores[0]]) % (self.tokens.role.limit or 1)
        return self.fed({**feed, **next_cache(self._pairs, feed, result)}, best, is_step=True)

    def prompt(self, feed: Feed) -> dict[str, Any]:
        """The tokens of a case at the positions where no row is padded, with an empty cache."""
        assert self.tokens
        tokens = feed[self.tokens.name]
        for name in self._masks:
            real = feed[name][:, -tokens.shape[1] :].all(axis=0)
            tokens = tokens[:, real] if real.shape == tokens.shape[1:] and real.any() else tokens
        caches = (item for item in self._inputs if item.cache_axis and item.name in feed)
        empty = {item.name: feed[item.name].take([], item.cache_axis) for item in caches}
        return self.fed({**feed, **empty}, tokens, is_step=False)

    def fed(self, feed: Mapping[str, Any], tokens: Array, *, is_step: bool) -> dict[str, Any]:
        """With these tokens, and the masks, positions and flags that go with them."""
        given, (batch, count) = [i for i in self._inputs if i.name in feed], tokens.shape
        past = next((feed[i.name].shape[i.cache_axis] for i in given if i.cache_axis), 0)
        positions, fed = np.arange(past, past + count), dict(feed)
        for item in given:
            old, role = np.asarray(feed[item.name]), item.role.kind
            new: Any = old
            if item is self.tokens:
                new = tokens
            elif item.name in self._masks:
                new = np.ones((batch, past + count))
            elif role == "position":
                new = np.broadcast_to(positions, (*old.shape[:-1], count))
            elif role in ("last", "total"):
                new = np.full(old.shape, past + count - (role == "last"))
            elif role == "index" and old.shape == np.shape(feed[self.tokens.name]):  # type: ignore[union-attr]
                new = np.repeat(old[:, -1:], count, axis=1)
            elif old.dtype == bool and old.size == 1:
                new = np.full(old.shape, is_step)  # It picks the branch of a merged decoder.
            fed[item.name] = feed[item.name] if new is old else np.array(new, old.dtype)
        return fed
