"""One set of inputs, and the recipes that invented ones follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Case:
    label: str
    feed: Mapping[str, Any]
    # Unlike what the model is used for, so it counts only where the original stays finite, and
    # never against an error budget.
    probe: bool = False
    # In a generation: for each input of the cache, the output of the step before that renews it.
    cache: Mapping[str, str] = field(default_factory=dict)
    after: Case | None = None
    # Where each row was read from. Any further rows only fill a batch of a fixed size.
    origins: tuple[str, ...] = ()
    is_given: bool = False  # by the user, or made from what the user gave
    unused: tuple[str, ...] = ()  # the arrays of its file that are for no input
    note: str = ""  # on how it was read, for the report
    # From the outputs of another model. Names link the two, so invented inputs are checked too.
    is_derived: bool = False

    @property
    def size(self) -> int:
        return sum(each.size for each in self.feed.values() if isinstance(each, np.ndarray))


@dataclass(frozen=True, eq=False)
class Call(Case):
    """What the user's program fed the model once."""

    is_given: bool = True


class Mark(NamedTuple):
    """A place on the scale of one column of an input."""

    input: str
    layout: tuple[int, ...]  # of its columns, which broadcasts to the input's shape
    column: int
    centre: float = 0.0
    spread: float = 0.0


@dataclass(frozen=True)
class Recipe:
    """What one invented case is meant to exercise."""

    turn: int  # picks among alternatives, such as the values that an input is compared with
    batch: int
    length: int
    past: int = 0
    padding: Literal["no", "right", "left", "scattered", "total"] = "no"
    scale: float = 1.0  # of floating-point values
    shift: float = 0.0
    planted: tuple[float, ...] = ()  # exact values that half of the elements take
    marks: tuple[Mark, ...] = ()  # each element of their columns lies at one of them
    rows: tuple[int, ...] = ()  # of a table, that its indices must include
    reach: int = 0  # integers that have no role are drawn from -reach to reach
    # Which dimension is made long: one of the lengths by its number, the batch or the cache.
    long: tuple[int | Literal["batch", "past"], int] | None = None
    flags: bool | None = None  # the value of every single boolean
    probe: bool = False
    purpose: str = ""  # for the label

    @property
    def feeds_optional_inputs(self) -> bool:
        return self.turn % 2 == 1


# Sizes within a recipe differ, so that a mix-up of two axes shows. The first is the one that
# most models accept, because the sizes that a model needs are searched for with it.
PARITY_RECIPES = (
    Recipe(0, batch=1, length=7, past=5),
    Recipe(1, batch=2, length=11, past=0, padding="right"),
    Recipe(2, batch=3, length=5, past=4, padding="left"),
    Recipe(3, batch=1, length=1, past=6),
    Recipe(4, batch=2, length=34, past=3, padding="scattered"),
)
BENCH_RECIPE = Recipe(0, batch=1, length=128)
