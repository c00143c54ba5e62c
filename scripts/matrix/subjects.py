"""The models to run, each with a feed whose batch is 2 or more where the model allows it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from onnxfuse.options import RunOptions
from onnxfuse.parity.reference import Reference
from scripts.matrix.environments import Arrays
from tests.runtimes.forms import FLAGGED, FORMS, form

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    feed: Arrays
    flags: dict[str, Any] = field(default_factory=dict)


def forms(folder: Path, opset: int = 14, dtype: str = "float32") -> Iterator[Subject]:
    flagged = FLAGGED if dtype == "float32" else []
    for name, flags in (*((each, {}) for each in FORMS), *flagged):
        model, feed = form(name, opset, dtype)
        is_half = flags.get("precision") == "mixed-fp16"
        for mask in (x for x in feed.values() if x.dtype == np.int64 and is_half):
            mask[:, -1] = 1  # In float16, a row that is all padding depends on the runtime.
        path = folder / f"{name}-{opset}-{dtype}.onnx"
        onnx.save(model, path)
        title = " ".join((path.stem, *map(str, flags.values())))
        if "max_error" in flags:
            given = [feed, {name: -x for name, x in feed.items()}]
            flags = flags | {"inputs": given, "verify": True}
        yield Subject(title, path, feed, flags)


def examples(folder: Path) -> Iterator[Subject]:
    """The models that ship with the project, and the traps whose results are not random."""
    paths = sorted((ROOT / "models").glob("*.onnx"))
    for trap in sorted((ROOT / "tests" / "traps" / "models").glob("*.onnxtxt")):
        if "# compare: no" not in (text := trap.read_text(encoding="utf-8")):
            paths.append(folder / f"{trap.stem}.onnx")
            onnx.save(onnx.parser.parse_model(text), paths[-1])
    return (Subject(path.stem, path, _invented(path)) for path in paths)


def corpus(folder: Path) -> Iterator[Subject]:
    """What corpus.py or deployed_corpus.py built."""
    for path in sorted(folder.rglob("*.onnx")):
        top = path.relative_to(folder).parts[0]
        name = path.stem if path.parent == folder else f"{top}.{path.stem}"
        saved = folder / (f"{name}.small.npz" if path.parent == folder else f"{name}.npz")
        feed = _with_second_row(path, dict(np.load(saved))) if saved.exists() else _invented(path)
        yield Subject(name.removesuffix(".model"), path, feed)


def _invented(path: Path) -> Arrays:
    with Reference(path, RunOptions()) as reference:
        feeds = [dict(case.feed) for case in reference.cases]
    return max(feeds, key=lambda feed: min((*x.shape, 1)[0] for x in feed.values()) > 1)


def _with_second_row(path: Path, feed: Arrays) -> Arrays:
    """The new row holds the first one backwards, and the first quarter of it is padding."""
    for value in onnx.load(path, load_external_data=False).graph.input:
        dims, row = value.type.tensor_type.shape.dim, feed.get(value.name)
        if row is not None and dims and not dims[0].dim_value and len(row) == 1:
            second = np.flip(row, -1).copy()
            if "mask" in value.name:
                second[..., : second.shape[-1] // 4] = 0
            feed[value.name] = np.concatenate([row, second])
    return feed
