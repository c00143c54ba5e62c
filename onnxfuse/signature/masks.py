"""Finds which value of a mask hides a token, by changing the tokens under each."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Array, Feed, Outputs, as_tensor, distance, is_float
from onnxfuse.signature.batch import Run, possible_batches
from onnxfuse.signature.inputs import Input

_FEWEST_TOKENS = 2
_ROUNDING, _NO_SIGNAL = 1e-5, 1e3
# Under a quantizer's shared step even a hidden token leaks a little.
_MOST_LEAK, _CLEARLY_LESS = 0.25, 9
_BIAS = -1e4


@dataclass(frozen=True)
class Mask:
    """An input of the shape [batch, ..., length]."""

    name: str
    hides: float
    additive: bool = False  # Every value below `hides` hides too.
    # The outputs that have a result for each token, with the axis of the tokens.
    outputs: Mapping[str, int] = field(default_factory=dict)

    def real(self, feed: Feed) -> Array:
        """For each row and position, whether the token there is seen."""
        mask = np.asarray(feed[self.name])
        real = mask > self.hides if self.additive else mask != self.hides
        return np.asarray(real.any(axis=tuple(range(1, mask.ndim - 1))))


def guessed_mask(item: Input) -> Mask:
    """PyTorch's `key_padding_mask` is true for padding, and nearly every other mask is 0 there."""
    if item.role.kind == "bias":
        return Mask(item.name, _BIAS / 10, additive=True)
    return Mask(item.name, float(item.port.dtype == bool and "padding" in item.name))


def other_tokens(tokens: Array, limit: int | None) -> Array:
    """Other values that the model is sure to take."""
    if limit:
        return np.asarray((tokens.astype(np.int64) + limit // 2) % limit, tokens.dtype)
    return np.asarray(1 - tokens if is_float(tokens.dtype) else tokens ^ 1, tokens.dtype)


def try_mask(
    item: Input, inputs: Sequence[Input], feeds: Sequence[Feed], run: Run, caches: Collection[str]
) -> Mask | None:
    """None if neither value hides its tokens clearly better than the other."""
    usable = ((feed, tokens) for feed in feeds if (tokens := _tokens_under(item, inputs, feed)))
    lengths = {np.shape(feed[tokens.name])[1]: (feed, tokens) for feed, tokens in usable}
    if not lengths:
        return None
    feed, tokens = lengths[min(lengths, key=lambda length: abs(length - 8))]
    batch = next(possible_batches(inputs, [feed]), None)
    if batch and batch.inputs.get(item.name) == batch.inputs.get(tokens.name) == 0:
        feed = batch.take(feed, [0])
    values = (0, _BIAS) if item.role.kind == "bias" else (1, 0)
    halves = [_Halves.of(item, tokens, feed, each, run) for each in (values, values[::-1])]
    if halves[0] is None or halves[1] is None:
        return None
    straight, flipped = halves[0], halves[1]
    names = [name for name in straight.plain if name not in caches]
    # For each output, the leaks if the second value hides, and if the first does.
    leaks = [
        (
            (straight.leak(name, hidden=1), flipped.leak(name, hidden=0)),
            (flipped.leak(name, hidden=1), straight.leak(name, hidden=0)),
        )
        for name in names
    ]
    odds = [math.log(math.prod(first) / math.prod(second)) for second, first in leaks]
    if not odds or abs(best := max(odds, key=abs)) < math.log(_CLEARLY_LESS):
        return None
    is_usual = best > 0
    if min(leaks[odds.index(best)][not is_usual]) > _MOST_LEAK:
        return None
    padded = straight if is_usual else flipped
    outputs = {name: axis for name in names if (axis := padded.token_axis(name)) is not None}
    if item.role.kind == "bias":
        return Mask(item.name, _BIAS / 10, True, outputs) if is_usual else None
    return Mask(item.name, values[is_usual], outputs=outputs)


def _tokens_under(mask: Input, inputs: Sequence[Input], feed: Feed) -> Input | None:
    """A mask that also covers a cache ends with the new tokens."""
    shape = np.shape(feed.get(mask.name, 0))
    has_cache = any(each.cache_axis for each in inputs)

    def fits(item: Input) -> bool:
        value = feed.get(item.name)
        if item.role.kind not in ("index", "data") or item.cache_axis or len(shape) < 2:
            return False
        if not isinstance(value, np.ndarray) or value.ndim < 2 or value.dtype.kind not in "fiu":
            return False
        is_covered = value.shape[1] == shape[-1] or (has_cache and value.shape[1] < shape[-1])
        return is_covered and len(value) == shape[0] and value.shape[1] >= _FEWEST_TOKENS

    fitting = [item for item in inputs if fits(item)]
    return max(
        fitting,
        key=lambda item: (np.shape(feed[item.name])[1] == shape[-1], item.role.limit or math.inf),
        default=None,
    )


@dataclass(frozen=True)
class _Halves:
    """The results with one value of the mask on each half of the tokens, and each half changed."""

    shape: tuple[int, ...]  # the batch and the length
    plain: Outputs
    changed: Sequence[Outputs]

    @classmethod
    def of(
        cls, mask: Input, tokens: Input, feed: Feed, values: Sequence[float], run: Run
    ) -> _Halves | None:
        old, marks = feed[tokens.name], np.full_like(feed[mask.name], values[0])
        middle = old.shape[1] // 2
        marks[..., middle - old.shape[1] :] = values[1]
        new = other_tokens(old, tokens.role.limit)
        first = np.concatenate([new[:, :middle], old[:, middle:]], axis=1)
        second = np.concatenate([old[:, :middle], new[:, middle:]], axis=1)
        results = (
            run({**feed, mask.name: marks, tokens.name: each}) for each in (old, first, second)
        )
        ran = [each for each in results if not isinstance(each, Failure)]
        return cls(old.shape[:2], ran[0], ran[1:]) if len(ran) == 3 else None

    def leak(self, name: str, hidden: int) -> float:
        """How far a change of one half moves the other's results, over a change of their own."""
        axis = self._possible_axis(name)
        leak, signal = (self._move(name, half, 1 - hidden, axis) for half in (hidden, 1 - hidden))
        return (
            min(max(leak / signal, _ROUNDING), _NO_SIGNAL) if signal else _NO_SIGNAL if leak else 1
        )

    def token_axis(self, name: str) -> int | None:
        """An axis as long as the tokens may hold anything, unless it follows the hidden ones."""
        if (axis := self._possible_axis(name)) is None:
            return None
        own, other = (self._move(name, 1, seen, axis) for seen in (1, 0))
        return axis if other < _MOST_LEAK * own else None

    def _possible_axis(self, name: str) -> int | None:
        shape, (rows, length) = as_tensor(self.plain[name]).shape, self.shape
        if shape[:1] == (rows,):
            return next((axis for axis in (1, 2) if shape[axis : axis + 1] == (length,)), None)
        return 0 if shape[:2] == (length, rows) else None

    def _move(self, name: str, changed: int, seen: int, axis: int | None) -> float:
        pair = [as_tensor(each[name]) for each in (self.plain, self.changed[changed])]
        if pair[0].shape != pair[1].shape:
            return _NO_SIGNAL
        if axis is not None:
            pair = [np.split(each, [self.shape[1] // 2], axis)[seen] for each in pair]
        return distance(*pair)
