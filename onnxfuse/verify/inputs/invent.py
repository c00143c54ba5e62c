"""Searches for inputs that a model accepts, and that reach all of its branches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np

from onnxfuse.errors import InputError
from onnxfuse.options import RunOptions
from onnxfuse.verify.comparison import flatten, is_float
from onnxfuse.verify.failure import Failure
from onnxfuse.verify.inputs.case import PARITY_RECIPES, Case, Recipe
from onnxfuse.verify.inputs.given import bound_dims
from onnxfuse.verify.inputs.shapes import TIES, Shapes, choose_shapes, unequal_shapes
from onnxfuse.verify.inputs.survey import Survey
from onnxfuse.verify.inputs.values import STYLES, Filler, Style
from onnxfuse.verify.runner import Feed, Outputs

Execute = Callable[[Feed], Outputs | Failure]
Trial = tuple[Case, Outputs]

# Tried in turn when short inputs are refused: usual sizes of images, then of audio.
COMMON_SIZES = (32, 64, 224, 256, 512, 4000, 16000)
MOST_REFUSALS = 200
MOST_CRASHES = 3
MOST_UNEQUAL = 3
MOST_ELEMENTS = 1 << 22  # in an input whose size we chose
MOST_DECLARED_ELEMENTS = 1 << 30  # in one whose size the model or the user chose
COSTLY_ELEMENTS = 100_000  # from here on, fewer and smaller batches are run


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
    ) -> None:
        """`given` holds the inputs that the user supplied; `stream` picks other random values."""
        self.refusal: Failure | None = None  # the first, which is on the most natural input
        self.dropped = 0  # recipes for which nothing was accepted
        self._costly = False
        self._survey, self._options, self._execute = survey, options, execute
        self._given = dict(given or {})
        ports = [item.port for item in survey.inputs]
        self._pinned = {**options.dims, **bound_dims(ports, self._given)}
        self._stream = stream
        self._sizes = self._size_ladder()
        self._refusals = self._crashes = 0
        self._gave_up = False
        self._kept = 0

    def invent(self, recipes: Sequence[Recipe] = PARITY_RECIPES) -> list[Trial]:
        trials: list[Trial] = []
        for recipe in recipes:
            if self._costly:
                if recipe.turn > 1 + any(item.is_mask for item in self._survey.inputs):
                    break
                recipe = replace(recipe, batch=min(recipe.batch, 2))
            if trial := self.follow(recipe):
                trials.append(trial)
            else:
                self.dropped += 1
            if trials and not self._survey.inputs:
                break
        return trials + self._unequal() if trials and not self._given else trials

    def _unequal(self) -> list[Trial]:
        """A name does not make two axes equally long. Most models rightly refuse these."""
        recipe, trials = PARITY_RECIPES[1], list[Trial]()
        _, shapes, style = next(self._readings(recipe))
        for each in islice(unequal_shapes(self._survey.inputs, shapes, self._pinned), MOST_UNEQUAL):
            case = self._case(replace(recipe, padding="no"), each, style)
            result = self._execute(case.feed)
            if not isinstance(result, Failure) and _mostly_finite(result):
                trials.append(
                    (Case("invented input with unequal axes of one name", case.feed), result)
                )
        return trials

    def branch_recipes(self) -> list[Recipe]:
        """Further recipes, each of which pushes conditions another way."""
        thresholds = self._survey.thresholds[:4]
        changes: list[dict[str, Any]] = [
            {"shift": 3.0},
            {"shift": -3.0},
            *({"shift": t + side, "scale": 0.1} for t in thresholds for side in (1, -1)),
            *({"length": int(t) + side} for t in thresholds if 1 < t <= 1024 for side in (0, 1)),
            *({"batch": int(t) + side} for t in thresholds if 1 < t <= 16 for side in (0, 1)),
            {"scale": 30.0},
            {"scale": 0.01},
            {"scale": 0.0},
            {"batch": 1, "length": 1},
        ]
        turns = enumerate(changes, len(PARITY_RECIPES))
        recipes = [replace(Recipe(turn, 2, 6, 3), **change) for turn, change in turns]
        return recipes[:2] if self._costly else recipes

    def follow(self, recipe: Recipe) -> Trial | None:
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
            # Outputs full of NaN would agree with nearly anything.
            if _mostly_finite(result):
                return self._keep(case, result)
            fallback = fallback or (case, shapes, result)
        return self._keep(fallback[0], fallback[2]) if fallback else None

    def _keep(self, case: Case, outputs: Outputs) -> Trial:
        if not self._kept:
            fed = [item.name for item in self._survey.inputs if not item.cache_axis]
            elements = sum(flatten(case.feed.get(name)).size for name in fed)
            self._costly = elements >= COSTLY_ELEMENTS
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

    def _size_ladder(self) -> list[int | None]:
        survey = self._survey
        # Twice the stride leaves more than one position in the deepest layer.
        first = max(2 * survey.stride, 8) if survey.stride > 1 else None
        if first and any(len(item.shape or ()) >= 4 for item in survey.inputs):
            first = min(first, 64)
        return list(dict.fromkeys([*survey.table_sizes, first, None, *COMMON_SIZES]))

    def _readings(self, recipe: Recipe) -> Iterator[tuple[int | None, Shapes, Style]]:
        """The distinct ways to follow a recipe, from the most telling to the most cautious."""
        seen: list[dict[str, tuple[int, ...]]] = []
        for size, batch, ties in product(self._sizes, (recipe.batch, 1), TIES):
            inputs = self._survey.inputs
            shapes = choose_shapes(inputs, replace(recipe, batch=batch), ties, size, self._pinned)
            largest = max(map(math.prod, shapes.of.values()), default=0)
            if largest > MOST_DECLARED_ELEMENTS and not seen:
                raise InputError(f"an input of {largest:,} elements is too large to invent")
            if shapes.of not in seen and (largest <= MOST_ELEMENTS or not seen):
                seen.append(shapes.of)
                yield from ((size, shapes, style) for style in STYLES)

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
        return Case(f"{label} ({', '.join(details)})" if details else label, feed | self._given)


def _shape_of(feed: Mapping[str, Any]) -> list[str]:
    arrays = [(name, value) for name, value in feed.items() if getattr(value, "ndim", 0)]
    return [f"{name}: {'x'.join(map(str, value.shape))}" for name, value in arrays[:1]]


def _mostly_finite(outputs: Outputs) -> bool:
    for values in map(flatten, outputs.values()):
        if is_float(values.dtype) and 10 * np.count_nonzero(np.isnan(values)) > values.size:
            return False
    return True
