"""Attention row by row, on padded batches, beside the same output without it."""

import argparse
import statistics
from pathlib import Path

import numpy as np
import onnxruntime as ort
from markdown_table import table_head, table_row, write_section
from measures import open_session

from benchmarking.labelled import table, tokenized
from benchmarking.process import machine, optimized
from benchmarking.timing import ORIGINAL, Feed, speeds

EXACT, AUTO = "--runtime onnxruntime", "--precision auto"
SIDES = {"by row": "", "at once": "--disable row-attention"}
# Rows and their longest length. None stands for every fifth batch of the test set.
JOBS = [
    ("reranker", EXACT, [(8, 384), (64, 20), (1, 16)]),
    ("similarity", EXACT, [(8, 384)]),
    ("similarity", AUTO, [(16, 128), (8, 384), (64, 20), (1, 16)]),
    ("sentiment", AUTO, [None]),
]
SETS = {"similarity": "stsb", "sentiment": "sst2"}


def half_full(folder: Path, data: Path, rows: int, length: int, names: list[str]) -> Feed:
    """Real sentences, in rows whose lengths fall evenly from the whole to almost nothing."""
    feeds = tokenized(folder, [row["sentence1"] for row in table(data, "stsb", "test")])
    words = np.concatenate([feed["input_ids"][feed["attention_mask"] > 0] for feed in feeds])
    lengths = np.maximum(np.linspace(length, 0, rows).round(), 3)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    known = {"input_ids": np.resize(words, mask.shape) * mask, "attention_mask": mask}
    return {name: known.get(name, np.zeros_like(mask)) for name in names}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, help="what scripts/task_corpus.py wrote")
    parser.add_argument("data", type=Path, help="the labelled sets")
    parser.add_argument("work", type=Path, help="keeps the outputs, which a later run reuses")
    parser.add_argument("--prepare", action="store_true", help="only make the outputs")


def outputs(name: str, flags: str, args: argparse.Namespace) -> dict[str, Path]:
    source = args.models / name / "model.onnx"
    given = ["--inputs", args.data / SETS[name] / "examples.csv"] if flags == AUTO else []
    return {ORIGINAL: source} | {
        side: optimized(source, args.work / name, f"{flags} {own}", given)
        for side, own in SIDES.items()
    }


def run(args: argparse.Namespace) -> int:
    jobs = [(name, flags, shapes, outputs(name, flags, args)) for name, flags, shapes in JOBS]
    if args.prepare:
        return 0
    columns = [f"{side.capitalize()}, {threads}" for threads in ("1 thread", 2) for side in SIDES]
    lines = [table_head(["Model", "Flags", "Input", *columns], text_columns=3)]
    for name, flags, shapes, paths in jobs:
        folder = args.models / name
        sessions = [{k: open_session(v, threads) for k, v in paths.items()} for threads in (1, 2)]
        names = [port.name for port in sessions[0][ORIGINAL].get_inputs()]
        for shape in shapes:
            if shape:
                label = "{} × {}".format(*shape)
                feeds = [half_full(folder, args.data, *shape, names)]
            else:
                texts = [row["text"] for row in table(args.data, SETS[name], "test")]
                label, feeds = "its test set", tokenized(folder, texts)[::5]
            found = (speeds(each, feeds) for each in sessions)
            figures = [f"{statistics.median(each[side]):.2f}" for each in found for side in SIDES]
            lines.append(table_row([name, f"`{flags}`", label, *figures]))
            print(lines[-1], flush=True)
    setting = f"Measured on {machine()}, with onnxruntime {ort.__version__}."
    page = Path(__file__).parents[2] / "docs" / "benchmarks.md"
    write_section(page, "padding", "\n".join([setting, "", *lines]))
    return 0
