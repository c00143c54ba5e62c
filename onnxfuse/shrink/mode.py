"""What the search needs to know of a precision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import onnx_ir as ir

from onnxfuse.engine.workspace import Workspace
from onnxfuse.shrink.items import Copies, Item, Selection
from onnxfuse.shrink.switches import Switchboard
from onnxfuse.targets.finish import finished

_MOST_PROBES = 128


class Mode:
    """A precision, applied to one model, which it never changes."""

    unit = "weight"
    # Whether its last forms add far more error than gain, so that a search may do without them.
    may_be_wary = False
    # Whether its files are fitted to the examples. Its attempt is then only a first guess.
    is_fitted = False
    most_files = math.inf  # after its attempts
    own_strain = 0.0  # of a file in which nothing is selected
    # Items are measured on this many inputs: those on which narrowing does most harm.
    probed_cases = 2
    why_nothing = "the model has no large constant weight that is wider, outside quantized ops"

    def __init__(self, wide: Workspace) -> None:
        self.wide, self.model = wide, wide.model
        self.items: Sequence[Item] = ()
        self.work_per_example: float | None = None  # in multiplications
        # What the policy keeps wide whatever the budget, and in which form.
        self.excluded: dict[str, str] = {}

    def attempts(self) -> Iterator[Selection]:
        """The selections to try before any search. The last has each item in its narrowest form."""
        yield {item: item.forms[-1] for item in self.items}

    def trying(self, selection: Selection) -> str:
        return f"Trying {len(selection)} of {len(self.items)} {self.unit}s narrow"

    def work_kept(self, selection: Selection) -> float | None:
        """The share of the multiplications, if the mode removes some."""
        return None

    def groups(self) -> Iterator[Sequence[Item]]:
        """The items that are measured together, in one run of the model."""
        size = math.ceil(len(self.items) / _MOST_PROBES)
        return (self.items[start : start + size] for start in range(0, len(self.items), size))

    def build(self, selection: Selection) -> ir.Model:
        workspace, copies = self.wide.fork()
        self.narrow(selection, workspace, copies)
        return finished(workspace)

    def narrow(self, selection: Selection, workspace: Workspace, copies: Copies) -> None:
        """Rewrite a fork of the wide model."""
        raise NotImplementedError

    def wire(self, board: Switchboard) -> None:
        """Put the form of each item whose noise is 1 behind its switch."""
        raise NotImplementedError

    def as_measured(self, path: Path) -> AbstractContextManager[Path]:
        """The file to run in order to learn the error of the one at `path`."""
        return nullcontext(path)

    def notes(self, selection: Selection, result: ir.Model) -> list[str]:
        return []
