"""The files that are published with a model: its configuration, tokenizer and preprocessor."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfuse.errors import InputError


def find_beside(home: Path | None, name: str) -> Path | None:
    """A file in the model's folder, or one folder up."""
    folders = (home, home.parent) if home else ()
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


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


def read_hints(home: Path | None, name: str) -> dict[str, Any]:
    """A file beside the model that nobody asked for, so a broken one says nothing."""
    try:
        return read_json(path) if (path := find_beside(home, name)) else {}
    except InputError:
        return {}


def read_settings(home: Path | None) -> dict[str, int]:
    """The sizes in the configuration. They are only hints, so a broken file gives none."""
    settings: dict[str, int] = {}
    for name in ("genai_config.json", "config.json"):
        tables = [read_hints(home, name)]
        for table in tables:  # The outer ones win, and the list grows by the inner ones.
            tables += (each for each in table.values() if isinstance(each, dict))
            sizes = {key: n for key, n in table.items() if type(n) is int and 0 < n < 1 << 20}
            settings = sizes | settings
    if width := settings.get("hidden_size", 0) // settings.get("num_attention_heads", 1 << 20):
        settings.setdefault("head_dim", settings.get("head_size", width))
    return settings


@dataclass(frozen=True)
class Labelling:
    """What a configuration says of the model's classes."""

    counts: frozenset[int] = frozenset()  # of its labels, and of its vocabulary
    are_independent: bool = False  # Several labels may hold at once.
    is_regression: bool = False


def read_labelling(home: Path | None) -> Labelling:
    config = read_hints(home, "config.json")
    problem, labels = config.get("problem_type"), config.get("id2label")
    names = list(labels.values()) if isinstance(labels, dict) else []
    # transformers gives every model labels with these names, whatever it is for.
    is_meant = "Classification" in str(config.get("architectures")) or any(
        not str(name).startswith("LABEL_") for name in names
    )
    counts = {len(names) or 2} if is_meant and problem != "regression" else set()
    counts |= {n for n in [config.get("vocab_size")] if type(n) is int}
    return Labelling(
        frozenset(n for n in counts if n > 1),
        problem == "multi_label_classification",
        problem == "regression",
    )
