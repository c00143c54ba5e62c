"""A fact about a model, with where it comes from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

T = TypeVar("T")

# An experiment runs the original. A guess goes by a name, or by what is usual.
Source = Literal["user", "graph", "config", "experiment", "guess"]


@dataclass(frozen=True)
class Known(Generic[T]):
    value: T
    source: Source

    @property
    def shown(self) -> T | None:
        """The value, unless it is a guess. Only this may hide anything from a comparison."""
        return None if self.source == "guess" else self.value
