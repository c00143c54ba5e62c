"""What a budget is made of. The search and the verdict read the same objects."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from onnxfuse.metrics.results import Output, Results
from onnxfuse.run.values import Array

# The worst of some examples is not the worst of all, so a search keeps below this much of a limit.
MARGIN = 0.92


@dataclass(frozen=True)
class Reading:
    """A metric's figure over some examples."""

    value: float
    wording: str  # such as "97% of 240 examples agree"
    worst: int  # the number of the example that does most harm
    used: float  # the share of the limit; above 1 fails
    # As `used`, but without steps, growing as noise does, and with a margin for unseen examples.
    strain: float
    count: float | None = None  # what a share is taken of
    lower_bound: float | None = None  # of a share, at 95% confidence
    mean: float | None = None  # where the value is that of the worst example
    bold_strain: float | None = None  # of a share, with a margin of one standard error


class Metric(ABC):
    """One measure of one output. Without a limit it only informs."""

    name: ClassVar[str]
    # A guard closes a way past a budget, and is shown only when it is missed.
    is_guard: ClassVar[bool] = False

    def __init__(self, output: Output, limit: float | None) -> None:
        self.output, self.limit = output, limit

    @abstractmethod
    def marks(self, results: Results) -> Array:
        """A row of numbers for each example, which is all that is kept of the results."""

    @abstractmethod
    def read(self, marks: Array) -> Reading | None:
        """None if these examples say nothing."""

    def distance(self, results: Results) -> float | None:
        """A measure of harm that adds in squares, if one suits better than the L2 error."""
        return None

    @property
    def blindness(self) -> str | None:
        """Why a model that ignores its input would meet the limit on these examples."""
        return None

    def examples_needed(self, judged: float = 1.0) -> int | None:
        """How many it would take to tell that the limit holds on others, if these are too few.

        Only the share `judged` of them counts.
        """
        return None


def share_of(loss: float, allowed: float | None) -> float:
    if allowed is None or loss <= 0:
        return 0.0
    return round(loss / allowed, 9) if allowed > 0 else math.inf
