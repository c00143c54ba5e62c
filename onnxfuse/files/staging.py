"""Writes a model beside its destination, and moves it into place once it has been checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files.destination import check_replaceable, settle
from onnxfuse.files.load import SourceFiles, source_files
from onnxfuse.files.scratch import claim, scratch_folder, writing
from onnxfuse.files.stale import remove_stale_weights
from onnxfuse.files.weights import real_path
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

    def publish(self) -> None:
        """Moves the files into place. At every moment the old output or the new one is whole."""
        destination = self._destination
        if destination is None:
            raise ValueError("this model was staged without a destination")
        in_place = self._is_input(destination)
        try:
            with writing(destination), ExitStack() as stack:
                settle(self.path, like=destination)
                for index, file in enumerate(self.weights):
                    settle(file, like=destination)
                    # Or another run would take it for stale before the model names it.
                    stack.enter_context(claim(file))
                    final = destination.parent / file.relative_to(self.path.parent)
                    final.parent.mkdir(parents=True, exist_ok=True)
                    self.weights[index] = file.replace(final)
                self.path = self.path.replace(destination)
        finally:
            # The old weights if that worked, and the new ones if it did not.
            replaced = in_place and self.path == destination
            remove_stale_weights(destination, keep=() if replaced else self._sources.weights)
        if in_place:
            used = [real_path(file) for file in self.weights]
            self.left_behind = [p for p in self._sources.weights if p not in used and p.exists()]

    def _is_input(self, destination: Path) -> bool:
        source = self._sources.path
        if source is None:
            return False
        return (
            real_path(source.parent) / source.name
            == real_path(destination.parent) / destination.name
        )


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
    if destination:
        check_replaceable(destination)
    with scratch_folder(destination) as folder:
        path = folder / _STAGED_NAME
        with writing(destination or f"to {folder.parent}"):
            name = destination.name if destination else _STAGED_NAME
            weights = write_model(model, path, name, external=external_data, names=weights_names)
        sources = sources or source_files(model)
        yield Staged(path, weights, destination and destination.absolute(), sources)
