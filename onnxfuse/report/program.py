"""What the user's own program made of a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple


class Change(NamedTuple):
    line: int  # in the original's run, or for a new line in the other
    before: str | None
    after: str | None


@dataclass
class ProgramResult:
    """Reports get posted, so no field holds the command or any text that it printed."""

    passed: bool
    message: str
    judged: bool  # False if it only supplied inputs, and had to run without failing
    flags: list[str] = field(default_factory=list)  # the budgets that it was held to
    lines: int | None = None  # that depend on the model, or changed
    same_lines: int | None = None
    changed_lines: list[int] = field(default_factory=list)
    score_before: float | None = None
    score_after: float | None = None
    # Of one run each: in the models' calls, or where those cannot be seen, in the whole program.
    seconds_before: float | None = None
    seconds_after: float | None = None
    timed_in_models: bool = False
    calls: int = 0
    recorded_calls: int = 0
    runs: int = 0
    notes: list[str] = field(default_factory=list)
    changes: InitVar[Sequence[Change]] = ()
    stderr: InitVar[Sequence[str]] = ()

    def __post_init__(self, changes: Sequence[Change], stderr: Sequence[str]) -> None:
        # These are no fields, so that they reach the terminal and no report.
        self.first_changes, self.last_words = list(changes), list(stderr)
