"""Measure `--precision` on the corpus, and write the tables of docs/shrinking.md.

    python scripts/shrink_benchmark.py CORPUS build   # makes the files; records size and error
    python scripts/shrink_benchmark.py CORPUS time    # records speed; wants a quiet machine

Both keep their results in the work folder and rewrite the tables. `build` goes on from where it
stopped, and needs `tokenizers` 1.0 or later for the text.
"""

import argparse
import json
import os
import platform
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from markdown_table import table_head, table_row
from measures import open_session, relative_error
from shrink_sentences import SENTENCES

from onnxfuse.errors import OnnxFuseError
from onnxfuse.options import Options
from onnxfuse.pipeline.optimize import optimize_file

PAGE = Path(__file__).parent.parent / "docs" / "shrinking.md"
STORAGE_MODES = ("fp16", "int8")
BUDGETS = (0.02, 0.05, 0.1)
ALREADY_QUANTIZED = "minilm-int8-hub"
TEXT, TEXT_MODEL, TOKENIZER = "text", "minilm-hub", "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TEST_SENTENCES = 8, 16
DEFAULT = "default"
PEERS: dict[str, dict[str, bool]] = {
    "onnxruntime's quantizer, defaults": {},
    "onnxruntime's quantizer, per channel, reduced range": {
        "per_channel": True,
        "reduce_range": True,
    },
}

Feed = dict[str, np.ndarray]
Figures = dict[str, Any]


class Work:
    """The files that were built, and the figures of each, by subject and variant."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._file = folder, folder / "results.json"
        saved = json.loads(self._file.read_text()) if self._file.exists() else {}
        self.subjects: dict[str, dict[str, Figures]] = saved.get("subjects", {})
        self.machine: str | None = saved.get("machine")

    def path(self, subject: str, variant: str) -> Path:
        slug = re.sub(r"[^\w.]+", "-", variant).strip("-")
        return self.folder / f"{subject}.{slug}.onnx"

    def save(self) -> None:
        self._file.write_text(json.dumps({"machine": self.machine, "subjects": self.subjects}))


def optimized(source: Path, output: Path, **options: Any) -> Figures:
    try:
        shrink = optimize_file(source, output, Options(**options)).shrink
    except OnnxFuseError as error:
        return {"failure": str(error)}
    return {} if shrink is None else {"error": shrink.error, "kept_wide": shrink.kept_wide}


def quantized(source: Path, output: Path, **options: bool) -> Figures:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, output, **options)
    return {}


def outputs_of(model: Path, feeds: Sequence[Feed]) -> list[np.ndarray]:
    session = open_session(model)
    return [output for feed in feeds for output in session.run(None, feed)]


def build_subject(
    work: Work,
    subject: str,
    source: Path,
    feeds: Sequence[Feed],
    makers: dict[str, Callable[[Path, Path], Figures]],
) -> None:
    """`feeds` are inputs that no maker has seen."""
    done, wanted = work.subjects.setdefault(subject, {}), None
    for variant, make in ({DEFAULT: partial(optimized, verify=False)} | makers).items():
        if variant in done:
            continue
        path = work.path(subject, variant)
        figures = make(source, path)
        if "failure" not in figures:
            figures["size"] = path.stat().st_size / source.stat().st_size
        if "failure" not in figures and variant != DEFAULT:
            wanted = wanted or outputs_of(source, feeds)
            figures["unseen_error"] = relative_error(wanted, outputs_of(path, feeds))
        done[variant] = figures
        work.save()
        print(subject, variant, figures | {"kept_wide": kept_wide_cell(figures)}, flush=True)


def tokenized(sentences: Sequence[str]) -> Feed:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER).compile()
    encoded = [tokenizer.encode(sentence) for sentence in sentences]
    # The tokenizer pads to a fixed length with id 0; a batch needs only its longest row's.
    rows = [np.trim_zeros(np.array(each.ids, np.int64), "b") for each in encoded]
    ids = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def build_text(work: Work, source: Path) -> None:
    test, given = SENTENCES[:TEST_SENTENCES], SENTENCES[TEST_SENTENCES:]
    inputs = [tokenized(given[start : start + BATCH]) for start in range(0, len(given), BATCH)]
    makers: dict[str, Callable[[Path, Path], Figures]] = {
        f"int8-dynamic, budget {budget}": partial(
            optimized, precision="int8-dynamic", max_error=budget, inputs=inputs
        )
        for budget in BUDGETS
    }
    makers |= {name: partial(quantized, **options) for name, options in PEERS.items()}
    feed = tokenized(test)
    np.savez(work.folder / f"{TEXT}.npz", **feed)
    build_subject(work, TEXT, source, [feed], makers)


def build(work: Work, corpus: Path, only: Sequence[str]) -> None:
    sources = {path.stem: path for path in corpus.glob("*.onnx") if path.stem != ALREADY_QUANTIZED}
    for name in only or [TEXT, *sorted(sources)]:
        if name == TEXT:
            build_text(work, sources[TEXT_MODEL])
            continue
        feeds = [dict(np.load(corpus / f"{name}.small.npz"))]
        makers = {mode: partial(optimized, precision=mode) for mode in STORAGE_MODES}
        build_subject(work, name, sources[name], feeds, {**makers})


def time_all(work: Work, corpus: Path, only: Sequence[str], seconds: float) -> None:
    for name in only or work.subjects:
        variants = {v: each for v, each in work.subjects[name].items() if "failure" not in each}
        path = work.folder / f"{TEXT}.npz" if name == TEXT else corpus / f"{name}.small.npz"
        sessions = {variant: open_session(work.path(name, variant)) for variant in variants}
        times = interleaved(sessions, dict(np.load(path)), seconds * len(sessions))
        for variant, figures in variants.items():
            # Each round's ratio, so that the machine's drift cancels.
            pairs = zip(times[DEFAULT], times[variant], strict=True)
            figures["speed"] = statistics.median(default / own for default, own in pairs)
        print(name, {variant: round(each["speed"], 2) for variant, each in variants.items()})
    work.machine = machine()
    work.save()


def interleaved(
    sessions: dict[str, ort.InferenceSession], feed: Feed, seconds: float
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in sessions}
    order, deadline = list(sessions), time.perf_counter() + seconds
    while len(times[DEFAULT]) < 4 or time.perf_counter() < deadline:
        for name in order:
            start = time.perf_counter()
            sessions[name].run(None, feed)
            times[name].append(time.perf_counter() - start)
        order.append(order.pop(0))
    return {name: runs[1:] for name, runs in times.items()}  # the first round warms up


def machine() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.*)", text)
    vectors = next((f", {flag}" for flag in ("VNNI", "AVX2") if flag.lower() in text), "")
    processor = f"{named[1] if named else platform.machine()} ({os.cpu_count()} cores{vectors})"
    return f"{processor}, one thread, onnxruntime {ort.__version__}"


def kept_wide_cell(figures: Figures) -> str:
    counts = Counter(form.partition(":")[0] for form in figures.get("kept_wide", {}).values())
    return ", ".join(f"{count} {form}" for form, count in sorted(counts.items())) or "none"


def number_cells(figures: Figures) -> list[str]:
    formats = {"size": ".3f", "error": ".3g", "unseen_error": ".3g", "speed": ".2f"}
    return [format(figures[key], spec) if key in figures else "" for key, spec in formats.items()]


def storage_tables(work: Work) -> str:
    headers = ["Model", "Mode", "Kept wider", "Size", "Error", "Unseen input", "Speed"]
    rows = [table_head(headers, text_columns=3)]
    for name in sorted(work.subjects.keys() - {TEXT}):
        for mode in (mode for mode in STORAGE_MODES if mode in work.subjects[name]):
            figures = work.subjects[name][mode]
            outcome = figures.get("failure") or kept_wide_cell(figures)
            rows.append(table_row([name, mode, outcome, *number_cells(figures)]))
    return "\n".join(rows)


def text_table(work: Work) -> str:
    headers = ["File", "Kept wider", "Size", "Error", "Unseen text", "Speed"]
    rows = [table_head(headers, text_columns=2)]
    for variant, figures in work.subjects.get(TEXT, {}).items():
        if variant != DEFAULT:
            kept = "" if variant in PEERS else figures.get("failure") or kept_wide_cell(figures)
            rows.append(table_row([variant, kept, *number_cells(figures)]))
    return "\n".join(rows)


def write_tables(work: Work, page: Path) -> None:
    setting = f"Speed was measured on {work.machine}." if work.machine else "Speed is not measured."
    text = page.read_text(encoding="utf-8")
    parts = {"machine": setting, "storage": storage_tables(work), "text": text_table(work)}
    for name, content in parts.items():
        start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
        if start not in text or end not in text:
            sys.exit(f"{page} lacks the markers {start} and {end}")
        text = f"{text.partition(start)[0]}{start}\n{content}\n{end}{text.partition(end)[2]}"
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path, help="the folder that scripts/corpus.py made")
    parser.add_argument("step", nargs="?", choices=("build", "time"), help="default: both")
    parser.add_argument("--work", type=Path, default=Path("build/shrink"))
    parser.add_argument("--only", nargs="+", default=[], help=f"model names, or '{TEXT}'")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing for each file")
    parser.add_argument("--page", type=Path, default=PAGE)
    args = parser.parse_args()
    work = Work(args.work)
    if args.step != "time":
        build(work, args.corpus, args.only)
    if args.step != "build":
        if not work.subjects:
            sys.exit(f"{args.work} holds no models; run the build step first")
        time_all(work, args.corpus, args.only, args.seconds)
    write_tables(work, args.page)


if __name__ == "__main__":
    main()
