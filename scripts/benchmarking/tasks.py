"""Speed and each task's own score on unseen data, beside other quantizers.

The work folder keeps each file and its answers, so a later run makes only what is missing.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from markdown_table import table_head, table_row, write_section
from measures import open_session

from benchmarking.chart import Bar, Series, write_panels
from benchmarking.engines import CTranslate2, Decoder, OpenVino
from benchmarking.figures import Figures
from benchmarking.labelled import table
from benchmarking.process import machine, optimized
from benchmarking.quantizer import by_nncf, by_onnxruntime
from benchmarking.scoring import TASKS, Answers
from benchmarking.timing import ORIGINAL, speeds

DOCS = Path(__file__).resolve().parents[2] / "docs"
AUTO, PRUNE = "--precision auto", "--precision auto --prune"
QUANTIZER, NNCF = "onnxruntime's quantizer", "NNCF on OpenVINO"
FOR_OPENVINO = f"{AUTO} --runtime openvino"
# The flags of each task's runs. The first and the last go into the chart.
RUNS = {
    "sentiment": [AUTO, FOR_OPENVINO, f"{PRUNE} --min-top1 0.97", f"{PRUNE} --min-top1 0.95"],
    "similarity": [AUTO, PRUNE],
    "reranker": [f"{each} --min-order 0.9" for each in (AUTO, PRUNE)],
    **{
        name: [f"{each} --min-top1 0.9" for each in (AUTO, PRUNE)]
        for name in ("ner", "resnet50", "vit", "mobilenet")
    },
    "smollm2": [AUTO],
}
WITH_PEERS = ("sentiment", "similarity", "resnet50", "vit", "mobilenet")
# A peer is calibrated on so many texts or photos, and a decoder is given so many lines.
CALIBRATION = {"sst2": 320, "stsb": 160, "imagenet": 48}
PROMPTS, TIMED_BATCHES = 96, 5
SERIES = [
    Series("auto", "#80b8f5"),
    Series("auto and --prune", "#0969da"),
    Series(QUANTIZER, "#9aa5b1"),
    Series(NNCF, "#57606a"),
]


@dataclass(frozen=True)
class Variant:
    label: str
    make: Callable[[], Path]
    engine: Callable[[Path], Any]


def variants(name: str, args: argparse.Namespace) -> Iterator[Variant]:
    task, folder, work = TASKS[name], args.models / name, args.work / name
    source, session = folder / "model.onnx", Decoder if task.generates else open_session
    examples = args.data / task.data / "examples.csv"
    if task.generates:
        lines = [row["text"] for row in table(args.data, task.data, "examples")[:PROMPTS]]
        (examples := work / "prompts.txt").write_text("\n".join(lines), "utf-8")

    def by_peer(quantize: Callable[..., None], path: Path) -> Path:
        if not path.exists():
            feeds = task.feeds(folder, args.data, "examples", CALIBRATION[task.data])
            quantize(source, path, feeds, attends=task.attends)
        return path

    yield Variant(ORIGINAL, lambda: source, session)
    yield Variant("exact", partial(optimized, source, work, "--runtime onnxruntime"), session)
    for flags in RUNS[name]:
        make = partial(optimized, source, work, flags, ["--inputs", examples])
        yield Variant(f"`{flags}`", make, OpenVino if flags == FOR_OPENVINO else session)
    if name in WITH_PEERS:
        yield Variant(QUANTIZER, partial(by_peer, by_onnxruntime, work / "peer.onnx"), session)
        yield Variant(NNCF, partial(by_peer, by_nncf, work / "nncf.xml"), OpenVino)
    if FOR_OPENVINO in RUNS[name]:
        yield Variant("the original on OpenVINO", lambda: source, OpenVino)
    if task.generates:
        yield Variant("CTranslate2 in int8", lambda: folder / "ctranslate2", CTranslate2)


def answers_of(name: str, variant: Variant, args: argparse.Namespace) -> Answers:
    task, stem = TASKS[name], "".join(filter(str.isalnum, variant.label))
    if not (saved := args.work / name / f"{stem}.npy").exists():
        print(f"{name}: {variant.label}", flush=True)
        engine, found = variant.engine(variant.make()), []
        for feed in task.feeds(args.models / name, args.data, "test"):
            output = engine.scores(feed) if task.generates else engine.run(None, feed)[0]
            found.append(task.answers(output, feed))
        np.save(saved, np.concatenate(found))
    return np.load(saved)


def measured(name: str, args: argparse.Namespace) -> dict[str, Figures]:
    (args.work / name).mkdir(parents=True, exist_ok=True)
    task, own, found = TASKS[name], list(variants(name, args)), dict[str, Figures]()
    rows, wanted = table(args.data, task.data, "test"), answers_of(name, own[0], args)
    for variant in own:
        answers, cost = answers_of(name, variant, args), variant.make().with_suffix(".cost")
        found[variant.label] = {
            "score": task.score and task.score(answers, rows),
            "kept": task.kept(wanted, answers),
            "cpu_seconds": json.loads(cost.read_text())["cpu_seconds"] if cost.exists() else None,
        }
    if not args.prepare:
        feeds = task.feeds(args.models / name, args.data, "test")
        count = TIMED_BATCHES if task.texts and not task.generates else 1
        timed = [feeds[(2 * part + 1) * len(feeds) // (2 * count)] for part in range(count)]
        engines = {variant.label: variant.engine(variant.make()) for variant in own}
        for label, ratios in speeds(engines, timed).items():
            found[label]["speed"] = statistics.median(ratios)
    return found


def _table(results: dict[str, dict[str, Figures]]) -> str:
    headers = ["Task", "Made by", "Speed", "Score", "Kept of the original's", "CPU minutes"]
    lines = [table_head(headers, text_columns=2)]
    for name, rows in results.items():
        for label, own in rows.items():
            score, seconds = own["score"], own["cpu_seconds"]
            cells = [TASKS[name].title * (label == ORIGINAL), label, f"{own['speed']:.2f}"]
            cells += [f"{score:.1f}" if score else "", own["kept"] * (label != ORIGINAL)]
            lines.append(table_row([*cells, f"{seconds / 60:.1f}" if seconds else ""]))
    return "\n".join(lines)


def _chart(results: dict[str, dict[str, Figures]]) -> None:
    panel = {}
    for name in filter(results.__contains__, WITH_PEERS):
        rows = results[name]
        own = (
            rows[each] for each in (f"`{RUNS[name][0]}`", f"`{RUNS[name][-1]}`", QUANTIZER, NNCF)
        )
        change = "  ({:+.1f})".format
        bars = [Bar(each["speed"], change(each["score"] - rows[ORIGINAL]["score"])) for each in own]
        panel[TASKS[name].title.partition(",")[0]] = bars
    title = "In brackets: the change in the task's score on unseen data, in points"
    write_panels({title: panel}, SERIES, DOCS / "tasks.svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, help="what scripts/task_corpus.py wrote")
    parser.add_argument("data", type=Path, help="the labelled sets")
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=TASKS, help="keep the others' figures")
    parser.add_argument("--prepare", action="store_true", help="make and score, but do not time")


def run(args: argparse.Namespace) -> int:
    saved = args.work / "tasks.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for name in args.only or TASKS:
        results[name] = measured(name, args)
        print(json.dumps(results[name], indent=1), flush=True)
        if not args.prepare:
            saved.write_text(json.dumps(results))
    if not args.prepare:
        results = {name: results[name] for name in TASKS if name in results}
        setting = f"Measured on {machine()}, with onnxruntime {ort.__version__}."
        write_section(DOCS / "benchmarks.md", "tasks", f"{setting}\n\n{_table(results)}")
        _chart(results)
    return 0
