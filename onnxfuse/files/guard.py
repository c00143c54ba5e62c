"""The one guard that every write passes: a run never replaces what it reads."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxfuse.errors import InputError
from onnxfuse.files.access import Access
from onnxfuse.files.links import (
    entries_on_the_way,
    entry,
    identity,
    is_same,
    leads_to_file,
    leads_to_folder,
    real_path,
)
from onnxfuse.files.readers import is_binary_model, reader_of, weights_named_by
from onnxfuse.files.walking import files_below, files_near
from onnxfuse.options import StrPath

# The options that name files. What the first ones hold can show in a report or a failing input.
_DATA = ("inputs", "expect", "patterns")
_TOOLS = ("tokenizer", "preprocessor", "custom_op_libraries", "runtime_pythons")
# These are read unasked, from a model's folder or the one above it.
_BESIDE = (
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Guard:
    """Knows what one run reads. It looks only once a write would replace something."""

    def __init__(
        self,
        models: Iterable[StrPath | onnx.ModelProto],
        options: Mapping[str, Any] | None = None,
        output: StrPath | None = None,
    ) -> None:
        """Each of `models` is a model or a folder of them. `options` has the fields of Options."""
        self._models = _paths(list(models))
        self._data = [path for name in _DATA for path in _paths((options or {}).get(name))]
        self._tools = [path for name in _TOOLS for path in _paths((options or {}).get(name))]
        self._output = Path(output) if output else None

    def check_model(self, path: Path) -> None:
        """For OUT, which may be the input model and nothing else that is in use."""
        if entry(path) is None:
            return
        if not any(is_same(path, model) for model in self._models):
            self.check(path)
        if not is_binary_model(path) and (reader := reader_of(path, files_near(path.parent))):
            raise InputError(f"cannot write {path}: it holds the weights of {reader}")

    def check(self, path: Path, *, in_place: bool = False) -> None:
        """For a file that the user did not name. `in_place` frees the input, which is OUT too."""
        if read := self.read_through(path, in_place=in_place):
            owner = self._weights.get(read)
            if owner is not None:
                raise InputError(f"cannot write {path}: it holds the weights of {owner}")
            what = "it" if read == path else f"it as {read}"
            raise InputError(f"cannot write {path}: this run reads {what}")

    def read_through(self, path: Path, *, in_place: bool = False) -> Path | None:
        """A file of this run that would change if `path` were replaced or removed."""
        if (own := entry(path)) is None:
            return None
        return self._flag_entries.get(own) or (None if in_place else self._input_entries.get(own))

    def check_side_file(self, path: Path, flag: str, is_earlier: Callable[[Path], bool]) -> None:
        """For a report or a failing input. `is_earlier` knows one that an earlier run left."""
        output, own = self._output, identity(path)
        named = [*self._models, *self._data, *self._tools, *([output] if output else [])]
        for other in [*named, *(self._weights if own else ())]:
            if is_same(path, other):
                raise InputError(f"{flag} {path} would overwrite {other}, which this command uses")
        rivals = [each for each in self._found if identity(each) == own] if own else []
        for rival in [*rivals, *self._rivals_in_output(path)]:
            if leads_to_file(rival) and not is_earlier(rival):
                raise InputError(f"{flag} {path} would take the place of {rival}")
        if own and leads_to_file(path) and not is_earlier(path):
            if is_binary_model(path):
                raise InputError(f"{flag} {path} would overwrite a model")
            for each in dict.fromkeys([path, real_path(path)]):
                if reader := reader_of(each, files_near(each.parent)):
                    raise InputError(f"{flag} {path} would overwrite the weights of {reader}")

    @cached_property
    def model_access(self) -> Access:
        return Access.of([*self._model_files, *self._weights])

    @cached_property
    def data_access(self) -> Access:
        """For a file that shows something of the models and of the data."""
        access = self.model_access & Access.of(self._data)
        shown = {*self._model_files, *(f for each in self._data for f in self._below(each))}
        for top in [*self._folders, *filter(leads_to_folder, self._data)]:
            inside = [file for file in shown if file.is_relative_to(top)]
            gates = {p for file in inside for p in file.parents if p.is_relative_to(top)}
            access &= Access.of(inside)
            for gate in gates:
                access &= Access.through(gate)
        return access

    def folder_access(self, path: Path) -> Access:
        """For the folders that are made on the way to `path`, beside the limit of its content."""
        access = Access()
        for model in self._models:
            home = model if model in self._folders else model.parent
            if not real_path(path).is_relative_to(real_path(home)):
                access &= Access.through(home)
        return access

    def _rivals_in_output(self, path: Path) -> Iterator[Path]:
        """The files that are, or will be, at that place of an output folder."""
        if self._output and self._folders:
            top = real_path(self._output)
            spelled = Path(os.path.abspath(path)), Path(os.path.abspath(self._output))  # noqa: PTH100
            for place, folder in (real_path(path), top), spelled:
                if folder in place.parents:
                    name = place.relative_to(folder)
                    yield from (each / name for each in [*self._folders, self._output])

    def _below(self, path: Path, skipped: Iterable[Path] = ()) -> list[Path]:
        return files_below(path, list(skipped)) if leads_to_folder(path) else []

    @cached_property
    def _folders(self) -> list[Path]:
        return list(filter(leads_to_folder, self._models))

    @cached_property
    def _in_folders(self) -> list[Path]:
        skipped = [self._output] if self._output else []
        return [file for folder in self._folders for file in self._below(folder, skipped)]

    @cached_property
    def _model_files(self) -> list[Path]:
        inside = (file for file in self._in_folders if file.suffix.lower() == ".onnx")
        return [*(each for each in self._models if each not in self._folders), *inside]

    @cached_property
    def _weights(self) -> dict[Path, Path]:
        """Each with its model."""
        return {path: model for model in self._model_files for path in weights_named_by(model)}

    @cached_property
    def _of_flags(self) -> list[Path]:
        named = [*self._data, *self._tools]
        return [*named, *(file for each in named for file in self._below(each))]

    @cached_property
    def _found(self) -> list[Path]:
        """What is read without having been named."""
        homes = {model.absolute().parent for model in self._model_files}
        choices = ((home / name, home.parent / name) for home in sorted(homes) for name in _BESIDE)
        beside = [own if os.path.lexists(own) else above for own, above in choices]
        return [*self._in_folders, *beside, *self._of_flags]

    @cached_property
    def _flag_entries(self) -> dict[Hashable, Path]:
        return entries_on_the_way(self._of_flags)

    @cached_property
    def _input_entries(self) -> dict[Hashable, Path]:
        return entries_on_the_way([*self._weights, *self._models, *self._found])


def _paths(given: object) -> list[Path]:
    """The files that the value of an option names. NAME=FILE names the second part."""
    if isinstance(given, list | tuple):
        return [path for each in given for path in _paths(each)]
    if not isinstance(given, str | os.PathLike) or not (text := os.fspath(given)) or "\0" in text:
        return []
    is_named = "=" in text and not os.path.lexists(text)
    return [Path(text.partition("=")[2] if is_named else text)]
