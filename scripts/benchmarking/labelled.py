"""Reads the labelled sets with none of onnxfuse's code. docs/benchmarks.md has their layout."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from benchmarking.timing import Feed

SIDE = 224
Text = str | tuple[str, str]


def table(data: Path, name: str, split: str) -> list[dict[str, str]]:
    with (data / name / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tokenized(folder: Path, texts: Sequence[Text], batch: int = 16) -> list[Feed]:
    """In the given order, each batch padded to its longest text, as requests reach a service."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    feeds = []
    for start in range(0, len(texts), batch):
        rows = [tokenizer.encode(each, padding=None) for each in texts[start : start + batch]]
        columns = {"input_ids": [row.ids for row in rows]}
        columns["attention_mask"] = [[1] * len(row.ids) for row in rows]
        if isinstance(texts[0], tuple):
            columns["token_type_ids"] = [row.type_ids for row in rows]
        feeds.append({name: _padded(own) for name, own in columns.items()})
    return feeds


def _padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """With zeros, as all of these BERT models want."""
    longest = max(map(len, rows))
    return np.array([[*row, *[0] * (longest - len(row))] for row in rows], np.int64)


def cropped(folder: Path, file: Path) -> Feed:
    """The photos' shorter edge is 256 already."""
    steps = json.loads((folder / "preprocessor_config.json").read_text("utf-8"))
    with Image.open(file) as photo:
        left, top = ((edge - SIDE) // 2 for edge in photo.size)
        scaled = np.asarray(photo.convert("RGB").crop((left, top, left + SIDE, top + SIDE))) / 255
    pixels = ((scaled - steps["image_mean"]) / steps["image_std"]).transpose(2, 0, 1)
    return {"pixel_values": np.ascontiguousarray(pixels[None], np.float32)}
