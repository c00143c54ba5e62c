"""What the search needs to know of a precision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

if TYPE_CHECKING:
    from onnxfuse.shrink.switches import Switchboard


@dataclass(frozen=True)
class Form:
    """One way to hold a weight or to run a node."""

    name: str
    gain: float  # over the wide form, in the mode's own unit
    noise: float = 1.0  # the error that it causes, as a share of that of the item's narrowest form


@dataclass(frozen=True, eq=False)
class Item:
    """A weight or a node that can be narrowed."""

    name: str
    forms: tuple[Form, ...]  # each narrower than the one before
    readers: tuple[ir.Node, ...]  # the nodes whose results it changes first
    wide: str = "float32"


# The form of each item that is narrowed.
Selection = Mapping[Item, Form]


class Mode:
    """A precision, applied to one model, which it never changes."""

    unit = "weight"
    # How much of the budget the search spends. The rest is for inputs that it has not seen.
    spent_share = 0.85
    why_nothing = "the model has no large constant weight that is wider, outside quantized ops"

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.items: Sequence[Item] = ()
        # What the policy keeps wide whatever the budget, and in which form.
        self.excluded: dict[str, str] = {}

    def attempts(self) -> Iterator[Selection]:
        """The selections to try before any search. The last has each item in its narrowest form."""
        yield {item: item.forms[-1] for item in self.items}

    def build(self, selection: Selection) -> ir.Model:
        raise NotImplementedError

    def wire(self, board: Switchboard) -> None:
        """Put the narrowest form of each item behind its switch."""
        raise NotImplementedError

    def as_measured(self, path: Path) -> AbstractContextManager[Path]:
        """The file to run in order to learn the error of the one at `path`."""
        return nullcontext(path)

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        return []
