"""The files that are published with a model: its configuration, tokenizer and preprocessor."""

from __future__ import annotations

import json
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
