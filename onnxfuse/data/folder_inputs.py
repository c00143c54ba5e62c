"""Shares `--inputs` out among the models of a folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfuse.data.files.arrays import find_arrays, model_folders
from onnxfuse.data.given import given_cases
from onnxfuse.errors import InputError
from onnxfuse.options import RunOptions
from onnxfuse.signature.signature import Signature


def inputs_by_model(
    flags: Mapping[Path, RunOptions], signatures: Mapping[Path, Signature]
) -> dict[Path, list[Any]]:
    """Each model's flags hold all the sources. Raises InputError for one that no model takes."""
    shares: dict[Path, list[Any]] = {path: [] for path in flags}
    for source in next(iter(flags.values())).inputs:
        top = Path(source) if isinstance(source, str | os.PathLike) else None
        others = [source]
        if top and (folders := model_folders(top)):
            for folder in folders:
                shares[_owner(folder, top, flags)].append(folder)
            others = [path for path in find_arrays(top) if path.parent not in folders]
        for each in others:
            for path in _takers(each, flags, signatures):
                shares[path].append(each)
    return shares


def _owner(folder: Path, source: Path, models: Collection[Path]) -> Path:
    """The model whose path ends as the subfolder's does, and is the nearest to the top."""
    name = folder.relative_to(source).parts
    fitting = [path for path in models if path.absolute().parts[-len(name) :] == name]
    if not fitting:
        raise InputError(f"--inputs {source}: the folder has no model {Path(*name).as_posix()}")
    return min(fitting, key=lambda path: len(path.parts))


def _takers(
    source: Any, flags: Mapping[Path, RunOptions], signatures: Mapping[Path, Signature]
) -> list[Path]:
    """Arrays that one model uses in full do not go to another that would leave some out."""
    uses_all, refusals = {}, []
    for path, options in flags.items():
        cases = given_cases(replace(options, inputs=[source]), signatures[path], {}, path.parent)
        try:
            first = next(cases, None)
        except InputError as refusal:
            refusals.append(refusal)
        else:
            uses_all[path] = not (first and first.unused)
    if not uses_all:
        raise InputError(f"no model in the folder takes these --inputs: {refusals[0]}")
    return [path for path, is_whole in uses_all.items() if is_whole] or list(uses_all)
