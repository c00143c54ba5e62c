"""Questions about the values that one output of the original gave."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxfuse.run.values import Array
from onnxfuse.signature.outputs import OutputTraits

_SAMPLED_CASES = 8
_BOX, _QUIET = 4, 0.05


@dataclass(frozen=True)
class Observed:
    """An output of the original, with what it gave."""

    name: str
    traits: OutputTraits
    values: Sequence[Array]  # those that are not empty
    # The axes that hold the examples and the tokens.
    batch_axis: int | None
    token_axis: int | None
    is_fed_back: bool = False  # The model took its best scores as its next tokens.

    @property
    def rank(self) -> int:
        return self.values[0].ndim

    @property
    def sizes(self) -> dict[int, int]:
        """Of the axes that could hold columns."""
        shapes, taken = {each.shape for each in self.values}, (self.batch_axis, self.token_axis)
        if len({len(shape) for shape in shapes}) > 1:
            return {}
        sizes = ({shape[axis] for shape in shapes} for axis in range(self.rank))
        return {
            axis: min(own)
            for axis, own in enumerate(sizes)
            if len(own) == 1 and own != {1} and axis not in taken
        }

    @property
    def has_one_number(self) -> bool:
        batch = self.batch_axis
        return all(v.size == (1 if batch is None else v.shape[batch]) for v in self.values)

    @property
    def feature_axis(self) -> int | None:
        """The last one that is longer than 1, as in pooled features of the shape [N, C, 1, 1]."""
        return max(self._long_axes(), default=None)

    def _long_axes(self) -> list[int]:
        """Those beside the batch that are longer than 1 in some result."""
        axes = (axis for axis in range(self.rank) if axis != self.batch_axis)
        return [a for a in axes if any(v.shape[a:][:1] > (1,) for v in self.values)]

    def column_axes(self) -> tuple[int, ...]:
        """The axis of the last product's channels, or else all that could be it."""
        sizes, ending = self.sizes, self.traits.ending
        if ending.channel_axis is not None and self.rank:
            axis = ending.channel_axis % self.rank
            if axis in sizes:
                return (axis,)
        if ending.channels == 1 and self.rank > 2:
            return ()
        if fitting := [axis for axis, size in sizes.items() if size == ending.channels]:
            return tuple(fitting)
        # A span in a text is found by the best of its tokens, however many there are.
        rest = self._long_axes()
        return tuple(rest if len(rest) == 1 else sizes)

    def sums_to_one(self, axis: int) -> bool:
        """As probabilities do, or their logarithms."""

        def holds(value: Array) -> bool:
            low, high = np.fmin.reduce(value, axis=None), np.fmax.reduce(value, axis=None)
            if low < 0 < high - 1e-6 or np.isnan(low):
                return False
            sums = (value if low >= 0 else np.exp(value)).sum(axis=axis)
            return bool(np.fmax.reduce(np.abs(sums - 1), axis=None) < 0.02)

        return all(map(holds, self._sample()))

    def has_unit_length(self, axis: int) -> bool:
        with np.errstate(over="ignore"):
            lengths = [np.linalg.norm(each, axis=axis) for each in self._sample()]
        return all(np.fmax.reduce(np.abs(each - 1), axis=None) < 0.01 for each in lengths)

    def lies_in_unit_range(self) -> bool:
        return not any((each < 0).any() or (each > 1).any() for each in self.values)

    def is_whole(self) -> bool:
        return all(np.array_equal(each, np.rint(each), equal_nan=True) for each in self.values)

    def beside_boxes(self, axis: int) -> tuple[tuple[int, ...], bool]:
        """The columns that hold scores, if four others hold a box; and whether they are logits."""
        rows = [np.moveaxis(each, axis, 0).reshape(each.shape[axis], -1) for each in self._sample()]
        table = np.nan_to_num(np.concatenate(rows, axis=1))
        if table.shape[1] <= 4 * _BOX:  # So few numbers may be small by chance.
            return (), False
        is_score = (table.min(axis=1) >= 0) & (table.max(axis=1) <= 1) & table.any(axis=1)
        usual, are_logits = np.median(np.abs(table), axis=1), not is_score.any()
        if are_logits:  # Boxes in pixels are far larger than those.
            ends = (each for each in (slice(_BOX), slice(-_BOX, None)) if table[each].min() >= 0)
            is_score = _BOX * usual < max((usual[each].min() for each in ends), default=0)
        elif is_score.all():  # Boxes in shares of the image are large everywhere, unlike scores.
            is_score = usual < _QUIET
        has_box = not is_score[:_BOX].any() or not is_score[-_BOX:].any()
        is_head = np.count_nonzero(np.diff(is_score)) == 1 or self.traits.ending.is_squashed
        return tuple(np.flatnonzero(is_score).tolist()) if has_box and is_head else (), are_logits

    def _sample(self) -> list[Array]:
        return [each.astype(np.float32, copy=False) for each in self.values[:_SAMPLED_CASES]]
