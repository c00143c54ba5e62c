"""`--min-top1` on the best class: of an example, of each token, of a line or of each pixel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxfuse.metrics.agreement import FEWEST_SIGHTINGS, MOST_WATCHED, Agreement, is_background
from onnxfuse.metrics.choices import Choices, chance_of_change, choices, divergence
from onnxfuse.metrics.results import Output, Results
from onnxfuse.run.values import Array

_BLANK = 0.25  # The commonest label of a line's frames is its blank, if it has this share.


def label_metrics(output: Output, limit: float | None) -> Iterator[Agreement]:
    meaning, traits = output.meaning, output.traits
    for classes in meaning.axes if meaning.kind == "classes" else (None,):
        positions = output.position_axes(classes)
        is_line = positions == 1 and not (meaning.predicts_tokens or traits.selected)
        yield (Lines if is_line else Labels)(output, limit, classes)


class Labels(Agreement):
    """Each label counts alone, unless both models give the background there."""

    def __init__(self, output: Output, limit: float | None, classes: int | None) -> None:
        super().__init__(output, limit)
        self._classes, positions = classes, output.position_axes(classes)
        self._seen: Counter[Any] = Counter()
        sightings: Counter[Any] = Counter()
        for found in map(self._choices, output.originals):
            labels, counts = np.unique(found.expected[found.real], return_counts=True)
            self._seen.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
            for row, real in zip(found.expected, found.real, strict=True) if limit else ():
                sightings.update(np.unique(row[real]).tolist() if positions else row[real].tolist())
        self._commonest, count = (*self._seen.most_common(1), (None, 0))[0]
        self._share = count / max(self._seen.total(), 1)
        self._has_background = len(self._seen) > 1 and is_background(self._share, limit)
        is_by_token = output.meaning.predicts_tokens and positions > 0
        common = sightings.most_common(0 if is_by_token else MOST_WATCHED)
        self._watched = [label for label, count in common if count >= FEWEST_SIGHTINGS]
        self.watched = [f"label {label}" for label in self._watched]
        self.is_map = positions > 1 and not is_by_token
        unit = "token{s}" if is_by_token else "label{s}" if positions == 1 else "example{s}"
        beside = f" that are not label {self._commonest}" if self._has_background else ""
        self.wording = f"{{share}} of {{count}} {unit}{beside} agree"
        if self.is_map:
            self.wording = f"{{share}} of the pixels{beside} agree in {{count}} example{{s}}"

    def _choices(self, results: Results) -> Choices:
        return choices(results, self._classes)

    def _counted(self, found: Choices) -> Array:
        is_plain = (found.expected == self._commonest) & (found.actual == self._commonest)
        return np.asarray(found.real & ~(is_plain & self._has_background))

    def _chances(self, results: Results, found: Choices) -> Array:
        """Of each label, that it changes."""
        chances = (found.real & (found.expected != found.actual)).astype(np.float32)
        is_own = results.actual is results.expected
        if self.limit and self._classes is not None and found.real.any() and not is_own:
            table = results.table(self._classes)
            if table.expected.shape[2] > 1:
                rows = (each[found.real] for each in (table.expected, table.actual))
                chances[found.real] = chance_of_change(*rows)
        return np.asarray(chances)

    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        counted = self._counted(found := self._choices(results))
        agree = counted & (found.expected == found.actual)
        return counted.sum(axis=1), agree.sum(axis=1), self._chances(results, found).sum(axis=1)

    def kept_of_watched(self, results: Results) -> tuple[Array, Array]:
        found, columns = self._choices(results), []
        for label in self._watched:
            want, got = (found.real & (each == label) for each in (found.expected, found.actual))
            columns.append(((want | got).any(axis=1), self._kept(want, got)))
        is_there, kept = np.transpose(columns, (1, 2, 0))
        return is_there, kept

    def _kept(self, want: Array, got: Array) -> Array:
        return np.asarray((want & got).sum(axis=1) / np.maximum((want | got).sum(axis=1), 1))

    def distance(self, results: Results) -> float | None:
        if self._classes is None:
            return None
        table, real = results.table(self._classes), self._choices(results).real
        harm = divergence(table.expected[real], table.actual[real]) if real.any() else 0.0
        return math.sqrt(max(harm, 0)) if math.isfinite(harm) else math.inf

    @property
    def blindness(self) -> str | None:
        return "gives every example the same label" if len(self._seen) < 2 else None


class Lines(Labels):
    """A line agrees if all of it does. Lines of nothing but background count for nothing.

    Where the positions are frames of a signal, and not the input's tokens, a label may start or end
    one frame off, as long as the line reads the same.
    """

    def __init__(self, output: Output, limit: float | None, classes: int | None) -> None:
        super().__init__(output, limit, classes)
        has_tokens = any(item.role.kind == "index" for item in output.signature.inputs)
        has_blank = len(self._seen) > 1 and self._share >= _BLANK
        self._are_frames = has_blank and not has_tokens and not output.originals[0].tokens
        self._has_background |= has_blank
        beside = f" with more than label {self._commonest}" if self._has_background else ""
        self.wording = f"{{share}} of {{count}} example{{s}}{beside} keep all their labels"

    def counts(self, results: Results) -> tuple[Array, Array, Array]:
        found = self._choices(results)
        counted = np.asarray(self._counted(found).any(axis=1))
        differs = (found.real & (found.expected != found.actual)).any(axis=1)
        if not self._are_frames:
            return counted, counted & ~differs, 1 - (1 - self._chances(results, found)).prod(axis=1)
        for row in np.flatnonzero(differs):
            frames = (each[row][found.real[row]] for each in (found.expected, found.actual))
            differs[row] = not _reads_alike(*frames, blank=self._commonest)
        return counted, counted & ~differs, differs

    def _kept(self, want: Array, got: Array) -> Array:
        is_in_both = np.asarray(want.any(axis=1) & got.any(axis=1))
        return is_in_both if self._are_frames else super()._kept(want, got)


def _reads_alike(want: Array, got: Array, *, blank: Any) -> bool:
    def text(frames: Array) -> Array:
        runs = frames[np.r_[True, frames[1:] != frames[:-1]]]
        return np.asarray(runs[runs != blank])

    def is_near(own: Array, other: Array) -> bool:
        before, after = np.r_[other[:1], other[:-1]], np.r_[other[1:], other[-1:]]
        return bool(((own == blank) | (own == other) | (own == before) | (own == after)).all())

    return np.array_equal(text(want), text(got)) and is_near(want, got) and is_near(got, want)
