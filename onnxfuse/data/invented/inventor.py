"""Searches for inputs that a model accepts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np

from onnxfuse.data.case import PARITY_RECIPES, Case, Recipe
from onnxfuse.data.invented.fitting import LARGEST_RESHAPED, Fits, solve_sizes
from onnxfuse.data.invented.probes import USUAL_LENGTH
from onnxfuse.data.invented.shapes import (
    TIES,
    Fit,
    Shapes,
    Ties,
    choose_shapes,
    configured_dims,
    unequal_shapes,
)
from onnxfuse.data.invented.survey import Survey
from onnxfuse.data.invented.values import STYLES, Filler, Style
from onnxfuse.errors import InputError
from onnxfuse.graph.interface import bound_dims
from onnxfuse.options import RunOptions
from onnxfuse.run.failure import Failure
from onnxfuse.run.values import Feed, Outputs, compare, flatten, is_float

Execute = Callable[[Feed], Outputs | Failure]
CaseResult = tuple[Case, Outputs]

# Tried in turn when short inputs are refused: usual sizes of images, then of audio.
COMMON_SIZES = (32, 64, 224, 256, 512, 4000, 16000)
MOST_REFUSALS = 200
MOST_CRASHES = 3
MOST_UNEQUAL = 3
MOST_ELEMENTS = 1 << 22  # in an input whose size we chose
MOST_DECLARED_ELEMENTS = 1 << 30  # in one whose size the model or the user chose
LARGE_ELEMENTS = 100_000  # from here on, fewer and smaller batches are run
# Such weights, or such a product of weights and input elements, get only the likeliest probes.
COSTLY_BYTES, COSTLY_WORK = 8 << 20, 1e9
SOLVING_RUNS, MOST_LARGE_RUNS, MOST_SOLUTIONS = 300, 4, 3


class Inventor:
    """Proposes inputs to `execute`, and keeps those that it accepts."""

    def __init__(
        self,
        survey: Survey,
        options: RunOptions,
        execute: Execute,
        *,
        given: Feed | None = None,
        stream: int = 0,
        settings: Mapping[str, int] | None = None,
    ) -> None:
        """`given` holds the inputs that the user supplied; `stream` picks other random values.

        `settings` are the sizes in the model's configuration.
        """
        self.refusal: Failure | None = None  # the first, which is on the most natural input
        self.dropped = 0  # recipes for which nothing was accepted
        self.costly = self._large = False
        self._survey, self._options, self._execute = survey, options, execute
        self._given = dict(given or {})
        ports = [item.port for item in survey.inputs]
        self._pinned = {**options.dims, **bound_dims(ports, self._given)}
        self._stream = stream
        self._hints = configured_dims(dict(settings or {}), survey.inputs)
        self._fits: Fits = {}
        self._style: Style = STYLES[0]  # of the first input that was accepted
        self._probed: dict[Recipe, CaseResult | None] = {}
        self._sizes = self._size_ladder((settings or {}).get("image_size"))
        self._refusals = self._crashes = 0
        self._gave_up = False
        self._kept = 0

    def invent(self, recipes: Sequence[Recipe] = PARITY_RECIPES) -> list[CaseResult]:
        found: dict[Recipe, CaseResult | None] = {}
        for _ in range(MOST_SOLUTIONS + 1):
            for recipe in recipes:
                if not found.get(recipe) and (fitting := self._affordable(recipe)):
                    found[recipe] = self.follow(fitting)
                if any(found.values()) and not self._survey.inputs:
                    break
            refused = [recipe for recipe, trial in found.items() if not trial]
            self.dropped = len(refused)
            # Many models rightly refuse one kind, such as a single token.
            if len(refused) < min(len(found), 2) or not self._solve(refused[0]):
                break
        trials = [trial for trial in found.values() if trial]
        return trials + self._unequal() if trials and not self._given else trials

    def _affordable(self, recipe: Recipe) -> Recipe | None:
        if not self._large:
            return recipe
        if recipe.turn > 1 + any(item.is_mask for item in self._survey.inputs):
            return None
        return replace(recipe, batch=min(recipe.batch, 2))

    def _solve(self, recipe: Recipe) -> bool:
        """Find sizes at which the model accepts the recipe, and keep to them from here on."""
        if self._crashes or (self.refusal and self.refusal.cause == "timeout"):
            return False
        size = self._sizes[0] if self._kept else None
        tried, large = [], 0

        def attempt(fits: Fits) -> Failure | bool:
            nonlocal large
            shapes = self._shapes(recipe, TIES[0], size, {}, fits)
            most = MOST_ELEMENTS if large >= MOST_LARGE_RUNS else LARGEST_RESHAPED
            if shapes.of in tried or _largest(shapes) > most or self._crashes:
                return False
            tried.append(shapes.of)
            large += _largest(shapes) > MOST_ELEMENTS
            result = self._execute(self._case(recipe, shapes, self._style).feed)
            self._crashes += isinstance(result, Failure) and result.cause != "error"
            return result if isinstance(result, Failure) else True

        free = self._shapes(recipe, TIES[0], size, {}, self._fits).free
        runs = SOLVING_RUNS // (10 if self.costly else 1)
        weight_sizes = self._survey.landmarks.weight_sizes
        if (fits := solve_sizes(attempt, self._fits, free, weight_sizes, runs)) is not None:
            self._fits, self._sizes, self._refusals, self._gave_up = fits, [size], 0, False
            self._hints = {}
        return fits is not None

    def _unequal(self) -> list[CaseResult]:
        """A name does not make two axes equally long. Most models rightly refuse these."""
        recipe, trials = PARITY_RECIPES[1], list[CaseResult]()
        _, shapes, style = next(self._readings(recipe))
        # A Reshape around attention would take a whole multiple of its batch for longer rows.
        step = 1 if self._survey.landmarks.has_softmax else None
        unequal = unequal_shapes(self._survey.inputs, shapes, self._pinned, step)
        for each in islice(unequal, MOST_UNEQUAL):
            case = self._case(replace(recipe, padding="no"), each, style)
            result = self._execute(case.feed)
            if not isinstance(result, Failure) and _mostly_finite(result):
                trials.append(
                    (
                        Case(
                            f"an input with unequal axes named {next(iter(each.dims))}", case.feed
                        ),
                        result,
                    )
                )
        return trials

    def probe(self, recipes: Sequence[Recipe]) -> CaseResult | None:
        """The first of these that the model accepts in the style of the usual inputs."""
        for recipe in recipes:
            if recipe not in self._probed:
                self._probed[recipe] = self._probe(recipe)
            if trial := self._probed[recipe]:
                return trial
        return None

    def _probe(self, recipe: Recipe) -> CaseResult | None:
        plain = replace(recipe, scale=1.0, shift=0.0, planted=(), rows=(), reach=0, long=None)
        plain = replace(plain, marks=(), padding="no")
        readings = (each for each in self._readings(recipe) if each[2] == self._style)
        for size, shapes, style in islice(readings, 0 if self._crashes >= MOST_CRASHES else 3):
            case = self._case(recipe, shapes, "varied" if not recipe.long else style)
            if recipe.long:
                usual = self._shapes(plain, TIES[0], size, self._hints, self._fits)
                longest = max([*shapes.free.values(), shapes.past])
                is_new = longest > max([*usual.free.values(), usual.past, USUAL_LENGTH])
            else:
                usual_feed = self._case(plain, shapes, "varied").feed
                is_new = any(
                    not compare(usual_feed[name], value, rtol=0, atol=0).passed
                    for name, value in case.feed.items()
                )
            if not is_new:
                return None
            if not isinstance(result := self._execute(case.feed), Failure):
                return case, result
            self._crashes += MOST_CRASHES if result.cause == "timeout" else result.cause == "crash"
        return None

    def follow(self, recipe: Recipe) -> CaseResult | None:
        """The first reading of the recipe that the model accepts."""
        fallback = None
        for size, shapes, style in self._readings(recipe):
            if self._gave_up or (fallback and shapes != fallback[1]):
                break
            case = self._case(recipe, shapes, style)
            result = self._execute(case.feed)
            if isinstance(result, Failure):
                self._note_refusal(result)
                continue
            self._sizes = [size]
            self._style = style if not self._kept else self._style
            # Outputs full of NaN would agree with nearly anything.
            if _mostly_finite(result):
                return self._keep(case, result)
            fallback = fallback or (case, shapes, result)
        return self._keep(fallback[0], fallback[2]) if fallback else None

    def _keep(self, case: Case, outputs: Outputs) -> CaseResult:
        if not self._kept:
            fed = [item.name for item in self._survey.inputs if not item.cache_axis]
            elements = sum(flatten(case.feed.get(name)).size for name in fed)
            self._large = elements >= LARGE_ELEMENTS
            weights = self._survey.weight_bytes
            self.costly = self._large or weights > COSTLY_BYTES or weights * elements > COSTLY_WORK
        self._kept += 1
        return case, outputs

    def _note_refusal(self, failure: Failure) -> None:
        self._refusals += 1
        self._crashes += failure.cause == "crash"
        if self.refusal is None or failure.cause == "timeout":
            self.refusal = failure
        self._gave_up = (
            failure.cause == "timeout"
            or self._crashes >= MOST_CRASHES
            or self._refusals >= MOST_REFUSALS
        )

    def _size_ladder(self, configured: int | None) -> list[int | None]:
        survey = self._survey
        # Twice the stride leaves more than one position in the deepest layer.
        first = max(2 * survey.stride, 8) if survey.stride > 1 else None
        if first and any(len(item.shape or ()) >= 4 for item in survey.inputs):
            first = min(first, 64)
        return list(dict.fromkeys([*survey.table_sizes, first, None, configured, *COMMON_SIZES]))

    def _readings(self, recipe: Recipe) -> Iterator[tuple[int | None, Shapes, Style]]:
        """The distinct ways to follow a recipe, from the most telling to the most cautious."""
        seen: list[dict[str, tuple[int, ...]]] = []
        # With all sizes tied the batch is as large as a length, so that comes last.
        ways = sorted(product((recipe.batch, 1), TIES), key=lambda way: way[1] == TIES[-1])
        for hints, size, (batch, ties) in product((self._hints, {}), self._sizes, ways):
            shapes = self._shapes(replace(recipe, batch=batch), ties, size, hints, self._fits)
            largest = _largest(shapes)
            if recipe.long and largest > MOST_ELEMENTS:
                continue
            if largest > MOST_DECLARED_ELEMENTS and not seen:
                raise InputError(f"an input of {largest:,} elements is too large to invent")
            if shapes.of not in seen and (largest <= MOST_ELEMENTS or not seen):
                seen.append(shapes.of)
                yield from ((size, shapes, style) for style in STYLES)

    def _shapes(
        self, recipe: Recipe, ties: Ties, size: int | None, hints: Mapping[str, int], fits: Fits
    ) -> Shapes:
        """With many dynamic axes even short ones make too much, so they are shortened further."""
        inputs, pinned = self._survey.inputs, {**hints, **self._pinned}
        shapes = choose_shapes(inputs, recipe, ties, size, pinned, fits)
        if size is None and recipe.long is None and _largest(shapes) > MOST_ELEMENTS:
            for most in (8, 4, 3, 2, 1):
                short = {name: Fit(most=most) for name in shapes.free} | dict(fits)
                shapes = choose_shapes(inputs, recipe, ties, size, pinned, short)
                if _largest(shapes) <= (LARGE_ELEMENTS if most > 2 else MOST_ELEMENTS):
                    break
        return shapes

    def _case(self, recipe: Recipe, shapes: Shapes, style: Style) -> Case:
        rng = np.random.default_rng([self._options.seed % 2**64, self._stream, recipe.turn])
        inputs = [item for item in self._survey.inputs if item.name not in self._given]
        feed = Filler(recipe, shapes, style, self._options.ranges, rng).feed(inputs)
        details = [f"{name}={size}" for name, size in shapes.dims.items()] or _shape_of(feed)
        if any(item.is_mask or item.role.kind == "length" for item in inputs):
            details.append(f"{recipe.padding} padding")
        if any(item.port.has_default and item.name in feed for item in inputs):
            details.append("defaults overridden")
        label = f"{'held-out' if self._stream else 'invented'} input {recipe.turn + 1}"
        if recipe.purpose:
            label = "a long invented input" if recipe.long else f"an input with {recipe.purpose}"
        label = f"{label} ({', '.join(details)})" if details else label
        return Case(label, feed | self._given, recipe.probe)


def _largest(shapes: Shapes) -> int:
    return max(map(math.prod, shapes.of.values()), default=0)


def _shape_of(feed: Mapping[str, Any]) -> list[str]:
    arrays = [(name, value) for name, value in feed.items() if getattr(value, "ndim", 0)]
    return [f"{name}: {'x'.join(map(str, value.shape))}" for name, value in arrays[:1]]


def _mostly_finite(outputs: Outputs) -> bool:
    for values in map(flatten, outputs.values()):
        if is_float(values.dtype) and 10 * np.count_nonzero(np.isnan(values)) > values.size:
            return False
    return True
