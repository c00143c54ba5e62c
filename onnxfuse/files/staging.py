"""Writes a model beside its destination, and moves it into place once it has been checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files.access import Access
from onnxfuse.files.destination import check_replaceable
from onnxfuse.files.earlier import is_equal
from onnxfuse.files.guard import Guard
from onnxfuse.files.links import entries_on_the_way, entry, real_path
from onnxfuse.files.load import SourceFiles, source_files
from onnxfuse.files.scratch import claim, move, scratch_folder, writing
from onnxfuse.files.stale import remove_stale_weights
from onnxfuse.files.write import write_model

_STAGED_NAME = "model.onnx"


class Staged:
    """A model that is on disk, whole, but not yet at its destination."""

    def __init__(
        self, path: Path, weights: list[Path], destination: Path | None, sources: SourceFiles
    ) -> None:
        self.path = path  # the destination, once published
        self.weights = weights
        self.external = bool(weights)
        self.size = sum(file.stat().st_size for file in (path, *weights))
        # After publishing in place: the input's weight files, which the output does not use.
        self.left_behind: list[Path] = []
        self._destination = destination
        self._sources = sources

    def publish(self, guard: Guard | None = None) -> None:
        """Moves the files into place. At every moment the old output or the new one is whole.

        No runtime may have them open. `guard` is for a run that reads more than this model.
        """
        destination, source = self._destination, self._sources.path
        if destination is None:
            raise ValueError("this model was staged without a destination")
        guard = guard or Guard([source] if source else [])
        guard.check_model(destination)
        in_place = source is not None and entry(destination) in entries_on_the_way([source])
        access = _access(self._sources)
        try:
            with writing(destination), ExitStack() as stack:
                access.settle(self.path, replacing=destination)
                for index, file in enumerate(self.weights):
                    final = destination.parent / file.relative_to(self.path.parent)
                    final.parent.mkdir(parents=True, exist_ok=True)
                    if not is_equal(file, final):
                        guard.check(final)
                    access.settle(file, replacing=destination)
                    # Or another run would take it for stale before the model names it.
                    stack.enter_context(claim(file, later=final))
                    self.weights[index] = move(file, final)
                self.path = move(self.path, destination)
        finally:
            # The old weights if that worked, and the new ones if it did not.
            is_replaced = in_place and self.path == destination
            remove_stale_weights(destination, partial(guard.read_through, in_place=is_replaced))
        if in_place:
            used = [real_path(file) for file in self.weights]
            self.left_behind = [p for p in self._sources.weights if p not in used and p.exists()]


def _access(sources: SourceFiles) -> Access:
    """Each file gets the limits of all, since weights move between a model and its other files."""
    return Access.of([sources.path, *sources.weights] if sources.path else [])


@contextmanager
def stage_model(
    model: ir.Model,
    destination: Path | None,
    *,
    external_data: bool = False,
    weights_names: Sequence[Path] = (),
    sources: SourceFiles | None = None,
) -> Iterator[Staged]:
    """Writes `model` where it can be run, and removes it again unless it is published.

    Weights go to a file of their own if `external_data` is set or the model is past 2 GB. With
    `weights_names` they would replace any files of those names, so that is for a new folder only.
    """
    sources, access = sources or source_files(model), Access()
    if destination:
        check_replaceable(destination)
        if sources.path:
            access = _access(sources) & Guard([sources.path]).folder_access(destination)
    with scratch_folder(destination, access) as folder:
        path = folder / _STAGED_NAME
        with writing(destination or f"to {folder.parent}"):
            name = destination.name if destination else _STAGED_NAME
            weights = write_model(model, path, name, external=external_data, names=weights_names)
        yield Staged(path, weights, destination and destination.absolute(), sources)
