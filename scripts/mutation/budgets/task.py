"""What a task is: labelled data, a network for it, its metric, and the budget that a user gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from scripts.mutation.budgets import damage
from scripts.mutation.budgets.damage import Damage
from scripts.mutation.budgets.network import Feed, Network, Outputs

ALLOWANCE = 0.05
SURE = 8.0  # the gap between the logits that a network is fitted to


@dataclass(frozen=True)
class Labelled:
    feeds: list[Feed]
    targets: np.ndarray  # what `raw` should be
    truth: Any  # the right answers, in the form of `Task.answers`


class Task(ABC):
    """A subclass draws its world, such as the look of each class, when it is made."""

    name: str
    network: Network
    damages: ClassVar[dict[str, Damage]]  # besides those of any model
    kinds: ClassVar[dict[str, str]]  # what its user knows of the outputs
    budget: ClassVar[dict[str, float]] = {"min_top1": 1 - ALLOWANCE}
    examples: int  # how many `verify` gets

    @abstractmethod
    def __init__(self, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Labelled: ...

    @abstractmethod
    def answers(self, outputs: Outputs, feeds: list[Feed]) -> Any:
        """What a program makes of the outputs."""

    @abstractmethod
    def score(self, answers: Any, truth: Any) -> float: ...

    def likeness(self, answers: Any, original: Any) -> float:
        """1 if the answers are the original's. Errors that cancel in `score` show here."""
        return self.score(answers, original)


def damages_of_labels(positions: int, lost: int, confused: tuple[int, int]) -> dict[str, Damage]:
    """For a label at each position, where label 0 is the background."""
    return {
        "background preferred": damage.shifted(0, 2 * SURE),
        "background avoided": damage.shifted(0, -SURE),
        "one label lost": damage.shifted(lost, -2 * SURE),
        "two labels confused": damage.confused(*confused),
        "flatter scores": damage.scaled(slice(None), 0.2),
        "blind at the end": damage.blind_at_the_end(positions, 0, 3 * SURE),
    }


def noisy(clean: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
    return (clean + rng.normal(size=clean.shape) * spread).astype(np.float32)


def directions(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Rows of length 1 at right angles, so that no seed makes two classes alike."""
    return np.linalg.qr(rng.normal(size=(size, count)))[0].T
