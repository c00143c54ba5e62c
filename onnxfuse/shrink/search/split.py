"""Divides the examples into those that guide the search and those that only test its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxfuse.data.case import Case
from onnxfuse.data.examples import Examples
from onnxfuse.data.original import Original
from onnxfuse.run.values import Array, is_float


class Split:
    def __init__(self, original: Original) -> None:
        usual = [case for case in original.accepted.cases if not case.probe]
        # They have too few rows to guide the search, but every file is judged on them too.
        self.generated = [case for case in usual if case.cache]
        self.given = any(case.is_given for case in usual)

        def examples(cases: list[Case]) -> Examples:
            return Examples.of(cases, original.confirmed.batch)

        every = examples([case for case in usual if not case.cache])
        # The copy of a fitted example would pass for an unseen one.
        own = every.distinct(original.confirmed) if self.given else every
        self.has_repeats = len(own) < len(every)
        # Invented inputs are unlike real ones, so they judge only beside a single real example.
        self.invented = not self.given or len(own) < 2
        can_split = bool(original.given) and len(own) > 1
        further = [] if can_split else original.held_out
        if can_split:
            self.searched, self.held_out = own.split()
        elif self.given:
            self.searched, self.held_out = own | examples(further[1::2]), examples(further[::2])
        else:
            self.searched, self.held_out = own, examples(further)
        # The order is fixed, since a random op's numbers depend on the runs before it.
        self.cases = [*every.cases, *further, *self.generated]

    def to_calibrate_on(self, spoilt: Examples) -> Examples:
        """Without `spoilt`, and without NaN among the inputs: one would spoil every range."""

        def is_sound(case: Case, rows: Array) -> Array:
            sound, batch = ~np.isin(rows, spoilt.rows.get(case, ())), self.searched.batch
            for name, value in case.feed.items():
                if isinstance(value, np.ndarray) and is_float(value.dtype):
                    is_missing = ~(value < np.inf)
                    if batch and name in batch.inputs:
                        by_row = np.moveaxis(is_missing, batch.inputs[name], 0)[rows]
                        sound &= ~by_row.any(axis=tuple(range(1, value.ndim)))
                    else:
                        sound &= not is_missing.any()
            return sound

        return self.searched.where(is_sound) or self.searched

    def learn(self, fails: Callable[[Examples], bool]) -> Examples | None:
        """Hand the search the held-out examples of a case that fails, unless they are the last."""
        for own in self.held_out.by_case() if len(self.held_out.cases) > 1 else ():
            if fails(own):
                self.searched |= own
                rest = {c: rows for c, rows in self.held_out.rows.items() if c not in own.rows}
                self.held_out = replace(self.held_out, rows=rest)
                return own
        return None
