"""A pair of edited copies. The check edits them without the engine, so it shares no fault of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files import load_model, stage_model

# Changes a model in place. False if the model has no such form.
Edit = Callable[[ir.Model], bool]


@dataclass(frozen=True)
class Variant:
    """Equal variants have the same copy of the original, which then serves every candidate."""

    purpose: str  # as a line of progress
    original: Edit = field(compare=False)
    candidate: Edit = field(default=lambda _: True, compare=False)
    outputs: tuple[str, ...] = ()  # those to compare, beside the ones that the edit adds
    settings: Hashable = None  # what else the edit of the original depends on

    @contextmanager
    def staged_original(self, path: Path) -> Iterator[Path | None]:
        model = load_model(path).model
        if not self.original(model):
            yield None
            return
        with stage_model(model, None) as staged:
            yield staged.path
