"""The files that are published with a model: its configuration, tokenizer and preprocessor."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

from onnxfuse.errors import InputError
from onnxfuse.verify.inputs.shapes import axis_key
from onnxfuse.verify.inputs.survey import Input
from onnxfuse.verify.interface import Dim

Example = TypeVar("Example")

BATCH = 8
# What exporters call a dimension -> what configurations call it
_SETTINGS = {
    **dict.fromkeys(["kv_cache_dim", "head_dim", "head_size"], ("head_dim", "head_size", "d_kv")),
    "feature_size": ("num_mel_bins", "feature_size"),
    "hidden_size": ("hidden_size", "d_model", "n_embd"),
    "num_heads": ("num_key_value_heads", "num_attention_heads"),
}


def find_beside(home: Path | None, name: str) -> Path | None:
    """A file in the model's folder, or one folder up."""
    folders = (home, home.parent) if home else ()
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def named_or_beside(
    named: Path | None, home: Path | None, name: str, flag: str, source: Path
) -> Path:
    if named and named.is_dir():
        named = named / name
    if named and not named.is_file():
        raise InputError(f"{flag} {named}: no such file")
    if (found := named or find_beside(home, name)) is None:
        raise InputError(
            f"{source} needs a {name}, and there is none beside the model or one folder up; "
            f"name one with {flag}"
        )
    return found


def need_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "pillow" if module.startswith("PIL") else module
        raise InputError(
            f"--inputs needs {package} for {extra}; run: pip install 'onnxfuse[{extra}]'"
        ) from error


def in_batches(
    examples: Sequence[Example], shape: tuple[Dim, ...] | None, *, can_batch: bool
) -> Iterator[Sequence[Example]]:
    """A batch of a fixed size is filled up with its own examples."""
    fixed = shape[0] if shape and isinstance(shape[0], int) else None
    size = fixed or (BATCH if can_batch else 1)
    for start in range(0, len(examples), size):
        batch = examples[start : start + size]
        yield list(islice(cycle(batch), fixed or len(batch)))


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return found


def read_settings(home: Path | None) -> dict[str, int]:
    """The sizes in the configuration. They are only hints, so a broken file gives none."""
    settings: dict[str, int] = {}
    for name in ("genai_config.json", "config.json"):
        try:
            tables = [read_json(path)] if (path := find_beside(home, name)) else []
        except InputError:
            continue
        for table in tables:  # The outer ones win, and the list grows by the inner ones.
            tables += (each for each in table.values() if isinstance(each, dict))
            sizes = {key: n for key, n in table.items() if type(n) is int and 0 < n < 1 << 20}
            settings = sizes | settings
    if width := settings.get("hidden_size", 0) // settings.get("num_attention_heads", 1 << 20):
        settings.setdefault("head_dim", settings.get("head_size", width))
    return settings


def configured_dims(settings: dict[str, int], inputs: list[Input]) -> dict[str, int]:
    """Sizes for the dimensions that the graph leaves open, and the configuration does not."""
    dims = {}
    for item in inputs:
        for axis, dim in enumerate(item.shape or ()):
            if isinstance(dim, int) or axis == item.cache_axis:
                continue
            is_head = item.cache_axis and axis == len(item.shape or ()) - 1 == 3
            name = "head_dim" if is_head else dim or ""
            is_length = "length" in name or "batch" in name
            for key in () if is_length else _SETTINGS.get(name, (name,)):
                if key in settings:
                    dims[dim or axis_key(item.name, axis)] = settings[key]
                    break
    return dims
