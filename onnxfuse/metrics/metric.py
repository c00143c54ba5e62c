"""What a budget is made of. The search and the verdict read the same objects."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxfuse.metrics.results import Output, Results
from onnxfuse.run.values import Array

# The worst of some examples is not the worst of all, so a search keeps below this much of a limit.
MARGIN = 0.92

_MOST_GROWTH = 4.0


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
    # For a fitted file: a share has a margin of one standard error, and a worst case its growth.
    fitted_strain: float | None = None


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
    return round(float(loss / allowed), 9) if allowed > 0 else math.inf


def growth_of_worst(errors: Array) -> float:
    """How many times as large the worst error would be among ten times as many examples.

    A pruned channel hurts only the few inputs that need it, so the tail is taken for a power law.
    """
    worst, usual = float(errors.max()), float(np.median(errors))
    if not 0 < usual < worst < math.inf:
        return _MOST_GROWTH if worst > usual else 1.0
    return float(min((worst / usual) ** (1 / math.log10(max(len(errors) / 2, 10))), _MOST_GROWTH))
