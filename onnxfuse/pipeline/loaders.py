"""Which outputs the loader of a published folder reads, by the files beside the model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxfuse.errors import InputError
from onnxfuse.signature.config import find_beside, read_json

_GENAI = "onnxruntime-genai"
# The first file that is there names the loader.
_LOADERS = {
    "genai_config.json": _GENAI,
    "modules.json": "sentence-transformers",
    "sentence_bert_config.json": "sentence-transformers",
    "config_sentence_transformers.json": "sentence-transformers",
    "model_index.json": "optimum",
    "config.json": "optimum or transformers.js",
}
_TIMESTAMPS = "transformers.js, for word timestamps"


def readers(home: Path | None, is_attention_map: Mapping[str, bool]) -> dict[str, str]:
    """For each of these outputs that a loader reads, who that is.

    Which outputs a loader reads depends on its task and its release, so it is taken to read all,
    except for the attention maps that no configuration asks for.
    """
    loader = next((who for name, who in _LOADERS.items() if find_beside(home, name)), None)
    listed = list(_listed_outputs(_settings(home, "genai_config.json")))
    is_aligned = any(
        _settings(home, name).get("alignment_heads")
        for name in ("generation_config.json", "config.json")
    )
    found = {}
    for name, is_map in is_attention_map.items():
        if any(each.fullmatch(name) for each in listed):
            found[name] = _GENAI
        elif is_map and is_aligned and "cross" in name:
            found[name] = _TIMESTAMPS
        elif loader and not is_map:
            found[name] = loader
    return found


def _settings(home: Path | None, name: str) -> dict[str, Any]:
    """No loader gets anywhere with a broken file, so that asks for nothing."""
    try:
        return read_json(path) if (path := find_beside(home, name)) else {}
    except InputError:
        return {}


def _listed_outputs(settings: dict[str, Any]) -> Iterator[re.Pattern[str]]:
    """Each model of a genai_config.json lists its outputs, with %d for the layer."""
    pending: list[tuple[Any, bool]] = [(settings, False)]
    for item, is_output in pending:
        if isinstance(item, dict):
            pending += ((value, is_output or key == "outputs") for key, value in item.items())
        elif isinstance(item, list):
            pending += ((value, is_output) for value in item)
        elif isinstance(item, str) and is_output:
            yield re.compile(r"\d+".join(map(re.escape, item.split("%d", 1))))
