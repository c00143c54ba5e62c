"""Divides the inputs into those that guide the search and those that only test its result."""

from __future__ import annotations

from collections.abc import Callable

from onnxfuse.data.case import Case
from onnxfuse.parity.reference import Reference

_HELD_OUT_EVERY = 3


class Cases:
    def __init__(self, reference: Reference) -> None:
        self._reference, own = reference, [case for case in reference.cases if not case.cache]
        # They have too few rows to guide the search, but every file is judged on them too.
        self.generated = [case for case in reference.cases if case.cache]
        self.given = given = reference.has_given_cases
        # Invented inputs are unlike real ones, so they judge only where too few real ones exist.
        self.invented = not given or len(own) < 2
        if not self.invented:
            self.held_out = own[::-_HELD_OUT_EVERY][::-1]
            self.searched = [case for case in own if case not in self.held_out]
        elif given:
            further = reference.held_out_cases()
            self.searched, self.held_out = own + further[1::2], further[::2]
        else:
            self.searched, self.held_out = own, reference.held_out_cases()
        # The order is fixed, since a random op's numbers depend on the runs before it.
        self.all = [*self.searched, *self.held_out, *self.generated]

    def learn(self, fails: Callable[[Case], bool]) -> Case | None:
        """Hand the search a held-out input that fails, as long as another is left to test with."""
        spare = self._reference.held_out_cases() if len(self.held_out) == 1 else []
        spare = [case for case in spare if case not in self.all]
        case = next(filter(fails, self.held_out), None) if len(self.held_out + spare) > 1 else None
        if case is not None:
            self.searched.append(case)
            self.held_out = [other for other in self.held_out if other is not case] + spare
            self.all += spare
            self.invented |= bool(spare)
        return case
